"""A training run: its options, its folder, its loop and its results."""
