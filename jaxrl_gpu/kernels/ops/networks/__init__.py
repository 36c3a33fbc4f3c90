"""The networks' kernels, for the CPU."""
