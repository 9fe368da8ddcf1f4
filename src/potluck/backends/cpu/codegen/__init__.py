"""The kernels' source, as numba functions and intrinsics. It is imported only when a kernel is not in the cache."""
