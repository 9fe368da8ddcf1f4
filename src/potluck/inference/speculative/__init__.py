"""Speculative decoding: drafters, their trees of tokens, and how much drafting pays."""
