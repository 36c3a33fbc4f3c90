"""Primitives that only move data. They act on node ids and cost nothing at run time."""

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrl_gpu.kernels.expand.expander import Expander, Ids, Rule, rule, type_of
from jaxrl_gpu.kernels.jaxprs.traversal import PLACEMENTS, result_of


@rule(*PLACEMENTS, "copy", "stop_gradient", "name", "optimization_barrier", "random_clone")
def _identity(x: Expander, eqn: JaxprEqn, *args: Ids) -> list[Ids]:
    return list(args)


@rule("reshape", "squeeze")
def _reshape(x: Expander, eqn: JaxprEqn, a: Ids) -> Ids:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        a = a.transpose(eqn.params["dimensions"])
    return a.reshape(result_of(eqn).shape)


@rule("broadcast_in_dim")
def _broadcast_in_dim(x: Expander, eqn: JaxprEqn, a: Ids) -> Ids:
    shape, axes = result_of(eqn).shape, eqn.params["broadcast_dimensions"]
    sizes = dict(zip(axes, a.shape, strict=True))
    a = a.transpose(np.argsort(axes)) if a.ndim > 1 else a
    return np.broadcast_to(a.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


_IN_NUMPY: dict[str, Rule] = {  # each takes the equation's parameters, and then its operands
    "transpose": lambda p, a: a.transpose(p["permutation"]),
    "rev": lambda p, a: np.flip(a, tuple(p["dimensions"])),
    "concatenate": lambda p, *parts: np.concatenate(parts, p["dimension"]),
    "split": lambda p, a: np.split(a, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "stack": lambda p, *parts: np.stack(parts, p["axis"]),
    "unstack": lambda p, a: list(np.moveaxis(a, p["axis"], 0)),
    "tile": lambda p, a: np.tile(a, p["reps"]),
}


@rule(*_IN_NUMPY)
def _as_in_numpy(x: Expander, eqn: JaxprEqn, *args: Ids) -> Ids | list[Ids]:
    return _IN_NUMPY[eqn.primitive.name](eqn.params, *args)


@rule("slice")
def _slice(x: Expander, eqn: JaxprEqn, a: Ids) -> Ids:
    p, steps = eqn.params, eqn.params["strides"] or [1] * a.ndim
    return a[tuple(map(slice, p["start_indices"], p["limit_indices"], steps))]


@rule("pad")
def _pad(x: Expander, eqn: JaxprEqn, a: Ids, fill: Ids) -> Ids:
    result = np.full(result_of(eqn).shape, fill, np.int32)
    sources, targets = [], []
    for axis, (low, _, interior) in enumerate(eqn.params["padding_config"]):
        places = low + np.arange(a.shape[axis]) * (interior + 1)
        inside = (places >= 0) & (places < result.shape[axis])
        sources.append(np.flatnonzero(inside))
        targets.append(places[inside])
    result[np.ix_(*targets)] = a[np.ix_(*sources)]
    return result


@rule("iota")
def _iota(x: Expander, eqn: JaxprEqn) -> Ids:
    aval = result_of(eqn)
    return x.lift(np.indices(aval.shape)[eqn.params["dimension"]], type_of(aval.dtype))


@rule("empty", "empty2")
def _empty(x: Expander, eqn: JaxprEqn) -> Ids:
    return x.zeros(result_of(eqn))
