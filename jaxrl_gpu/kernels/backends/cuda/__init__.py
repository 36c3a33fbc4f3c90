"""The CUDA back end: an instance in each thread, as PTX that XLA launches."""
