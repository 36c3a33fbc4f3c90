"""Loop rerolling: turns equations that do the same work for each of many rows into a loop.

An environment's inner `vmap`, over contacts say, leaves no mark in its jaxpr. So axes that the
equations pass on to each other count as one. The equations along such an axis, up to where one
mixes its rows, become a single `rows` equation, whose body is that of one row.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Primitive, Var

from jaxrl_gpu.kernels.expand.planning.axes import ParallelAxis, arithmetic, parallel_axes
from jaxrl_gpu.kernels.jaxprs.traversal import Atom, FlatJaxpr, aval_of, varying_values

MIN_WORK = 2000  # fewer operations than this are quicker unrolled
MIN_ROW_WORK = 200  # a row with less work would, if unrolled, share much of it with other equations
_MIN_WORK_OF_FEW = 3000  # the minimum for two or three rows, which are mostly just x, y and z
_WORK_PER_ELEMENT = 2.5
_MAX_CONSTANT = 20_000  # slicing a larger constant into rows has a cost too

rows_p = Primitive("rows")
"""Runs `body` on each of `length` rows of the operands, along `in_axes`. A row keeps its axis."""

_Axis = tuple[int, int]
"""The `id` of a variable, and one of its axes."""
_Members = dict[JaxprEqn, ParallelAxis]


def reroll(flat: FlatJaxpr, known: Sequence[bool]) -> FlatJaxpr:
    """`known` says which of its arguments are constants. Work on those alone stays outside."""
    varying = varying_values(flat, known)
    work = {eqn: arithmetic(eqn) for eqn in flat.eqns if id(eqn.outvars[0]) in varying}
    if sum(work.values()) < MIN_WORK:
        return flat
    uses = Counter(id(var) for eqn in flat.eqns for var in eqn.invars)
    uses.update(map(id, flat.outvars))

    def total(members: _Members) -> int:
        return sum(work.get(eqn, 0) for eqn in members)

    def is_enough(members: _Members) -> bool:
        return bool(members) and total(members) >= _min_work(_length(members))

    def joins(eqn: JaxprEqn, along: ParallelAxis) -> bool:
        """A gather of constant rows is free outside a loop. Inside, it needs the whole operand."""
        picks = eqn.primitive.name == "gather" and along.sources[0] is None
        return eqn in work and not (picks and id(eqn.invars[1]) not in varying)

    eqns = list(flat.eqns)
    # An outer axis covers more work than one inside it, which is rerolled later, in the body.
    for members in sorted(_shared_axes(eqns), key=total, reverse=True):
        members = {eqn: along for eqn, along in members.items() if joins(eqn, along)}
        if not is_enough(members):
            continue
        places = [k for k, eqn in enumerate(eqns) if eqn in members]
        span, reordered = slice(places[0], places[-1] + 1), list[JaxprEqn]()
        for others, stage in _stages(eqns[span], members):
            loop = _as_rows(stage, uses) if is_enough(stage) else None
            if loop is not None and _is_profitable(loop, total(stage), varying):
                reordered += [*others, loop]
                uses.subtract(id(var) for eqn in stage for var in eqn.invars)
                uses.update(map(id, loop.invars))
                for eqn in stage:
                    del work[eqn]
            else:
                reordered += [*others, *stage]
        eqns[span] = reordered
    return flat._replace(eqns=eqns)


def _length(members: _Members) -> int:
    eqn, along = next(iter(members.items()))
    return aval_of(eqn.outvars[0]).shape[along.axis]


def _min_work(rows: int) -> int:
    return max(MIN_WORK, rows * (MIN_ROW_WORK if rows > 3 else _MIN_WORK_OF_FEW))


def _is_profitable(loop: JaxprEqn, work: int, varying: set[int]) -> bool:
    """Whether a loop saves enough code for the elements that enter and leave it through the stack."""
    pairs = zip(loop.invars, loop.params["in_axes"], strict=True)
    by_row = [*(var for var, axis in pairs if axis is not None), *loop.outvars]
    sizes = [(aval_of(var).size, id(var) in varying) for var in by_row]
    traffic = sum(size for size, varies in sizes if varies or size > _MAX_CONSTANT)
    return work - work // loop.params["length"] >= _WORK_PER_ELEMENT * traffic


def _shared_axes(eqns: Sequence[JaxprEqn]) -> list[_Members]:
    """For each set of axes that count as one, the equations that run along it."""
    parents: dict[_Axis, _Axis] = {}

    def root(axis: _Axis) -> _Axis:
        while (parent := parents.get(axis, axis)) != axis:
            parents[axis] = axis = parents.get(parent, parent)
        return axis

    found = [(eqn, along) for eqn in eqns for along in parallel_axes(eqn)]
    for eqn, (axis, sources) in found:
        first, *others = [(id(var), axis) for var in eqn.outvars]
        others += [(id(v), k) for v, k in zip(eqn.invars, sources, strict=True) if k is not None]
        for other in others:
            if root(other) != root(first):
                parents[root(first)] = root(other)
    shared: dict[_Axis, _Members] = defaultdict(dict)
    for eqn, along in found:  # of an outer product's two, the first
        shared[root((id(eqn.outvars[0]), along.axis))].setdefault(eqn, along)
    return list(shared.values())


def _stages(eqns: Sequence[JaxprEqn], members: _Members) -> list[tuple[list[JaxprEqn], _Members]]:
    """An order for `eqns`: others, then members that can run a row at a time, and so on."""
    stages: list[tuple[list[JaxprEqn], _Members]] = []
    made: dict[int, tuple[int, int | None]] = {}  # each variable's stage, and its axis of rows
    for eqn in eqns:
        along, stage = members.get(eqn), 0
        for k, var in enumerate(eqn.invars):
            earlier, axis = made.get(id(var), (0, None))
            needs_all_rows = axis is not None and (along is None or along.sources[k] != axis)
            stage = max(stage, earlier + needs_all_rows)
        if stage == len(stages):
            stages.append(([], {}))
        others, by_row = stages[stage]
        if along is None:
            others.append(eqn)
        else:
            by_row[eqn] = along
        for var in eqn.outvars:
            made[id(var)] = stage, None if along is None else along.axis
    return stages


def _as_rows(stage: _Members, uses: Counter[int]) -> JaxprEqn:
    inputs: dict[tuple[Var, int | None], Var] = {}
    inner: dict[Var, Var] = {}

    def one_row(var: Var, axis: int | None) -> Var:
        shape = [1 if k == axis else n for k, n in enumerate(aval_of(var).shape)]
        return Var(aval_of(var).update(shape=tuple(shape)))

    def operand(var: Atom, axis: int | None) -> Atom:
        if not isinstance(var, Var):
            return var
        if var not in inner and (var, axis) not in inputs:
            inputs[var, axis] = one_row(var, axis)
        return inner.get(var) or inputs[var, axis]

    body = []
    for eqn, (axis, sources) in stage.items():
        operands = list(map(operand, eqn.invars, sources))
        inner |= {var: one_row(var, axis) for var in eqn.outvars}
        body.append(eqn.replace(invars=operands, outvars=[inner[var] for var in eqn.outvars]))
    used_inside = Counter(id(var) for eqn in stage for var in eqn.invars)
    made = {var: along.axis for eqn, along in stage.items() for var in eqn.outvars}
    outputs = {var: axis for var, axis in made.items() if uses[id(var)] > used_inside[id(var)]}
    params = dict(
        body=FlatJaxpr(list(inputs.values()), body, [inner[var] for var in outputs]),
        length=_length(stage),
        in_axes=[axis for _, axis in inputs],
        out_axes=list(outputs.values()),
    )
    invars: list[Atom] = [var for var, _ in inputs]
    return eqn.replace(invars=invars, outvars=list(outputs), primitive=rows_p, params=params)
