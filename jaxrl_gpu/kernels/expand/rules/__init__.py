"""One rule per JAX primitive. Importing this package fills `expander.RULES`."""

from . import control, elementwise, indexing, linalg, movement, products, random, reductions  # noqa: F401
