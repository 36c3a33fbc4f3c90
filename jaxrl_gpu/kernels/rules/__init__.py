"""One rule per JAX primitive. Importing this package fills `expand.RULES`."""

from jaxrl_gpu.kernels.rules import (  # noqa: F401
    control,
    elementwise,
    indexing,
    linalg,
    movement,
    random,
    reductions,
)
