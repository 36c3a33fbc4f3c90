"""Turns a graph into nested blocks of live nodes, in the order in which to compute them.

A node goes where it is needed and no further out: into a branch if only that branch reads it, after
a loop if only the last round's value is read, and after the loop's test if only another round reads
it. What a loop does not change goes before it.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxrl_gpu.kernels.graph import Branch, Graph, Loop


@dataclass
class BranchBlock:
    go: int
    body: Block
    results: dict[int, int]
    """Each result node, with the node inside that gives its value."""


@dataclass
class LoopBlock:
    """`before`, leave for `after` unless some lane has `go`, `between`, and round again."""

    go: int
    carries: list[tuple[int, int, int]]
    """(param, init, next)"""
    before: Block
    between: Block
    after: Block
    results: dict[int, int]


Block = list[int | BranchBlock | LoopBlock]


def schedule(graph: Graph, outputs: Sequence[int]) -> tuple[Block, set[int]]:
    """Also gives the byte offsets of the inputs that it reads."""
    scheduler = _Scheduler(graph, outputs)
    read = {graph.nodes[a][2] for a in scheduler.needs if graph.nodes[a][0] == "input"}
    return scheduler.block(outputs, set()), read


def count(block: Block) -> int:
    """The operations in a block, with each loop's body counted once."""
    total = 0
    for item in block:
        if isinstance(item, LoopBlock):
            total += count(item.before) + count(item.between) + count(item.after)
        else:
            total += count(item.body) if isinstance(item, BranchBlock) else 1
    return total


def _reach(roots: Iterable[int], edges: Callable[[int], Iterable[int]]) -> set[int]:
    seen = set(roots)
    stack = list(seen)
    while stack:
        for a in edges(stack.pop()):
            if a not in seen:
                seen.add(a)
                stack.append(a)
    return seen


