"""The parts that a family's settings are made of, each translated from GGUF to transformers and back."""
