"""Keeps XLA's batched linear algebra from hanging a CPU, in JAX before 0.12.

There a large batch of factorisations is handed to the thread pool by a thread of that pool, which
then waits. With as many such calls at once as threads, none is left to work. A batch that is too
small to be shared cannot do that, so large ones are run as a loop over small ones.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array
from jax.extend import core

from jaxrl_gpu.kernels.jaxprs.traversal import (
    CALLS,
    bind,
    callee,
    equations,
    inner_jaxprs,
    interpret,
)

T = TypeVar("T")
Args = TypeVar("Args")

_CUBIC = {"cholesky", "triangular_solve", "lu"}
"""These take at most n³ operations. The others go one matrix at a time."""
_ROUTINES = _CUBIC | set(
    "eig eigh geqp3 geqrf hessenberg householder_product ormqr schur svd tridiagonal "
    "tridiagonal_solve".split()
)
_UNSHARED = 100_000
"""Half of the operations from which jaxlib shares a batch."""


def without_hangs(platform: str, function: Callable[[Args], T]) -> Callable[[Args], T]:
    if platform != "cpu" or jax.__version_info__ >= (0, 12):
        return function

    def safe(args: Args) -> T:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(args)
        run = _run if _calls_lapack(closed) else lambda c, flat: core.jaxpr_as_fun(c)(*flat)
        return jax.tree.unflatten(jax.tree.structure(shapes), run(closed, jax.tree.leaves(args)))

    return safe


def _calls_lapack(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> bool:
    return any(eqn.primitive.name in _ROUTINES for eqn in equations(jaxpr))


def _run(closed: core.ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    return interpret(closed, args, lambda value, aval: value, _equation, keep_effects=True)


def _equation(eqn: core.JaxprEqn, operands: list[Array]) -> list[Array]:
    name = eqn.primitive.name
    if name in _ROUTINES and operands[0].ndim > 2 and operands[0].size:
        return _in_small_batches(eqn, operands)
    untouched = name == "jit" and not any(map(_calls_lapack, inner_jaxprs(eqn)))
    if name in CALLS and not untouched:
        return _run(callee(eqn), operands)
    return bind(eqn, operands, **jax.tree.map(_rewritten, eqn.params))


def _rewritten(parameter: object) -> object:
    if not (isinstance(parameter, core.ClosedJaxpr) and _calls_lapack(parameter)):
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
