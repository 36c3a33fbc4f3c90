"""The CPU back end: an instance in each lane of a SIMD vector, called through XLA's FFI."""
