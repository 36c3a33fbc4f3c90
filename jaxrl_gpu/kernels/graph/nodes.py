"""The scalar graph: one node per scalar operation, simplified as it is built.

Nothing here knows JAX or LLVM. A node is `(op, type, *arguments)` and is named by its index, so
arguments always precede their users. A type is a NumPy type code such as "f4", "u4" or "b1".

Three kinds of node are arrays of their type, which only `load` and `gather` read: a `table` of
constants, an `array` of other nodes, and the values that a loop has `stacked`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxrl_gpu.kernels.graph.simplify import FOLD, SIMPLIFY

BOOL, F32, F64, I32, U32, KEY = "b1", "f4", "f8", "i4", "u4", "u8"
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
    """Carries `params` start at `inits` and become `outs`, and again while any lane has `go`.

    A loop with a `length` counts its rounds in its first carry, and keeps each round's `stacked`.
    """

    depth: int
    go: int = -1
    params: list[int] = field(default_factory=list)
    inits: list[int] = field(default_factory=list)
    outs: list[int] = field(default_factory=list)
    length: int = 0
    stacked: list[int] = field(default_factory=list)


@dataclass
class Branch:
    """The results are `outs` if some lane has `go`, and else `defaults`, with no work done."""

    go: int
    outs: list[int]
    defaults: list[int]


class Routine(NamedTuple):
    """A long function of scalars with a graph of its own, so that a kernel holds its code once."""

    graph: Graph
    arguments: list[int]
    result: int


_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne"})
_SCALAR_TYPES = {code: np.dtype(code).type for code in TYPES}


class Graph:
    """A growing list of nodes with constants folded and duplicates merged."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: dict[int, Any] = {}
        self.regions: list[Loop | Branch] = []
        self.routines: dict[str, Routine] = {}
        """By the name that stands as the `op` of a call."""
        self.tables: list[np.ndarray] = []
        self.depth = 0
        self.work = 0
        """The operations that did not simplify away, duplicates included."""
        self._ids: dict[Node, int] = {}
        self._branches: dict[tuple[object, ...], list[int]] = {}
        self._tables: dict[tuple[str, bytes], int] = {}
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
        if args[0] in values and op in FOLD and all(a in values for a in args):
            return self.const(FOLD[op](*[values[a] for a in args]), type_)
        simplify = SIMPLIFY.get(op)
        if simplify is not None and (simpler := simplify(self, type_, *args)) is not None:
            return simpler
        self.work += 1
        if op in _COMMUTATIVE and args[0] > args[1]:
            return self.node(op, type_, args[1], args[0])
        return self.node(op, type_, *args)

    def select(self, on: int, yes: int, no: int) -> int:
        return self.op("select", self.nodes[yes][1], on, yes, no)

    def table(self, values: np.ndarray) -> int:
        """An array of constants, which all lanes share."""
        type_ = values.dtype.str[1:]
        number = self._tables.setdefault((type_, values.tobytes()), len(self.tables))
        if number == len(self.tables):
            self.tables.append(values.ravel())
        return self.node("table", type_, number)

    def array(self, elements: Sequence[int]) -> int:
        if (existing := self.holder(elements)) is not None:
            return existing
        if all(a in self.values for a in elements):
            return self.table(np.array([self.values[a] for a in elements]))
        return self.node("array", self.type(elements[0]), *elements)

    def holder(self, elements: Sequence[int]) -> int | None:
        """The array from whose start just these elements were loaded, if there is one."""
        first = self.nodes[elements[0]]
        for k, a in enumerate(elements):
            node = self.nodes[a]
            if node[0] != "load" or node[2] != first[2] or self.values.get(node[3]) != k:
                return None
        return first[2]

    def load(self, array: int, index: int) -> int:
        """The element at an index that is in range, and the same in all lanes."""
        return self.node("load", self.type(array), array, index)

    def gather(self, array: int, index: int) -> int:
        """The element at each lane's own index, which is in range."""
        return self.node("gather", self.type(array), array, index)

    def branch(self, go: int, outs: Sequence[int]) -> list[int]:
        """`outs` for the lanes that have `go`. Other lanes must not use the results."""
        unused = [a if a in self.values else self.const(0, self.type(a)) for a in outs]
        return list(outs) if go in self.values else self.unless_idle(go, outs, unused)

    def unless_idle(self, go: int, outs: Sequence[int], defaults: Sequence[int]) -> list[int]:
        """`outs`, which equal `defaults` in each lane without `go`. If no lane has it, no work."""
        pairs = list(zip(outs, defaults, strict=True))
        lazy = list(dict.fromkeys(pair for pair in pairs if pair[0] != pair[1]))
        if not lazy:
            return list(outs)
        if (key := (go, *lazy)) not in self._branches:
            self.regions.append(Branch(go, [out for out, _ in lazy], [a for _, a in lazy]))
            self._branches[key] = self._results(len(self.regions) - 1)
        results = dict(zip(lazy, self._branches[key], strict=True))
        return [results.get(pair, pair[0]) for pair in pairs]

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
        loop.go, loop.outs = go, list(nexts)
        return self._results(index)

    def stack(self, index: int, a: int, length: int) -> list[int]:
        """What `a` was in each round of a closed loop that counts `length` of them."""
        loop = self.regions[index]
        assert isinstance(loop, Loop)
        region = self.node("region", "", index)
        array = self.node("stacked", self.type(a), region, len(loop.stacked))
        loop.length = length
        loop.stacked.append(a)
        return [self.load(array, self.const(k, I32)) for k in range(length)]

    def _results(self, index: int) -> list[int]:
        region = self.node("region", "", index)
        outs = self.regions[index].outs
        return [self.node("result", self.type(a), region, k) for k, a in enumerate(outs)]
