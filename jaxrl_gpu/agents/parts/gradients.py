"""The gradient of a loss over a batch that devices share."""

import dataclasses
from collections.abc import Callable

import jax
from jax.flatten_util import ravel_pytree

from jaxrl_gpu.agents.base import Spec
from jaxrl_gpu.support.control import by_platform, kind_of
from jaxrl_gpu.support.trees import Metrics, Params

_ONE_STAGE = 4096
"""XLA sums up to this many rows in a single stage."""
_MOST_SHARES, _MOST_FLOATS = 32, 2**23
"""The shares' gradients should stay in the GPU's cache."""
_SHARES = "shares"
_Loss = Callable[..., tuple[jax.Array, Metrics]]


def gradient(loss: _Loss, params: Params, spec: Spec, *batch: object) -> tuple[Params, Metrics]:
    """The gradient and the metrics of `loss(params, spec, *batch)`, a `spec.masked_mean` over rows.

    A GPU sums many rows in two stages, with a launch of the second for every array of weights. So
    there the rows are divided into shares, as they are among devices, and one pass adds up the
    shares' gradients.
    """
    differentiate = jax.grad(loss, has_aux=True)
    shares = _count_shares(jax.tree.leaves(params), jax.tree.leaves(batch)[0])

    def whole() -> tuple[Params, Metrics]:
        return differentiate(params, spec, *batch)

    def in_shares() -> tuple[Params, Metrics]:
        axes = _SHARES if spec.axis_name is None else (spec.axis_name, _SHARES)
        shared = dataclasses.replace(spec, axis_name=axes)  # type: ignore[arg-type]
        divided = jax.tree.map(lambda a: a.reshape(shares, -1, *a.shape[1:]), batch)
        of_each = jax.vmap(lambda rows: differentiate(params, shared, *rows), axis_name=_SHARES)
        each = of_each(divided)
        vectors = jax.vmap(lambda one: ravel_pytree(one)[0])(each)
        unflatten = ravel_pytree(jax.tree.map(lambda a: a[0], each))[1]
        # The barrier keeps the sum in one array, as `control.together` does.
        return unflatten(jax.lax.optimization_barrier(vectors.sum(0)) / shares)

    return spec.mean(by_platform(gpu=in_shares, other=whole) if shares > 1 else whole())


def _count_shares(arrays: list[jax.Array], column: jax.Array) -> int:
    rows = len(column)
    # Convolutions and stacks of networks would be transposed for each share.
    if rows <= _ONE_STAGE or any(array.ndim > 2 for array in arrays):
        return 1
    # A `shard_map` that checks which values vary gives weights and metrics different types.
    if kind_of(arrays[0]) != kind_of(column.astype(arrays[0].dtype)):
        return 1
    most = min(_MOST_SHARES, _MOST_FLOATS // sum(array.size for array in arrays))
    return max(n for n in range(1, max(most, 1) + 1) if rows % n == 0)
