"""Turns a graph into nested blocks of live nodes, in the order in which to compute them.

A node goes where it is needed and no further out: into a branch if only that branch reads it, after
a loop if only the last round's value is read, and after the loop's test if only another round reads
it. What a loop does not change goes before it.
"""

from __future__ import annotations

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxrl_gpu.kernels.graph.nodes import Branch, Graph

_LEAVES = frozenset({"const", "table", "input"})
_OF_REGIONS = frozenset({"region", "param", "result", "stacked"})
_FREE = frozenset({"const", "table", "param", "result", "stacked"})
"""These take no place in a block."""


class Carry(NamedTuple):
    param: int
    init: int
    next: int


@dataclass
class BranchBlock:
    """Attributes: `results` and `defaults` give each result node's value if it runs, and if not."""

    go: int
    body: Block
    results: dict[int, int]
    defaults: dict[int, int]


@dataclass
class LoopBlock:
    """`before`, leave for `after` unless some lane has `go`, `between`, and round again.

    Attributes:
        stacked: Each array of `length` elements, with the node in `before` that fills it. The
            first carry is the index.
    """

    go: int
    carries: list[Carry]
    before: Block
    between: Block
    after: Block
    results: dict[int, int]
    stacked: dict[int, int]
    length: int


Block = list[int | BranchBlock | LoopBlock]


