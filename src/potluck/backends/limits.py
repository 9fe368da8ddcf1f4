"""Sizes that the planner shares with the backends. It is imported before torch is."""

FEW_TOKENS = 64  # a pass with up to this many is a decoding step: its shapes repeat, and it cannot fill a card
