"""Primitives that only move data. They act on node ids and cost nothing at run time."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxrl_gpu.kernels.expand import Expander, Ids, rule, type_of


@rule("copy", "stop_gradient", "name", "pvary", "reshard", "sharding_constraint")
def _identity(x: Expander, eqn: Any, *args: Ids) -> Any:
    return list(args) if eqn.primitive.multiple_results else args[0]


rule("device_put", "optimization_barrier", "random_clone")(_identity)


@rule("reshape", "squeeze")
def _reshape(x: Expander, eqn: Any, a: Ids) -> Ids:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        a = a.transpose(eqn.params["dimensions"])
    return a.reshape(eqn.outvars[0].aval.shape)


@rule("broadcast_in_dim")
def _broadcast_in_dim(x: Expander, eqn: Any, a: Ids) -> Ids:
    shape, axes = eqn.outvars[0].aval.shape, eqn.params["broadcast_dimensions"]
    sizes = dict(zip(axes, a.shape, strict=True))
    a = a.transpose(np.argsort(axes)) if a.ndim > 1 else a
    return np.broadcast_to(a.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@rule("slice")
def _slice(x: Expander, eqn: Any, a: Ids) -> Ids:
    p = eqn.params
    strides = p["strides"] or [1] * a.ndim
    return a[tuple(map(slice, p["start_indices"], p["limit_indices"], strides))]


@rule("transpose")
def _transpose(x: Expander, eqn: Any, a: Ids) -> Ids:
    return a.transpose(eqn.params["permutation"])


@rule("rev")
def _rev(x: Expander, eqn: Any, a: Ids) -> Ids:
    return np.flip(a, tuple(eqn.params["dimensions"]))


@rule("concatenate")
def _concatenate(x: Expander, eqn: Any, *args: Ids) -> Ids:
    return np.concatenate(args, eqn.params["dimension"])


@rule("split")
def _split(x: Expander, eqn: Any, a: Ids) -> list[Ids]:
    return np.split(a, np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"])


@rule("stack")
def _stack(x: Expander, eqn: Any, *args: Ids) -> Ids:
    return np.stack(args, eqn.params["axis"])


@rule("unstack")
def _unstack(x: Expander, eqn: Any, a: Ids) -> list[Ids]:
    return list(np.moveaxis(a, eqn.params["axis"], 0))


@rule("tile")
def _tile(x: Expander, eqn: Any, a: Ids) -> Ids:
    return np.tile(a, eqn.params["reps"])


@rule("pad")
def _pad(x: Expander, eqn: Any, a: Ids, fill: Ids) -> Ids:
    result = np.full(eqn.outvars[0].aval.shape, fill, np.int32)
    sources, targets = [], []
    for axis, (low, _, interior) in enumerate(eqn.params["padding_config"]):
        places = low + np.arange(a.shape[axis]) * (interior + 1)
        inside = (places >= 0) & (places < result.shape[axis])
        sources.append(np.flatnonzero(inside))
        targets.append(places[inside])
    result[np.ix_(*targets)] = a[np.ix_(*sources)]
    return result


@rule("iota")
def _iota(x: Expander, eqn: Any) -> Ids:
    aval = eqn.outvars[0].aval
    return x.lift(np.indices(aval.shape)[eqn.params["dimension"]], type_of(aval.dtype))


@rule("empty", "empty2")
def _empty(x: Expander, eqn: Any) -> Ids:
    return x.zeros(eqn.outvars[0].aval)
