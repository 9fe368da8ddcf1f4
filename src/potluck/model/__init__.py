"""A transformers model with paged weights, as a chain of stages."""
