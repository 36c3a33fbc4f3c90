"""Removes the mesh that a jaxpr was traced under, so that it can be verified on one device."""

import jax
from jax.extend import core

from jaxrl_gpu.kernels.jaxprs.traversal import PLACEMENTS, bind, rewrite


def has_mesh(closed: core.ClosedJaxpr) -> bool:
    return any(not aval.sharding.mesh.empty for aval in (*closed.in_avals, *closed.out_avals))


def without_mesh(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same operations, traced again on plain arrays. Call it outside any mesh."""
    avals = closed.in_avals
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    return jax.make_jaxpr(lambda args: rewrite(closed, args, _equation, lambda eqn: True))(shapes)


def _equation(eqn: core.JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    if eqn.primitive.name in PLACEMENTS:
        return operands
    if eqn.primitive.name == "fused":
        return eqn.params["program"].reference(eqn.params["size"], operands)
    return bind(eqn, operands, **jax.tree.map(_plain, eqn.params))


def _plain(parameter: object) -> object:
    if isinstance(parameter, core.ClosedJaxpr):
        return without_mesh(parameter)
    return None if isinstance(parameter, jax.NamedSharding) else parameter
