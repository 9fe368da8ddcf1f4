"""Training one model with a crowd: updates, merging, rounds, and checking the work of strangers."""
