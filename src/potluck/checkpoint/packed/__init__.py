"""Checkpoints whose weights are already quantised, with their scales in tensors of their own."""
