"""A volunteer's side of a run."""
