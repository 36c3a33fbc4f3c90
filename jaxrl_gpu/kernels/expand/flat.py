"""A jaxpr as one list of live equations, with its calls written out."""

from collections.abc import Sequence

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxrl_gpu.kernels.jaxprs.traversal import CALLS, Atom, Flat, callee, open_jaxpr

_SHORT_CALL = 50
"""JAX traces `jnp.where` and its like once, so their equations get the caller's place in the source."""


def flatten(closed: Jaxpr | ClosedJaxpr) -> Flat:
    eqns: list[JaxprEqn] = []
    constants: dict[Var, object] = {}

    def write_out(
        called: Jaxpr | ClosedJaxpr, args: Sequence[Atom], call: JaxprEqn | None
    ) -> list[Atom]:
        jaxpr, consts = open_jaxpr(called)
        names = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            names[var] = own = Var(var.aval)
            constants[own] = value
        place = call.source_info if call and len(jaxpr.eqns) < _SHORT_CALL else None
        for eqn in jaxpr.eqns:
            operands = [names[v] if isinstance(v, Var) else v for v in eqn.invars]
            eqn = eqn.replace(invars=operands, source_info=place)
            if eqn.primitive.name in CALLS:
                results = write_out(callee(eqn), operands, eqn)
                names.update(zip(eqn.outvars, results, strict=True))
            else:
                fresh = [Var(var.aval) for var in eqn.outvars]
                names.update(zip(eqn.outvars, fresh, strict=True))
                eqn.outvars = fresh
                eqns.append(eqn)
        return [names[v] if isinstance(v, Var) else v for v in jaxpr.outvars]

    invars = open_jaxpr(closed)[0].invars
    outvars = write_out(closed, invars, None)
    wanted, live = set(map(id, outvars)), []
    for eqn in reversed(eqns):
        if not wanted.isdisjoint(map(id, eqn.outvars)):
            wanted.update(map(id, eqn.invars))
            live.append(eqn)
    constvars = [var for var in constants if id(var) in wanted]
    return Flat(invars, live[::-1], outvars, constvars, [constants[var] for var in constvars])


def variables(flat: Flat, known: Sequence[bool]) -> set[int]:
    """The `id`s of the values that depend on an argument that is not `known`."""
    found = {id(var) for var, constant in zip(flat.invars, known, strict=True) if not constant}
    for eqn in flat.eqns:
        if not found.isdisjoint(map(id, eqn.invars)):
            found.update(map(id, eqn.outvars))
    return found
