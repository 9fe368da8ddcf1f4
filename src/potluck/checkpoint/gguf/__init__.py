"""GGUF files, as the config, tokenizer and tensors of a transformers model."""
