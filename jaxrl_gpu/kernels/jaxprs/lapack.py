"""Keeps XLA's batched linear algebra from hanging a CPU, in JAX before 0.12.

There a large batch of factorisations is handed to the thread pool by a thread of that pool, which
then waits. With as many such calls at once as threads, none is left to work. A batch that is too
small to be shared cannot do that, so large ones are run as a loop over small ones.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core

from jaxrl_gpu.kernels.jaxprs.traversal import bind, equations, rewrite

_CUBIC = {"cholesky", "triangular_solve", "lu"}
"""Routines that take at most n³ operations. The others run one matrix at a time."""
_ROUTINES = _CUBIC | set(
    "eig eigh geqp3 geqrf hessenberg householder_product ormqr schur svd tridiagonal "
    "tridiagonal_solve".split()
)
_UNSHARED = 100_000  # half of the operation count above which jaxlib splits a batch among threads


def without_hangs(platform: str, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if platform != "cpu" or jax.__version_info__ >= (0, 12):
        return function

    def safe(args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(args)
        return jax.tree.unflatten(jax.tree.structure(shapes), _run(closed, jax.tree.leaves(args)))

    return safe


def _is_lapack(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in _ROUTINES


def _run(closed: core.ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    if not any(map(_is_lapack, equations(closed))):
        return core.jaxpr_as_fun(closed)(*args)
    return rewrite(closed, args, _equation, matches=_is_lapack, keep_effects=True)


def _equation(eqn: core.JaxprEqn, operands: list[Array]) -> list[Array]:
    if _is_lapack(eqn) and operands[0].ndim > 2 and operands[0].size:
        return _in_small_batches(eqn, operands)
    return bind(eqn, operands, **jax.tree.map(_rewritten, eqn.params))


def _rewritten(parameter: object) -> object:
    if not (isinstance(parameter, core.ClosedJaxpr) and any(map(_is_lapack, equations(parameter)))):
        return parameter
    return jax.make_jaxpr(lambda *args: _run(parameter, args))(*parameter.in_avals)


def _in_small_batches(eqn: core.JaxprEqn, operands: list[Array]) -> list[Array]:
    name = eqn.primitive.name
    leading = operands[0].shape[: -1 if name == "tridiagonal_solve" else -2]
    side = max(max(a.shape[len(leading) :]) for a in operands)
    size = _UNSHARED // side**3 if name in _CUBIC else 0
    flat = [a.reshape(math.prod(leading), *a.shape[len(leading) :]) for a in operands]
    results = jax.lax.map(functools.partial(bind, eqn), flat, batch_size=size or None)
    return [a.reshape(*leading, *a.shape[1:]) for a in results]
