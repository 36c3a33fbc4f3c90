"""The scalar graph: one node per scalar operation, simplified as it is built.

Nothing here knows JAX or LLVM. A node is `(op, type, *arguments)` and is named by its index, so
arguments always precede their users. A type is a NumPy type code such as "f4", "u4" or "b1".
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

BOOL, F32, I32, U32, KEY = "b1", "f4", "i4", "u4", "u8"
TYPES = frozenset({"b1", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"})

MAX_NODES = 2_000_000
"""Expansion gives up here, dead nodes included, so that a huge function fails in seconds."""
MAX_STEPS = 10_000_000
"""The same for operations that fold to a constant or to a duplicate, and so add no node."""

Node = tuple[Any, ...]


class Unsupported(Exception):
    """The function cannot become a kernel. The message names the cause."""


@dataclass
class Loop:
    """Carries `params` start at `inits` and become `nexts`, and again while any lane has `go`."""

    depth: int
    go: int = -1
    params: list[int] = field(default_factory=list)
    inits: list[int] = field(default_factory=list)
    nexts: list[int] = field(default_factory=list)

    @property
    def outs(self) -> list[int]:
        return self.nexts


@dataclass
class Branch:
    """`outs` are computed only if some lane has `go`. Other lanes must not use the results."""

    go: int
    outs: list[int]


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, np.floating):
        return a / b
    return abs(int(a)) // abs(int(b)) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def _as_unsigned(a: Any) -> Any:
    return a.view(f"u{a.itemsize}")


_FOLD: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "rem": np.fmod,
    "fma": lambda a, b, c: float(a) * float(b) + float(c),
    "neg": lambda a: -a,
    "abs": abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "round": lambda a: np.trunc(a) + np.sign(a) * (abs(a - np.trunc(a)) >= 0.5),
    "copysign": np.copysign,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "not": lambda a: ~a,
    "shl": lambda a, b: a << b,
    "shr": lambda a, b: _as_unsigned(a) >> _as_unsigned(b),
    "sar": lambda a, b: a.view(f"i{a.itemsize}") >> b.view(f"i{b.itemsize}"),
    "popcount": lambda a: int(_as_unsigned(a)).bit_count(),
    "clz": lambda a: 8 * a.itemsize - int(_as_unsigned(a)).bit_length(),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "convert": lambda a: a,
    "pair": lambda a, b: int(a) << 32 | int(b),
    "first": lambda a: int(a) >> 32,
    "second": lambda a: int(a) & 0xFFFFFFFF,
}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne"})
_SCALAR_TYPES = {code: np.dtype(code).type for code in TYPES}


class Graph:
    """A growing list of nodes with constants folded and duplicates merged."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: dict[int, Any] = {}
        self.regions: list[Loop | Branch] = []
        self.depth = 0
        self._ids: dict[Node, int] = {}
        self._branches: dict[tuple[int, ...], list[int]] = {}
        self._steps = 0

    def expect(self, steps: int) -> None:
        """Gives up at once if this many more operations would be too many."""
        if self._steps + steps > MAX_STEPS:
            raise Unsupported(f"it takes more than {MAX_STEPS:,} steps to expand")

    def node(self, *node: Any) -> int:
        """Adds a node as it is, or finds its twin."""
        found = self._ids.get(node)
        if found is None:
            found = self._ids[node] = len(self.nodes)
            self.nodes.append(node)
            if found > MAX_NODES:
                raise Unsupported(f"it expands to more than {MAX_NODES:,} scalar values")
        return found

    def type(self, a: int) -> str:
        return self.nodes[a][1]

    def const(self, value: Any, type_: str) -> int:
        if type(value) is not _SCALAR_TYPES[type_]:
            value = np.asarray(value).astype(type_)[()]
        a = self.node("const", type_, value.tobytes())
        self.values[a] = value
        return a

    def op(self, op: str, type_: str, *args: int) -> int:
        """The node for `op(*args)`, of type `type_`."""
        values = self.values
        self._steps += 1
        if self._steps > MAX_STEPS:
            self.expect(0)
        if op in _FOLD and all(a in values for a in args):
            return self.const(_FOLD[op](*[values[a] for a in args]), type_)
        simplify = _SIMPLIFY.get(op)
        if simplify is not None and (simpler := simplify(self, type_, *args)) is not None:
            return simpler
        if op in _COMMUTATIVE and args[0] > args[1]:
            return self.node(op, type_, args[1], args[0])
        return self.node(op, type_, *args)

    def select(self, on: int, yes: int, no: int) -> int:
        return self.op("select", self.nodes[yes][1], on, yes, no)

    def branch(self, go: int, outs: Sequence[int]) -> list[int]:
        """`outs` for the lanes that have `go`; the kernel skips their work if no lane has."""
        lazy = list(dict.fromkeys(a for a in outs if a not in self.values))
        if go in self.values or not lazy:
            return list(outs)
        if (key := (go, *lazy)) not in self._branches:
            self.regions.append(Branch(go, lazy))
            self._branches[key] = self._results(len(self.regions) - 1)
        results = dict(zip(lazy, self._branches[key], strict=True))
        return [results.get(a, a) for a in outs]

    def open_loop(self, inits: Sequence[int]) -> tuple[int, list[int]]:
        """Starts a loop and returns its index and the nodes that stand for its carries."""
        self.depth += 1
        index = len(self.regions)
        params = [self.node("param", self.type(a), index, k) for k, a in enumerate(inits)]
        self.regions.append(Loop(self.depth, params=params, inits=list(inits)))
        return index, params

    def close_loop(self, index: int, go: int, nexts: Sequence[int]) -> list[int]:
        """Ends a loop and returns its carries' final values."""
        self.depth -= 1
        loop = self.regions[index]
        assert isinstance(loop, Loop)
        loop.go, loop.nexts = go, list(nexts)
        return self._results(index)

    def _results(self, index: int) -> list[int]:
        region = self.node("region", "", index)
        outs = self.regions[index].outs
        return [self.node("result", self.type(a), region, k) for k, a in enumerate(outs)]

    def _negated(self, a: int) -> int | None:
        node = self.nodes[a]
        return node[2] if node[0] == "neg" else None


