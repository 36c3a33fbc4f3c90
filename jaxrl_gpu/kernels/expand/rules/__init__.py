"""One rule per JAX primitive, registered by `@rule`. A new one goes in the module for its kind."""

from . import control, elementwise, indexing, linalg, movement, products, random, reductions  # noqa: F401
