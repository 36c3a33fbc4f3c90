"""Products, factorisations and solves, written out so that structural zeros vanish."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_gpu.kernels.expand import Expander, Ids, rule, type_of
from jaxrl_gpu.kernels.graph import BOOL, I32
from jaxrl_gpu.kernels.rules.reductions import leading, total
from jaxrl_gpu.kernels.scalar import convert, where


@rule("dot_general")
def _dot_general(x: Expander, eqn: Any, a: Ids, b: Ids) -> Ids:
    aval = eqn.outvars[0].aval
    type_, graph = type_of(aval.dtype), x.graph
    mul, add = ("and", "or") if type_ == BOOL else ("mul", "add")
    zero = graph.const(0, type_)

    def rows(ids: Ids, var: Any, contracted: Any, batch: Any) -> list[list[dict[int, int]]]:
        """[batch][free] -> the nonzero entries along the contraction."""
        if type_of(var.aval.dtype) != type_:
            ids = x.apply(lambda value: convert(value, type_), ids)
        free = [axis for axis in range(ids.ndim) if axis not in (*contracted, *batch)]
        shape = [math.prod(ids.shape[axis] for axis in axes) for axes in (batch, free, contracted)]
        blocks = ids.transpose(*batch, *free, *contracted).reshape(shape).tolist()
        return [[{k: v for k, v in enumerate(row) if v != zero} for row in b] for b in blocks]

    def inner(left: dict[int, int], right: dict[int, int]) -> int:
        result = zero
        for k, value in left.items():
            if k in right:
                result = graph.op(add, type_, result, graph.op(mul, type_, value, right[k]))
        return result

    contracted, batch = eqn.params["dimension_numbers"]
    lefts, rights = map(rows, (a, b), eqn.invars, contracted, batch)
    pairs = list(zip(lefts, rights, strict=True))
    for left, right in pairs:
        uses = Counter(k for row in right for k in row)
        graph.expect(2 * sum(uses[k] for row in left for k in row))
    return x.pack([inner(p, q) for left, right in pairs for p in left for q in right], aval.shape)


def _per_matrix(eqn: Any, function: Callable[..., list[Ids]], *args: Ids) -> list[Ids]:
    results = [np.zeros(var.aval.shape, np.int32) for var in eqn.outvars]
    for position in np.ndindex(args[0].shape[:-2]):
        for result, part in zip(results, function(*(a[position] for a in args)), strict=True):
            result[position] = part
    return results


def _minus_products(x: Expander, type_: str, start: Ids, a: Ids, b: Ids) -> Ids:
    """start - sum(a * b) over the first axis, in the order that fuses into multiply-adds."""
    products = x.map("neg", type_, x.map("mul", type_, a, b))
    return total(x, np.concatenate([start[None], leading(products, [0])]), type_)


@rule("cholesky")
def _cholesky(x: Expander, eqn: Any, a: Ids) -> Ids:
    type_ = type_of(eqn.outvars[0].aval.dtype)

    def factor(matrix: Ids) -> list[Ids]:
        zero, positive = x.graph.const(0, type_), x.scalar(x.graph.const(True, BOOL))
        low = np.full(matrix.shape, zero, np.int32)
        for j in range(len(matrix)):
            column = _minus_products(x, type_, matrix[j:, j], low[j:, :j].T, low[j, :j, None])
            pivot = x.scalar(column[0])
            root, positive = pivot.apply("sqrt"), positive & (pivot > 0)
            low[j:, j] = x.map("mul", type_, column, np.asarray((1 / root).id))
            low[j, j] = root.id
        # As in JAX, a matrix that is not positive definite gives NaN. Structural zeros stay.
        checked = x.select(np.asarray(positive.id), low, x.lift(math.nan, type_))
        return [np.where(low == zero, low, checked)]

    return _per_matrix(eqn, factor, a)[0]


@rule("triangular_solve")
def _triangular_solve(x: Expander, eqn: Any, a: Ids, b: Ids) -> Ids:
    p, type_ = eqn.params, type_of(eqn.outvars[0].aval.dtype)
    transposed = p["transpose_a"] == p["left_side"]  # X·A = B is Aᵀ·Xᵀ = Bᵀ

    def solve(matrix: Ids, rhs: Ids) -> list[Ids]:
        matrix = matrix.T if transposed else matrix
        result = (rhs if p["left_side"] else rhs.T).copy()
        done: list[int] = []
        for i in range(len(matrix))[:: 1 if p["lower"] != transposed else -1]:
            result[i] = _minus_products(x, type_, result[i], matrix[i, done, None], result[done])
            if not p["unit_diagonal"]:
                reciprocal = 1 / x.scalar(matrix[i, i])
                result[i] = x.map("mul", type_, result[i], np.asarray(reciprocal.id))
            done.append(i)
        return [result if p["left_side"] else result.T]

    if b.ndim < a.ndim:  # a vector on the right-hand side
        axis = -1 if p["left_side"] else -2
        columns = np.expand_dims(b, axis)
        return _per_matrix(eqn, lambda m, v: [solve(m, v)[0].ravel()], a, columns)[0]
    return _per_matrix(eqn, solve, a, b)[0]


@rule("lu")
def _lu(x: Expander, eqn: Any, a: Ids) -> list[Ids]:
    type_ = type_of(eqn.outvars[0].aval.dtype)

    def factor(matrix: Ids) -> list[Ids]:
        # The permutation rides along as a last column.
        rows = np.column_stack([matrix, x.lift(np.arange(len(matrix)), I32)])
        pivots = []
        for j in range(min(matrix.shape)):
            best, pivot = abs(x.scalar(rows[j, j])), x.scalar(x.graph.const(j, I32))
            for i in range(j + 1, len(rows)):
                size = abs(x.scalar(rows[i, j]))
                best, pivot = where(size > best, size, best), where(size > best, i, pivot)
            pivots.append(pivot.id)
            displaced = rows[j].copy()
            for i in range(j + 1, len(rows)):
                chosen = pivot.eq(i).id
                rows[j] = x.select(chosen, rows[i], rows[j])
                rows[i] = x.select(chosen, displaced, rows[i])
            head = x.scalar(rows[j, j])
            divisor = np.asarray(where(head.eq(0), 1, head).id)
            rows[j + 1 :, j] = x.map("div", type_, rows[j + 1 :, j], divisor)
            products = x.map("mul", type_, rows[j + 1 :, j, None], rows[j, j + 1 : -1])
            rows[j + 1 :, j + 1 : -1] = x.map("sub", type_, rows[j + 1 :, j + 1 : -1], products)
        return [rows[:, :-1], np.array(pivots, np.int32), rows[:, -1]]

    return _per_matrix(eqn, factor, a)


@rule("custom_linear_solve")
def _custom_linear_solve(x: Expander, eqn: Any, *args: Ids) -> list[Ids]:
    lengths = eqn.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    consts = args[first : first + lengths.solve]
    return x.call(eqn.params["jaxprs"].solve, [*consts, *args[sum(lengths) :]])
