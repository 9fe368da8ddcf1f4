"""The CPU backend: compiled kernels, and the calls that run them."""
