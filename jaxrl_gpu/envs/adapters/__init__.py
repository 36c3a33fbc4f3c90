"""Adapters for libraries of JAX environments, one module each. List one in `registry.SOURCES`."""
