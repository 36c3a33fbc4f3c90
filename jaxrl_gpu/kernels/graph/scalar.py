"""Graph nodes with Python's operators, so that rules read like the formulas they implement."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from jaxrl_gpu.kernels.graph.builder import Routine, ScalarGraph
from jaxrl_gpu.kernels.graph.nodes import BOOL


def _binary(op: str, swap: bool = False, boolean: bool = False) -> Callable[..., Scalar]:
    def method(self: Scalar, other: Scalar | float) -> Scalar:
        a, b = self.id, self.like(other).id
        args = (b, a) if swap else (a, b)
        return Scalar(self.graph, self.graph.op(op, BOOL if boolean else self.type, *args))

    return method


class Scalar:
    """One node. A Python number on either side of an operator takes the node's type."""

    __slots__ = ("graph", "id")

    def __init__(self, graph: ScalarGraph, id: int) -> None:
        self.graph, self.id = graph, id

    @property
    def type(self) -> str:
        return self.graph.nodes[self.id].type

    @property
    def known(self) -> bool:
        return self.id in self.graph.values

    @property
    def value(self) -> float:
        return self.graph.values[self.id]

    def like(self, other: Scalar | float) -> Scalar:
        if isinstance(other, Scalar):
            return other
        return Scalar(self.graph, self.graph.const(other, self.type))

    def apply(self, op: str, *others: Scalar | float, to: str | None = None) -> Scalar:
        args = [self.like(other).id for other in others]
        return Scalar(self.graph, self.graph.op(op, to or self.type, self.id, *args))

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", boolean=True), _binary("lt", swap=True, boolean=True)
    __le__, __ge__ = _binary("le", boolean=True), _binary("le", swap=True, boolean=True)
    eq, ne = _binary("eq", boolean=True), _binary("ne", boolean=True)
    __neg__ = functools.partialmethod(apply, "neg")
    __invert__ = functools.partialmethod(apply, "not")

    def __abs__(self) -> Scalar:
        if self.type[0] == "f":
            return self.apply("abs")
        return where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a graph node has no truth value; use where()")

    def is_nan(self) -> Scalar:
        return self.ne(self)


def where(on: Scalar, yes: Scalar | float, no: Scalar | float) -> Scalar:
    """`yes` where `on`, else `no`. At least one of the two is a Scalar."""
    model = yes if isinstance(yes, Scalar) else no
    assert isinstance(model, Scalar)
    return Scalar(on.graph, on.graph.select(on.id, model.like(yes).id, model.like(no).id))


def call(function: Callable[..., Scalar], *args: Scalar) -> Scalar:
    """`function(*args)` as the call of a routine, for arguments and a result of one type."""
    first, *others = args
    name = f"{function.__name__}_{first.type}"
    first.graph.routines[name] = _routine(function, first.type, len(args))
    return first.apply(name, *others)


@functools.cache
def _routine(function: Callable[..., Scalar], type_: str, count: int) -> Routine:
    graph = ScalarGraph()
    arguments = [graph.node("input", type_, owner=k) for k in range(count)]
    return Routine(graph, arguments, function(*(Scalar(graph, a) for a in arguments)).id)


def _extreme(a: Scalar, b: Scalar, wins: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    # A failed comparison picks the second operand, so only a NaN in the first needs a test.
    if b.known:
        a, b = b, a
    best = where(wins(a, b), a, b)
    return where(a.is_nan(), a, best) if a.type[0] == "f" else best


def maximum(a: Scalar, b: Scalar | float) -> Scalar:
    """The larger of two, or NaN if either is."""
    return a | b if a.type == BOOL else _extreme(a, a.like(b), Scalar.__gt__)


def minimum(a: Scalar, b: Scalar | float) -> Scalar:
    """The smaller of two, or NaN if either is."""
    return a & b if a.type == BOOL else _extreme(a, a.like(b), Scalar.__lt__)


def convert(a: Scalar, to: str) -> Scalar:
    """XLA's conversion: floats saturate at an integer type's limits, and NaN becomes 0."""
    if a.type == to:
        return a
    if to == BOOL:
        return a.ne(0)
    if a.type == BOOL:
        return where(a, Scalar(a.graph, a.graph.const(1, to)), 0)
    result = a.apply("convert", to=to)
    if a.type[0] == "f" and to[0] != "f":
        limits = np.iinfo(to)
        result = where(a >= float(limits.max), limits.max, result)
        result = where(a <= float(limits.min), limits.min, result)
        result = where(a.is_nan(), 0, result)
    return result