class Scheduler:
    """Finds the nodes that `outputs` need, which is quick, and then their `order`."""

    def __init__(self, graph: Graph, outputs: Sequence[int]) -> None:
        self.graph, self.nodes, self.outputs = graph, graph.nodes, outputs
        self.live = sorted(_reach(outputs, self._uses))
        self._results: dict[int, dict[int, int]] = defaultdict(dict)
        self._defaults: dict[int, dict[int, int]] = defaultdict(dict)
        self._stacked: dict[int, dict[int, int]] = defaultdict(dict)
        self._carries: dict[int, list[Carry]] = defaultdict(list)
        self._depth = [0] * len(self.nodes)
        self._needs: dict[int, Sequence[int]] = {}
        """What must be computed before each live node, outside any block that the node opens."""
        self._inside: dict[int, list[int]] = {}
        """For each branch, all that it needs if it runs."""
        self._ready: set[int] = set()
        self._history: list[int] = []

    def operations(self) -> int:
        """With each loop's body counted once, and a store for each element of an array."""
        nodes = [self.nodes[a] for a in self.live]
        return sum(len(n) - 2 if n[0] == "array" else n[0] not in _FREE for n in nodes)

    def read(self) -> frozenset[int]:
        """The buffers whose inputs it reads."""
        return frozenset(self.nodes[a][2] for a in self.live if self.nodes[a][0] == "input")

    def order(self) -> Block:
        for a in self.live:
            if self.nodes[a][0] in _OF_REGIONS:
                self._join_region(a)
        for a in self.live:
            self._needs[a], self._depth[a] = self._place(a)
        return self._block(self.outputs)

    def _uses(self, a: int) -> Sequence[int]:
        node = self.nodes[a]
        op = node[0]
        if op not in _OF_REGIONS:
            return () if op in _LEAVES else node[2:]
        if op == "region":
            return (self.graph.regions[node[2]].go,)
        region = self.graph.regions[node[2] if op == "param" else self.nodes[node[2]][2]]
        k = node[3]
        if isinstance(region, Branch):
            return node[2], region.outs[k], region.defaults[k]
        if op == "param":
            return region.inits[k], region.outs[k]
        return node[2], (region.outs if op == "result" else region.stacked)[k]

    def _join_region(self, a: int) -> None:
        op, _, owner, *_ = self.nodes[a]
        if op == "param":
            self._carries[owner].append(Carry(a, *self._uses(a)))
        elif op != "region":
            index, (_, inner, *default) = self.nodes[owner][2], self._uses(a)
            (self._results if op == "result" else self._stacked)[index][a] = inner
            if default:
                self._defaults[index][a] = default[0]

    def _place(self, a: int) -> tuple[Sequence[int], int]:
        node, depth = self.nodes[a], self._depth
        if node[0] in _LEAVES:
            return (), 0
        if node[0] not in ("region", "param"):
            needs = node[2:3] if node[0] in _OF_REGIONS else node[2:]
            return needs, max(map(depth.__getitem__, needs))
        index = node[2]
        region = self.graph.regions[index]
        if isinstance(region, Branch):
            always = [region.go, *self._defaults[index].values()]
            self._inside[a] = [*always, *self._results[index].values()]
            return always, max(depth[b] for b in self._inside[a])
        if node[0] == "param":
            return (), region.depth
        carries = self._carries[index]
        kept = [*self._results[index].values(), *self._stacked[index].values()]
        inside = _reach(
            [region.go, *(carry.next for carry in carries), *kept],
            lambda b: self._all_needs(b) if depth[b] >= region.depth else (),
        )
        unchanged = sorted(b for b in inside if depth[b] < region.depth)
        return [*(carry.init for carry in carries), *unchanged], region.depth - 1

    def _all_needs(self, a: int) -> Sequence[int]:
        return self._inside.get(a) or self._needs[a]

    def _missing(self, a: int) -> Sequence[int]:
        return () if a in self._ready else self._all_needs(a)

    def _outside_branches(self, roots: Sequence[int]) -> set[int]:
        """The nodes that `roots` need, less those that a single branch can keep to itself.

        What two branches read is computed once, before both. A copy in each would double the code
        at every link of a chain of conditionals.
        """
        ready = self._ready
        owners: dict[int, int | None] = dict.fromkeys(a for a in roots if a not in ready)
        heap = sorted(-a for a in owners)

        def claim(nodes: Sequence[int], owner: int | None) -> None:
            for b in nodes:
                if b in owners:
                    if owners[b] != owner:
                        owners[b] = None
                elif b not in ready:
                    owners[b] = owner
                    heapq.heappush(heap, -b)

        while heap:  # users come after their arguments, so a node's owner is final by its turn
            a = -heapq.heappop(heap)
            claim(self._needs[a], owners[a])
            if a in self._inside:
                claim(self._inside[a], a if owners[a] is None else owners[a])
        return {a for a, owner in owners.items() if owner is None}

    def _block(self, roots: Sequence[int]) -> Block:
        """Computes `roots`, given the nodes that are ready, to which it adds its own."""
        here = self._outside_branches(roots)

        def after(a: int) -> list[int]:
            if a not in self._inside:
                return [b for b in self._needs[a] if b in here]
            shared = _reach(self._inside[a], lambda b: () if b in here else self._missing(b))
            return sorted(shared & here)

        block: Block = []
        for a in _depth_first({a: after(a) for a in sorted(here)}, roots):
            op = self.nodes[a][0]
            if op == "region":
                with self._scope():
                    block.append(self._region(self.nodes[a][2]))
            elif op not in _FREE:
                block.append(a)
            self._ready.add(a)
            self._history.append(a)
        return block

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """What is computed inside is not ready afterwards."""
        start = len(self._history)
        yield
        self._ready.difference_update(self._history[start:])
        del self._history[start:]

    def _region(self, index: int) -> BranchBlock | LoopBlock:
        region, results = self.graph.regions[index], self._results[index]
        outs = list(results.values())
        if isinstance(region, Branch):
            return BranchBlock(region.go, self._block(outs), results, self._defaults[index])
        carries, stacked = self._carries[index], self._stacked[index]
        nexts = [carry.next for carry in carries]
        either_way = _reach(nexts, self._missing) & _reach(outs, self._missing)
        shared = self._outside_branches([*nexts, *outs]) & either_way
        every_round = [*(a for a in nexts if a in shared), *stacked.values(), *sorted(shared)]
        before = self._block([*every_round, region.go])
        with self._scope():
            between = self._block(nexts)
        after = self._block(outs)
        return LoopBlock(
            region.go, carries, before, between, after, results, stacked, region.length
        )


def _reach(roots: Iterable[int], edges: Callable[[int], Iterable[int]]) -> set[int]:
    seen = set(roots)
    stack = list(seen)
    while stack:
        for a in edges(stack.pop()):
            if a not in seen:
                seen.add(a)
                stack.append(a)
    return seen


def _depth_first(needs: dict[int, list[int]], roots: Sequence[int]) -> Iterator[int]:
    """Each node after its needs, the longest chain first, which keeps few values in registers.

    `needs` is in the order of the graph.
    """
    height: dict[int, int] = {}
    for a, earlier in needs.items():
        earlier.sort(key=height.__getitem__)
        height[a] = height[earlier[-1]] + 1 if earlier else 1
    seen = set()
    stack = [a for a in reversed(roots) if a in needs]
    while stack:
        a = stack.pop()
        if a < 0:  # its needs are done
            yield ~a
        elif a not in seen:
            seen.add(a)
            stack.append(~a)
            stack += needs[a]
