"""The fused step on the CPU: layers as programs of kernels, which run with little or no Python."""
