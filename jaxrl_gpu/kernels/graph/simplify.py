"""What the graph makes of an operation on constants, and of one that has a simpler form."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jaxrl_gpu.kernels.graph.nodes import Graph


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, np.floating):
        return a / b
    return abs(int(a)) // abs(int(b)) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def _as_unsigned(a: Any) -> Any:
    return a.view(f"u{a.itemsize}")


FOLD: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, f"__{op}__") for op in "add sub mul neg abs and or xor".split()},
    **{op: getattr(operator, op) for op in ("lt", "le", "eq", "ne")},
    **{op: getattr(np, op) for op in ("sqrt", "floor", "ceil", "rint", "copysign")},
    "div": _divide,
    "rem": np.fmod,
    "fma": lambda a, b, c: float(a) * float(b) + float(c),
    "round": lambda a: np.trunc(a) + np.sign(a) * (abs(a - np.trunc(a)) >= 0.5),
    "not": lambda a: ~a,
    "shl": lambda a, b: a << b,
    "shr": lambda a, b: _as_unsigned(a) >> _as_unsigned(b),
    "sar": lambda a, b: a.view(f"i{a.itemsize}") >> b.view(f"i{b.itemsize}"),
    "popcount": lambda a: int(_as_unsigned(a)).bit_count(),
    "clz": lambda a: 8 * a.itemsize - int(_as_unsigned(a)).bit_length(),
    "convert": lambda a: a,
    "pair": lambda a, b: int(a) << 32 | int(b),
    "first": lambda a: int(a) >> 32,
    "second": lambda a: int(a) & 0xFFFFFFFF,
}


def _negated(g: Graph, a: int) -> int | None:
    node = g.nodes[a]
    return node[2] if node[0] == "neg" else None


def _add(g: Graph, t: str, a: int, b: int) -> int | None:
    for x, y in ((a, b), (b, a)):
        if y in g.values and g.values[y] == 0:
            return x
    for x, y in ((a, b), (b, a)):
        if (positive := _negated(g, y)) is not None:
            return g.op("sub", t, x, positive)
    return None


def _sub(g: Graph, t: str, a: int, b: int) -> int | None:
    if b in g.values and g.values[b] == 0:
        return a
    if a in g.values and g.values[a] == 0:
        return g.op("neg", t, b)
    if (positive := _negated(g, b)) is not None:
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
            if value == 0.5 and (twice := g.nodes[x])[0] == "add" and twice[2] == twice[3]:
                return twice[2]  # (A + Aᵀ) / 2 of a matrix that is symmetric already
            if value < 0 and t[0] == "f":
                return g.op("neg", t, g.op("mul", t, x, g.const(-value, t)))
        elif (positive := _negated(g, y)) is not None:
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
    if (positive := _negated(g, a)) is not None:
        return g.op("neg", t, g.op("div", t, positive, b))
    return None


def _logical(neutral: bool) -> Callable[..., int | None]:
    def simplify(g: Graph, t: str, a: int, b: int) -> int | None:
        for x, y in ((a, b), (b, a)):
            if y in g.values and (t[0] == "b" or g.values[y] == 0):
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


SIMPLIFY: dict[str, Callable[..., int | None]] = {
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
