"""Products of matrices.

A small product is unrolled, so that structural zeros vanish. In a large one, rows with the same
sparsity pattern share a loop. Rows that a mask has cleared in every lane are skipped.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxrl_gpu.kernels.expand import regions
from jaxrl_gpu.kernels.expand.expander import Expander, Ids, rule, type_of
from jaxrl_gpu.kernels.graph.nodes import BOOL
from jaxrl_gpu.kernels.graph.scalar import Scalar
from jaxrl_gpu.kernels.jaxprs.traversal import aval_of, result_of

MIN_ROWS = 4
MIN_LOOPED = 400  # rows share a loop if they have this many multiplications between them
MIN_TERMS = 8
"""Shorter sums stay unrolled. A loop would compute the many that nothing reads."""
MIN_SKIPPED = 100  # fewer multiplications than this are cheaper to do than to test for
_MAX_DEPTH = 3


@rule("dot_general")
def _dot_general(x: Expander, eqn: JaxprEqn, a: Ids, b: Ids) -> Ids:
    aval = result_of(eqn)
    type_ = type_of(aval.dtype)

    def matrices(ids: Ids, var: Var | Literal, summed: Sequence[int], batch: Sequence[int]) -> Ids:
        """[batch, free, summed]"""
        if type_of(aval_of(var).dtype) != type_:
            ids = x.convert(ids, type_)
        free = [axis for axis in range(ids.ndim) if axis not in (*summed, *batch)]
        shape = [math.prod(ids.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return ids.transpose(*batch, *free, *summed).reshape(shape)

    lefts, rights = map(matrices, (a, b), eqn.invars, *eqn.params["dimension_numbers"])
    products = list(map(_Products(x, type_).times_transpose, lefts, rights))
    return np.array(products, np.int32).reshape(aval.shape)


class _Terms(NamedTuple):
    """Columns of `a` and `b` in a·bᵀ whose nonzero entries are at `of_a` and `of_b`.

    If there are `weights`, a column of `a` is that of `b` times that many factors, which replace it.
    """

    of_a: tuple[int, ...]
    of_b: tuple[int, ...]
    weights: int

    def is_symmetric(self) -> bool:
        on_diagonal = len(self.of_a) == 1 and self.of_a == self.of_b
        return self.weights > 0 or on_diagonal or not (self.of_a and self.of_b)


class _Products:
    def __init__(self, x: Expander, type_: str) -> None:
        self.x, self.graph, self.type = x, x.graph, type_
        self.zero = x.graph.const(0, type_)
        mul, add = ("and", "or") if type_ == BOOL else ("mul", "add")
        self.mul, self.add = (functools.partial(x.graph.op, op, type_) for op in (mul, add))

    def times_transpose(self, a: Ids, b: Ids) -> Ids:
        """a·bᵀ. Any loop runs along the longest of its three sides."""
        if len(a) == len(b) == 1 and (self.x.is_mask(a) or self.x.is_mask(b)):
            terms = self.x.masked(a, b) if self.x.is_mask(a) else self.x.masked(b, a)
            return self.x.pack([functools.reduce(self.add, terms.ravel().tolist())], (1, 1))
        small = a.size * len(b) < min(MIN_LOOPED, MIN_SKIPPED)
        if small or (self.x.known(a) and self.x.known(b)):
            return self._unrolled(a, b)
        if a.shape[1] > max(len(a), len(b)):
            return self._by_terms(a, b)
        return self._by_rows(a, b) if len(a) >= len(b) else self._by_rows(b, a).T

    def _unrolled(self, a: Ids, b: Ids) -> Ids:
        zero, mul, add = self.zero, self.mul, self.add
        if a.size * len(b) > MIN_LOOPED:
            self.graph.expect(2 * int((a != zero).sum(0) @ (b != zero).sum(0)))
        rights, results = b.tolist(), []
        for left in a.tolist():
            entries = [(k, value) for k, value in enumerate(left) if value != zero]
            for right in rights:
                total = zero
                for k, value in entries:
                    if right[k] != zero:
                        term = mul(value, right[k])
                        total = term if total == zero else add(total, term)
                results.append(total)
        return self.x.pack(results, (len(a), len(b)))

    def _by_rows(self, a: Ids, b: Ids) -> Ids:
        groups: dict[bytes, list[int]] = defaultdict(list)
        for number, nonzero in enumerate(a != self.zero):
            groups[nonzero.tobytes()].append(number)

        def one_row(_: list[Ids], rows: list[Ids]) -> tuple[list[Ids], list[Ids]]:
            return [], [self._unrolled(rows[0][None], b)[0]]

        result = np.zeros((len(a), len(b)), np.int32)
        for rows in groups.values():
            each = int((b[:, a[rows[0]] != self.zero] != self.zero).sum())
            if each >= MIN_TERMS * len(b) and self._worth_a_loop(len(rows), each):
                _, (result[rows],) = regions.scan(self.x, len(rows), one_row, [], [a[rows]])
            else:
                result[rows] = self._unrolled(a[rows], b)
        return result

    def _by_terms(self, a: Ids, b: Ids) -> Ids:
        """The product as the sum of the columns' outer products."""
        groups: dict[_Terms, list[tuple[Ids, Ids]]] = defaultdict(list)
        for left, right in zip(a.T, b.T, strict=True):
            of_a, of_b = np.flatnonzero(left != self.zero), np.flatnonzero(right != self.zero)
            weights = self._weights(left[of_a], right[of_b]) if np.array_equal(of_a, of_b) else []
            terms = _Terms(tuple(of_a.tolist()), tuple(of_b.tolist()), len(weights))
            groups[terms].append((np.array(weights) if weights else left[of_a], right[of_b]))
        # Jᵀ·diag(w)·J is symmetric, so half of it will do.
        symmetric = len(a) == len(b) and all(terms.is_symmetric() for terms in groups)
        result = np.full((len(a), len(b)), self.zero, np.int32)
        wanted = np.tri(len(a), dtype=bool) if symmetric else np.ones(result.shape, bool)
        for terms, columns in groups.items():
            if terms.of_a and terms.of_b:
                block = np.ix_(terms.of_a, terms.of_b)
                lefts, rights = map(np.stack, zip(*columns, strict=True))
                sums, places = result[block], wanted[block]
                sums[places] = self._sum(terms, places, sums[places], lefts, rights)
                result[block] = sums
        return np.where(wanted, result, result.T) if symmetric else result

    def _sum(self, terms: _Terms, places: np.ndarray, sums: Ids, lefts: Ids, rights: Ids) -> Ids:
        """Adds the outer products of the rows of `lefts` and `rights` to `sums`, at `places`."""
        x, (rows, columns) = self.x, np.nonzero(places)
        skips = min(places.shape) > 2 and all(map(self._is_cleared, lefts, rights))

        def add(sums: Ids, lefts: Ids, rights: Ids) -> Ids:
            more = sums
            for left, right in zip(lefts, rights, strict=True):
                if terms.weights:
                    left = functools.reduce(functools.partial(x.each, self.mul), left, right)
                more = x.each(self.add, more, x.each(self.mul, left[rows], right[columns]))
            if not skips or len(lefts) * len(rows) < MIN_SKIPPED:
                return more
            bounds = (self._bound(terms, *pair) for pair in zip(lefts, rights, strict=True))
            cond = functools.reduce(Scalar.__add__, bounds).ne(0)
            return regions.choose_lazily(x, cond.id, [more], [sums])[0]

        def one_term(carries: list[Ids], row: list[Ids]) -> tuple[list[Ids], list[Ids]]:
            return [add(carries[0], row[0][None], row[1][None])], []

        if self._worth_a_loop(len(lefts), len(rows)):
            factors = [lefts, rights]
            (total,), _ = regions.scan(x, len(lefts), one_term, [sums], factors, changing=True)
            return total
        return add(sums, lefts, rights)

    def _worth_a_loop(self, rows: int, multiplications: int) -> bool:
        enough = rows >= MIN_ROWS and rows * multiplications >= MIN_LOOPED
        return enough and self.x.planner.compact

    def _bound(self, terms: _Terms, left: Ids, right: Ids) -> Scalar:
        """A value that is zero only if every product is. A NaN or an infinity in either makes it NaN."""

        def size(ids: Ids) -> Scalar:
            return functools.reduce(Scalar.__add__, (abs(self.x.scalar(a)) for a in ids))

        if terms.weights:
            weights = (abs(self.x.scalar(a)) for a in left)
            return functools.reduce(Scalar.__mul__, weights, size(right)) * size(right)
        return size(left) * size(right)

    def _is_cleared(self, left: Ids, right: Ids) -> bool:
        """Whether a mask is among the factors, which makes it likely that they are often 0."""
        return self.type[0] == "f" and any(self._is_masked(int(ids[-1])) for ids in (left, right))

    def _is_masked(self, a: int, depth: int = _MAX_DEPTH) -> bool:
        node = self.graph.nodes[a]
        if node.op in ("mul", "neg") and depth:
            return any(self._is_masked(b, depth - 1) for b in node.args)
        return node.op == "select" and self.zero in node.args[1:]

    def _weights(self, left: Ids, right: Ids) -> list[int]:
        """Nodes w such that left = right * w[0] * w[1] * ..., or none."""
        for product, factor in zip(left.tolist(), right.tolist(), strict=True):
            if weights := self._cofactors(self._unsigned(product), self._unsigned(factor)):
                rebuilt = [functools.reduce(self.mul, weights, a) for a in right.tolist()]
                return weights if rebuilt == left.tolist() else []
        return []

    def _cofactors(self, product: int, factor: int, depth: int = _MAX_DEPTH) -> list[int]:
        node = self.graph.nodes[product]
        for inner, weight in (node.args, node.args[::-1]) if node.op == "mul" and depth else ():
            if inner == factor:
                return [weight]
            if earlier := self._cofactors(inner, factor, depth - 1):
                return [*earlier, weight]
        return []

    def _unsigned(self, a: int) -> int:
        return a if (positive := self.graph.negation_of(a)) is None else positive