def _add(g: Graph, t: str, a: int, b: int) -> int | None:
    for x, y in ((a, b), (b, a)):
        if y in g.values and g.values[y] == 0:
            return x
    for x, y in ((a, b), (b, a)):
        if (positive := g._negated(y)) is not None:
            return g.op("sub", t, x, positive)
    return None


def _sub(g: Graph, t: str, a: int, b: int) -> int | None:
    if b in g.values and g.values[b] == 0:
        return a
    if a in g.values and g.values[a] == 0:
        return g.op("neg", t, b)
    if (positive := g._negated(b)) is not None:
        return g.op("add", t, a, positive)
    return None


def _mul(g: Graph, t: str, a: int, b: int) -> int | None:
    # Signs move outwards, where they merge into additions and expose more duplicates.
    for x, y in ((a, b), (b, a)):
        if y in g.values:
            value = g.values[y]
            if value == 0:
                return y
            if value == 1:
                return x
            if value < 0 and t[0] == "f":
                return g.op("neg", t, g.op("mul", t, x, g.const(-value, t)))
        elif (positive := g._negated(y)) is not None:
            return g.op("neg", t, g.op("mul", t, x, positive))
    return None


def _div(g: Graph, t: str, a: int, b: int) -> int | None:
    if t[0] != "f":
        return None
    if a in g.values and g.values[a] == 0:
        return a
    if b in g.values:
        reciprocal = 1 / g.values[b]
        if np.finfo(t).tiny <= abs(reciprocal) < math.inf:
            return g.op("mul", t, a, g.const(reciprocal, t))
    if (positive := g._negated(a)) is not None:
        return g.op("neg", t, g.op("div", t, positive, b))
    return None


def _logical(neutral: bool) -> Callable[..., int | None]:
    def simplify(g: Graph, t: str, a: int, b: int) -> int | None:
        for x, y in ((a, b), (b, a)):
            if y in g.values and (t == BOOL or g.values[y] == 0):
                return x if bool(g.values[y]) == neutral else y
        return a if a == b else None

    return simplify


def _select(g: Graph, t: str, on: int, yes: int, no: int) -> int | None:
    if on in g.values:
        return yes if g.values[on] else no
    if g.nodes[on][0] == "not":
        return g.select(g.nodes[on][2], no, yes)
    if g.nodes[yes][0] == "select" and g.nodes[yes][2] == on:
        return g.select(on, g.nodes[yes][3], no)
    if g.nodes[no][0] == "select" and g.nodes[no][2] == on:
        return g.select(on, yes, g.nodes[no][4])
    return yes if yes == no else None


def _bitcast(g: Graph, t: str, a: int) -> int | None:
    if a in g.values:
        return g.const(g.values[a].view(t), t)
    return a if g.type(a) == t else None


def _undoes(op: str, position: int = 2) -> Callable[..., int | None]:
    return lambda g, t, a: g.nodes[a][position] if g.nodes[a][0] == op else None


_SIMPLIFY: dict[str, Callable[..., int | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "and": _logical(neutral=True),
    "or": _logical(neutral=False),
    "select": _select,
    "bitcast": _bitcast,
    "convert": lambda g, t, a: a if g.type(a) == t else None,
    "neg": _undoes("neg"),
    "not": _undoes("not"),
    "first": _undoes("pair"),
    "second": _undoes("pair", 3),
}
