"""A jaxpr as one list of live equations, with its calls inlined."""

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxrl_gpu.kernels.jaxprs import traversal
from jaxrl_gpu.kernels.jaxprs.traversal import Atom, FlatJaxpr, open_jaxpr

_SHORT_CALL = 50
"""JAX traces `jnp.where` and its like once, so their equations get the caller's place in the source."""


def inline_calls(closed: Jaxpr | ClosedJaxpr) -> FlatJaxpr:
    eqns: list[JaxprEqn] = []
    constants: dict[Var, object] = {}

    def inline(called: Jaxpr | ClosedJaxpr, args: list[Atom], call: JaxprEqn | None) -> list[Atom]:
        jaxpr, consts = open_jaxpr(called)
        names = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            names[var] = own = Var(var.aval)
            constants[own] = value
        place = call.source_info if call and len(jaxpr.eqns) < _SHORT_CALL else None
        for eqn in jaxpr.eqns:
            operands = [names[v] if isinstance(v, Var) else v for v in eqn.invars]
            eqn = eqn.replace(invars=operands, source_info=place)
            if eqn.primitive.name in traversal.CALLS:
                results = inline(traversal.callee(eqn), operands, eqn)
                names.update(zip(eqn.outvars, results, strict=True))
            else:
                fresh = [Var(var.aval) for var in eqn.outvars]
                names.update(zip(eqn.outvars, fresh, strict=True))
                eqn.outvars = fresh
                eqns.append(eqn)
        return [names[v] if isinstance(v, Var) else v for v in jaxpr.outvars]

    invars = open_jaxpr(closed)[0].invars
    outvars = inline(closed, list(invars), call=None)
    live = traversal.live_equations(eqns, outvars)
    used = {id(var) for eqn in live for var in eqn.invars}.union(map(id, outvars))
    constvars = [var for var in constants if id(var) in used]
    return FlatJaxpr(invars, live, outvars, constvars, [constants[var] for var in constvars])
