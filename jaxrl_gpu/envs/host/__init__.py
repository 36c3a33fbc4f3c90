"""Adapters for simulators that are not written in JAX. List one in `registry.SOURCES`."""
