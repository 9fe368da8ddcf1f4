"""Answers to "will it run, and how fast?", from a model's small files."""
