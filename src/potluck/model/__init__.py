"""A transformers model with paged weights, as a pipeline of stages."""
