"""Factorisations and solves, unrolled so that structural zeros vanish."""

import math
from collections.abc import Callable

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrl_gpu.kernels.expand.expander import Expander, Ids, rule, type_of
from jaxrl_gpu.kernels.expand.rules.reductions import total
from jaxrl_gpu.kernels.graph.nodes import BOOL, I32
from jaxrl_gpu.kernels.graph.scalar import Scalar, where
from jaxrl_gpu.kernels.jaxprs.traversal import aval_of, result_of


def _per_matrix(eqn: JaxprEqn, function: Callable[..., list[Ids]], *args: Ids) -> list[Ids]:
    results = [np.zeros(aval_of(var).shape, np.int32) for var in eqn.outvars]
    for position in np.ndindex(args[0].shape[:-2]):
        for result, part in zip(results, function(*(a[position] for a in args)), strict=True):
            result[position] = part
    return results


def _minus_products(x: Expander, type_: str, start: Ids, a: Ids, b: Ids) -> Ids:
    """start - sum(a * b) over the first axis, in the order that fuses into multiply-adds."""
    products = x.map("neg", type_, x.map("mul", type_, a, b))
    return total(x, np.concatenate([start[None], products]), type_)


@rule("cholesky")
def _cholesky(x: Expander, eqn: JaxprEqn, a: Ids) -> Ids:
    type_ = type_of(result_of(eqn).dtype)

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
        low = np.where(low == zero, low, checked)
        x.factored[_name(low)] = matrix
        return [low]

    return _per_matrix(eqn, factor, a)[0]


def _name(low: Ids) -> bytes:
    return np.tril(low).astype(np.int32).tobytes()


def _solve_positive(x: Expander, type_: str, matrix: Ids, rhs: Ids) -> Ids:
    """matrix⁻¹·rhs from its lower half, by L·D·Lᵀ in an order that keeps most zeros.

    A robot's inertia is mostly zeros, but its Cholesky factor has none, since the trunk comes
    first. Here the unknown with the fewest neighbours goes first (Tinney and Walker, 1967).
    """
    zero, positive = x.graph.const(0, type_), x.scalar(x.graph.const(True, BOOL))
    symmetric = np.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T).tolist()
    rows = ({j: x.scalar(a) for j, a in enumerate(row) if a != zero} for row in symmetric)
    left = dict(enumerate(rows))
    values, nothing = [list(map(x.scalar, row)) for row in rhs], x.scalar(zero)
    steps: list[tuple[int, Scalar, dict[int, Scalar]]] = []
    while left:
        k = min(left, key=lambda i: len(left[i]))
        column = left.pop(k)
        pivot = column.pop(k, nothing)
        reciprocal, positive = 1 / pivot, positive & (pivot > 0)
        ratios = {i: entry * reciprocal for i, entry in column.items()}
        for i, ratio in ratios.items():
            del left[i][k]
            for j in (j for j in column if j <= i):
                left[i][j] = left[j][i] = left[i].get(j, nothing) - ratio * column[j]
            values[i] = [a - ratio * b for a, b in zip(values[i], values[k], strict=True)]
        steps.append((k, reciprocal, ratios))
    for k, reciprocal, ratios in reversed(steps):
        values[k] = [a * reciprocal for a in values[k]]
        for i, ratio in ratios.items():
            values[k] = [a - ratio * b for a, b in zip(values[k], values[i], strict=True)]
    return x.pack([where(positive, a, math.nan).id for row in values for a in row], rhs.shape)


@rule("triangular_solve")
def _triangular_solve(x: Expander, eqn: JaxprEqn, a: Ids, b: Ids) -> Ids:
    p, type_ = eqn.params, type_of(result_of(eqn).dtype)
    transposed = p["transpose_a"] == p["left_side"]  # X·A = B is Aᵀ·Xᵀ = Bᵀ

    def solve(matrix: Ids, rhs: Ids) -> list[Ids]:
        matrix = matrix.T if transposed else matrix
        rhs, lower = rhs if p["left_side"] else rhs.T, p["lower"] != transposed
        name = b"" if p["unit_diagonal"] else _name(matrix if lower else matrix.T)
        first_rhs = None if lower else x.half_solved.get((name, rhs.tobytes()))
        if first_rhs is not None:  # L⁻ᵀ·L⁻¹·b needs no L
            result = _solve_positive(x, type_, x.factored[name], first_rhs)
        else:
            result = substitute(matrix, rhs, lower)
        if lower and name in x.factored:
            x.half_solved[name, result.tobytes()] = rhs
        return [result if p["left_side"] else result.T]

    def substitute(matrix: Ids, rhs: Ids, lower: bool) -> Ids:
        result = rhs.copy()
        done: list[int] = []
        for i in range(len(matrix))[:: 1 if lower else -1]:
            result[i] = _minus_products(x, type_, result[i], matrix[i, done, None], result[done])
            if not p["unit_diagonal"]:
                reciprocal = 1 / x.scalar(matrix[i, i])
                result[i] = x.map("mul", type_, result[i], np.asarray(reciprocal.id))
            done.append(i)
        return result

    if b.ndim < a.ndim:  # a vector on the right-hand side
        axis = -1 if p["left_side"] else -2
        columns = np.expand_dims(b, axis)
        return _per_matrix(eqn, lambda m, v: [solve(m, v)[0].ravel()], a, columns)[0]
    return _per_matrix(eqn, solve, a, b)[0]


@rule("lu")
def _lu(x: Expander, eqn: JaxprEqn, a: Ids) -> list[Ids]:
    type_ = type_of(result_of(eqn).dtype)

    def factor(matrix: Ids) -> list[Ids]:
        # The permutation is carried as a last column.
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
def _custom_linear_solve(x: Expander, eqn: JaxprEqn, *args: Ids) -> list[Ids]:
    lengths = eqn.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    consts = args[first : first + lengths.solve]
    return x.call(eqn.params["jaxprs"].solve, [*consts, *args[sum(lengths) :]])
