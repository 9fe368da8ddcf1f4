"""Optimisers as rules on tensors, and their settings as plain data."""
