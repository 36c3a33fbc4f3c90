"""Chooses between unrolling and loops, from a quick estimate of a kernel's size."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jaxrl_gpu.kernels.expand.planning.axes import arithmetic
from jaxrl_gpu.kernels.expand.planning.reroll import reroll
from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.jaxprs.traversal import (
    FlatJaxpr,
    aval_of,
    inline_calls,
    open_jaxpr,
    result_of,
    varying_values,
)

MAX_ESTIMATE = 900_000
"""The limit on a kernel's operations before simplification, which removes 2 in 3 of a robot's."""
MAX_UNROLLED = 300_000  # a kernel whose estimate is higher than this gets loops
MAX_SMALL = 5_000
MAX_UNROLLED_SCAN = 4000
"""A scan is unrolled if all its iterations together produce at most this many array elements."""

_THREEFRY = 120

AnyJaxpr = Jaxpr | ClosedJaxpr | FlatJaxpr


class Planner:
    """Gives each jaxpr of a kernel its form, or raises `Unsupported` if no form is small enough.

    In a `compact` kernel repeated work becomes loops, which compile faster and run slower, since a loop
    does for every row what any row needs. A `small` kernel's compile time does not matter.
    """

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self._flat: dict[int, tuple[AnyJaxpr, FlatJaxpr]] = {}  # a held jaxpr keeps its id
        self._rerolled: dict[tuple[object, ...], FlatJaxpr] = {}
        self.compact, unknown = False, [False] * len(jaxpr.in_avals)
        self._costs = self._estimate(jaxpr, unknown)
        self.small = self._costs.total() <= MAX_SMALL
        if self._costs.total() > MAX_UNROLLED:
            self.compact = True
            self._costs = self._estimate(jaxpr, unknown)
        if (total := self._costs.total()) > MAX_ESTIMATE:
            amount = f"about {total:,} operations before simplification (limit {MAX_ESTIMATE:,})"
            raise Unsupported(f"it has {amount}: {self.hot_spots()}")

    def plan(self, jaxpr: AnyJaxpr, known: Iterable[bool]) -> FlatJaxpr:
        """The jaxpr inlined, and rerolled if `compact`. `known` marks its constant arguments."""
        if id(jaxpr) not in self._flat:
            flat = jaxpr if isinstance(jaxpr, FlatJaxpr) else inline_calls(jaxpr)
            self._flat[id(jaxpr)] = jaxpr, flat
        _, flat = self._flat[id(jaxpr)]
        if not self.compact:
            return flat
        known = list(known)
        if (key := (id(jaxpr), *known)) not in self._rerolled:
            self._rerolled[key] = reroll(flat, known)
        return self._rerolled[key]

    def hot_spots(self) -> str:
        """Names the three functions of the source that have the most operations."""
        costs, places = self._costs, Counter[str]()
        for eqn, size in costs.most_common(2000):
            places[_place(eqn)] += size
        shares = [(place, size / costs.total()) for place, size in places.most_common(3)]
        largest = max(costs, key=lambda eqn: costs[eqn] * (eqn.primitive.name != "rows"))
        shape = max((aval_of(v).shape for v in (*largest.invars, *largest.outvars)), key=math.prod)
        listed = ", ".join(f"{share:.0%} in {place}" for place, share in shares if share >= 0.01)
        return f"{listed}; the largest step is a '{largest.primitive.name}' of shape {shape}"

    def _estimate(self, jaxpr: AnyJaxpr, known: Sequence[bool]) -> Counter[JaxprEqn]:
        """Each equation's operations. Zeros and duplicates count, so it is high for a sparse model."""
        flat, costs = self.plan(jaxpr, known), Counter[JaxprEqn]()
        varying = varying_values(flat, known)
        for eqn in flat.eqns:
            constant = [id(var) not in varying for var in eqn.invars]
            if all(constant):
                continue
            costs[eqn] += _own_operations(eqn, constant, self.compact)
            for body, copies, passed in _bodies(eqn, constant):
                for inner, size in self._estimate(body, passed).items():
                    costs[inner] += size * copies
        return costs


