"""Backpropagation through a paged model."""
