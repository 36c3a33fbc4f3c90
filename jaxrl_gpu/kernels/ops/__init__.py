"""Built-in operations with kernels of their own: networks and random noise."""