def elements(jaxpr: Jaxpr | ClosedJaxpr) -> int:
    """A rough measure of a jaxpr's running time: the elements that its equations produce."""
    size = 0
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        inner = sum(map(elements, jaxprs_in_params(eqn.params)))
        own = sum(getattr(aval_of(var), "size", 1) for var in eqn.outvars)
        weight = 100 if eqn.primitive.name in ("random_bits", "random_split", "while") else 1
        size += inner * eqn.params.get("length", 1) + weight * own
    return size


def stays_a_loop(scan: JaxprEqn) -> bool:
    length = scan.params["length"]
    return length > 1 and length * elements(scan.params["jaxpr"]) > MAX_UNROLLED_SCAN


def _place(eqn: JaxprEqn) -> str:
    found = re.search(r"([^/]+?)[:\d]+ \(([^<)]*\w)", source_info_util.summarize(eqn.source_info))
    return f"{found[2]} of {found[1]}" if found else f"'{eqn.primitive.name}'"


def _bodies(eqn: JaxprEqn, constant: list[bool]) -> Iterator[tuple[AnyJaxpr, int, list[bool]]]:
    """Each jaxpr in an equation, its number of copies in the kernel, and its constant arguments."""
    name, p = eqn.primitive.name, eqn.params
    if name == "rows":
        pairs = zip(constant, p["in_axes"], strict=True)
        yield p["body"], 1, [fixed and axis is None for fixed, axis in pairs]
    elif name == "custom_linear_solve":
        yield p["jaxprs"].solve, 1, [False] * len(p["jaxprs"].solve.in_avals)
    elif name == "scan":
        yield p["jaxpr"], 1 if stays_a_loop(eqn) else p["length"], constant
    elif name == "fused":
        yield p["program"].jaxpr, p["size"], constant
    elif name == "cond":
        yield from ((branch, 1, constant[1:]) for branch in p["branches"])
    elif name == "while":
        for body, copies in ((p["cond_jaxpr"], 2), (p["body_jaxpr"], 1)):
            yield body, copies, constant[len(constant) - len(body.in_avals) :]


def _own_operations(eqn: JaxprEqn, constant: list[bool], compact: bool) -> int:
    name = eqn.primitive.name
    shapes = [aval_of(var).shape for var in eqn.invars]
    sizes, results = list(map(math.prod, shapes)), sum(aval_of(v).size for v in eqn.outvars)
    if name in ("rows", "scan"):
        return results
    if name == "dot_general" and compact:
        return _product(eqn, sizes, constant)
    if name in ("cholesky", "lu"):
        return sizes[0] * shapes[0][-1] // (3 if name == "cholesky" else 1)
    if name == "triangular_solve":
        return sizes[1] * shapes[0][-1]
    if name == "sort":
        return len(sizes) * sizes[0] * shapes[0][eqn.params["dimension"]].bit_length() ** 2
    if name == "top_k":
        return 5 * sizes[0] + 20 * results
    if name in ("random_bits", "random_split", "random_fold_in"):
        return results + _THREEFRY * min(results, 6 * sizes[0])
    if name in ("gather", "dynamic_slice") and not all(constant[1:]):
        return 2 * results + (0 if constant[0] else sizes[0])
    if name == "dynamic_update_slice" and not all(constant[2:]):
        return sizes[1] * math.prod(1 + n - k for n, k in zip(shapes[0], shapes[1], strict=True))
    if name.startswith("scatter"):
        axes = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
        places = 1 if constant[1] else 2 * math.prod(shapes[0][axis] for axis in axes)
        return sizes[2] * places if name != "scatter" or not constant[1] else 0
    return arithmetic(eqn)


def _product(eqn: JaxprEqn, sizes: list[int], constant: list[bool]) -> int:
    """A large product loops along its longest side, and its operands and results pass through arrays."""
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    left, unrolled = aval_of(eqn.invars[0]).shape, arithmetic(eqn)
    count, terms = (math.prod(left[axis] for axis in axes) for axes in (batch, summed))
    if not unrolled:
        return 0
    longest = max(terms, *(size // (count * terms) for size in sizes))
    traffic = sum(size for size, fixed in zip(sizes, constant, strict=True) if not fixed)
    return min(unrolled, unrolled // longest + traffic + result_of(eqn).size)
