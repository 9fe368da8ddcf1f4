"""Kernels for the CPU, written as numba intrinsics."""
