"""Sizes that other packages share with the backends. This is imported before torch is."""

FEW_TOKENS = 64  # a pass with up to this many is a decoding step: its shapes repeat, and it cannot fill a card
CARD_ALIGNMENT = 256  # bytes, of a tile or a page on a card, for kernels' wide loads
