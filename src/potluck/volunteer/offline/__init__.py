"""Merging runs and updates with no network."""
