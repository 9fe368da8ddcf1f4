"""Finding a model and indexing its tensors."""
