"""What differs between processors: kernels for the CPU, plain torch for any device, and accelerators."""
