"""Frees a jaxpr from the mesh that it was traced under, so that a trial can run it on one device."""

from collections.abc import Sequence

import jax
from jax.extend import core

from jaxrl_gpu.kernels.expand.rules.movement import PLACEMENTS
from jaxrl_gpu.kernels.jaxprs.traversal import CALLS, bind, callee, interpret


def has_mesh(closed: core.ClosedJaxpr) -> bool:
    return any(not aval.sharding.mesh.empty for aval in (*closed.in_avals, *closed.out_avals))


def without_mesh(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same operations, traced again on plain arrays. Call it outside any mesh."""
    avals = closed.in_avals
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    return jax.make_jaxpr(lambda *args: _run(closed, args))(*shapes)


def _run(closed: core.ClosedJaxpr, args: Sequence[jax.Array]) -> list[jax.Array]:
    return interpret(closed, args, lambda value, aval: value, _equation)


def _equation(eqn: core.JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    if eqn.primitive.name in PLACEMENTS:
        return operands
    if eqn.primitive.name in CALLS:
        return _run(callee(eqn), operands)
    if eqn.primitive.name == "fused":
        return eqn.params["program"].reference(eqn.params["size"], operands)
    return bind(eqn, operands, **jax.tree.map(_plain, eqn.params))


def _plain(parameter: object) -> object:
    if isinstance(parameter, core.ClosedJaxpr):
        return without_mesh(parameter)
    return None if isinstance(parameter, jax.NamedSharding) else parameter
