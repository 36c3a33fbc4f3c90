"""Simulators that are not written in JAX."""