class _Scheduler:
    def __init__(self, graph: Graph, outputs: Sequence[int]) -> None:
        self.graph, self.nodes = graph, graph.nodes
        self.results: dict[int, dict[int, int]] = defaultdict(dict)
        self.carries: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        self.depth: dict[int, int] = {}
        self.needs: dict[int, Sequence[int]] = {}
        """What must be computed before each live node, outside any block that the node opens."""
        live = sorted(_reach(outputs, self._uses))
        for a in live:
            op, _, *args = self.nodes[a]
            if op == "result":
                index = self.nodes[args[0]][2]
                self.results[index][a] = graph.regions[index].outs[args[1]]
            elif op == "param":
                self.carries[args[0]].append((a, *self._uses(a)))  # type: ignore[arg-type]
        for a in live:
            self.needs[a], self.depth[a] = self._place(a)

    def _uses(self, a: int) -> Sequence[int]:
        node = self.nodes[a]
        op = node[0]
        if op in ("const", "input"):
            return ()
        if op == "region":
            return (self.graph.regions[node[2]].go,)
        if op == "result":
            return node[2], self.graph.regions[self.nodes[node[2]][2]].outs[node[3]]
        if op == "param":
            loop = self.graph.regions[node[2]]
            assert isinstance(loop, Loop)
            return loop.inits[node[3]], loop.nexts[node[3]]
        return node[2:]

    def _place(self, a: int) -> tuple[Sequence[int], int]:
        node, depth = self.nodes[a], self.depth
        if node[0] not in ("region", "param"):
            needs = node[2:3] if node[0] == "result" else self._uses(a)
            return needs, max([depth[b] for b in needs], default=0)
        region = self.graph.regions[node[2]]
        if isinstance(region, Branch):
            return (region.go,), max(depth[b] for b in self._inner_roots(a))
        if node[0] == "param":
            return (), region.depth
        inside = _reach(
            self._inner_roots(a), lambda b: self._all_needs(b) if depth[b] >= region.depth else ()
        )
        inits = [init for _, init, _ in self.carries[node[2]]]
        return [*inits, *sorted(b for b in inside if depth[b] < region.depth)], region.depth - 1

    def _inner_roots(self, a: int) -> list[int]:
        index = self.nodes[a][2]
        nexts = [next_ for _, _, next_ in self.carries[index]]
        return [self.graph.regions[index].go, *nexts, *self.results[index].values()]

    def _is_branch(self, a: int) -> bool:
        node = self.nodes[a]
        return node[0] == "region" and isinstance(self.graph.regions[node[2]], Branch)

    def _all_needs(self, a: int) -> Sequence[int]:
        return self._inner_roots(a) if self._is_branch(a) else self.needs[a]

    def _outside_branches(self, roots: Sequence[int], ready: set[int]) -> set[int]:
        """The nodes that `roots` need, less those that a single branch can keep to itself.

        What two branches read is computed once, before both. A copy in each would double the code
        at every link of a chain of conditionals.
        """
        owners: dict[int, int | None] = dict.fromkeys(a for a in roots if a not in ready)
        heap = sorted(-a for a in owners)
        while heap:  # users come after their arguments, so a node's owner is final by its turn
            a = -heapq.heappop(heap)
            claims = [(b, owners[a]) for b in self.needs[a]]
            if self._is_branch(a):
                claims += [(b, a if owners[a] is None else owners[a]) for b in self._inner_roots(a)]
            for b, owner in claims:
                if b not in owners and b not in ready:
                    owners[b] = owner
                    heapq.heappush(heap, -b)
                elif owners.get(b, owner) != owner:
                    owners[b] = None
        return {a for a, owner in owners.items() if owner is None}

    def block(self, roots: Sequence[int], ready: set[int]) -> Block:
        """Computes `roots`, given the nodes in `ready`, to which it adds its own."""
        here = self._outside_branches(roots, ready)

        def after(a: int) -> Sequence[int]:
            if not self._is_branch(a):
                return self.needs[a]
            shared = _reach(
                self._inner_roots(a),
                lambda b: () if b in here or b in ready else self._all_needs(b),
            )
            return sorted(shared & here)

        block: Block = []
        for a in _depth_first({a: [b for b in after(a) if b in here] for a in here}, roots):
            op = self.nodes[a][0]
            if op == "region":
                block.append(self._region(self.nodes[a][2], ready))
            elif op not in ("const", "param", "result"):
                block.append(a)
            ready.add(a)
        return block

    def _region(self, index: int, outside: set[int]) -> BranchBlock | LoopBlock:
        region, results, ready = self.graph.regions[index], self.results[index], set(outside)
        outs = list(results.values())
        if isinstance(region, Branch):
            return BranchBlock(region.go, self.block(outs, ready), results)
        carries = self.carries[index]
        nexts = [next_ for _, _, next_ in carries]

        def missing(a: int) -> Sequence[int]:
            return () if a in ready else self._all_needs(a)

        either_way = _reach(nexts, missing) & _reach(outs, missing)
        shared = self._outside_branches([*nexts, *outs], ready) & either_way
        before = self.block([*(a for a in nexts if a in shared), *sorted(shared), region.go], ready)
        between = self.block(nexts, set(ready))
        return LoopBlock(region.go, carries, before, between, self.block(outs, ready), results)


def _depth_first(needs: dict[int, list[int]], roots: Sequence[int]) -> Iterator[int]:
    """Each node after its needs, the longest chain first, which keeps few values in registers."""
    height: dict[int, int] = {}
    for a in sorted(needs):
        height[a] = 1 + max([height[b] for b in needs[a]], default=0)
    seen = set()
    stack = [(a, False) for a in reversed(roots) if a in needs]
    while stack:
        a, finished = stack.pop()
        if finished:
            yield a
        elif a not in seen:
            seen.add(a)
            stack.append((a, True))
            stack += [(b, False) for b in sorted(needs[a], key=height.__getitem__)]
