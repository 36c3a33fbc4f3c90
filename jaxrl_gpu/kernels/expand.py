"""Expands a jaxpr into a scalar graph. An array becomes a NumPy array of node ids."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxrl_gpu.kernels.graph import KEY, TYPES, Graph, Unsupported
from jaxrl_gpu.kernels.keys import is_key
from jaxrl_gpu.kernels.scalar import Scalar

Ids = np.ndarray
Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}
"""For each primitive's name, `rule(expander, eqn, *operands)`. The `rules` package fills it."""

MAX_ARRAY_SIZE = 500_000


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@functools.cache
def type_of(dtype: Any) -> str:
    """The graph's type for a JAX dtype. A threefry key is one 64-bit scalar."""
    if str(dtype) == "key<fry>":
        return KEY
    if isinstance(dtype, np.dtype) and dtype.str[1:] in TYPES:
        return dtype.str[1:]
    raise Unsupported(f"it uses the dtype {dtype}")


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether or not this version of JAX wraps the two together."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


class Expander:
    """A graph, and array-level helpers for the rules that build it."""

    def __init__(self) -> None:
        self.graph = Graph()

    def lift(self, array: Any, type_: str | None = None) -> Ids:
        """The nodes of a constant array."""
        if type_ is None and is_key(array.dtype):
            type_of(array.dtype)
            with jax.core.eval_context():
                words = self.lift(jax.random.key_data(array))
            return self.map("pair", KEY, words[..., 0], words[..., 1])
        array = np.asarray(array, type_)
        type_ = type_of(array.dtype)
        return self.pack([self.graph.const(value, type_) for value in array.flat], array.shape)

    def zeros(self, aval: Any) -> Ids:
        return np.full(aval.shape, self.graph.const(0, type_of(aval.dtype)), np.int32)

    @staticmethod
    def pack(ids: Sequence[int], shape: Sequence[int]) -> Ids:
        return np.array(ids, np.int32).reshape(shape)

    def known(self, ids: Ids) -> bool:
        return all(a in self.graph.values for a in ids.ravel().tolist())

    def each(self, function: Callable[..., int], *arrays: Ids) -> Ids:
        """Applies a function of node ids element by element, with broadcasting."""
        shape = np.shape(arrays[0])
        if any(np.shape(array) != shape for array in arrays):
            arrays = np.broadcast_arrays(*arrays)
            shape = arrays[0].shape
        return self.pack(list(map(function, *(np.ravel(a).tolist() for a in arrays))), shape)

    def map(self, op: str, type_: str, *arrays: Ids) -> Ids:
        return self.each(functools.partial(self.graph.op, op, type_), *arrays)

    def apply(self, function: Callable[..., Scalar], *arrays: Ids) -> Ids:
        """As `each`, for a function of Scalars."""
        graph = self.graph
        return self.each(lambda *ids: function(*[Scalar(graph, a) for a in ids]).id, *arrays)

    def select(self, on: Any, yes: Ids, no: Ids) -> Ids:
        return self.each(self.graph.select, on, yes, no)

    def scalar(self, a: Any) -> Scalar:
        return Scalar(self.graph, int(a))

    def call(self, closed: Any, args: Sequence[Ids]) -> list[Ids]:
        """Expands a jaxpr on arrays of nodes."""
        jaxpr, consts = open_jaxpr(closed)
        arrays = dict(zip(jaxpr.invars, args, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            _check(var.aval)
            arrays[var] = self.lift(const if hasattr(const, "dtype") else np.asarray(const))

        def read(var: Any) -> Ids:
            if isinstance(var, core.Literal):
                return self.lift(var.val, _check(var.aval))
            return arrays[var]

        for eqn in _needed(jaxpr):
            for var in eqn.outvars:
                _check(var.aval)
            results = self._equation(eqn, [read(var) for var in eqn.invars])
            if not eqn.primitive.multiple_results:
                results = [results]
            for var, result in zip(eqn.outvars, results, strict=True):
                arrays[var] = np.asarray(result)
                assert arrays[var].shape == var.aval.shape, f"wrong shape from {eqn.primitive}"
        return [read(var) for var in jaxpr.outvars]

    def call_function(self, function: Callable[..., Any], eqn: Any, args: Sequence[Ids]) -> Any:
        """Expands an equation by way of an equivalent JAX function of its operands."""
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars]
        results = self.call(jax.make_jaxpr(function)(*shapes), args)
        return results if eqn.primitive.multiple_results else results[0]

    def _equation(self, eqn: Any, args: list[Ids]) -> Any:
        name = eqn.primitive.name
        if name in RULES:
            try:
                return RULES[name](self, eqn, *args)
            except (Unsupported, RecursionError, Warning):
                raise
            except Exception as error:  # JAX changes its primitives' parameters without notice
                raise Unsupported(f"the rule for '{name}' failed with {error!r}") from error
        if all(map(self.known, args)) and not any(is_key(v.aval.dtype) for v in eqn.invars):
            return self._evaluate(eqn, args)
        raise Unsupported(f"it uses the primitive '{name}'")

    def _evaluate(self, eqn: Any, args: list[Ids]) -> Any:
        values = [
            np.array([self.graph.values[a] for a in ids.flat], var.aval.dtype).reshape(ids.shape)
            for var, ids in zip(eqn.invars, args, strict=True)
        ]
        try:
            with jax.core.eval_context():
                results = eqn.primitive.bind(*values, **eqn.params)
        except Exception as error:  # such as a collective, which means nothing on its own
            raise Unsupported(f"it uses the primitive '{eqn.primitive.name}'") from error
        if eqn.primitive.multiple_results:
            return [self.lift(result) for result in results]
        return self.lift(results)


def _check(aval: Any) -> str:
    """The graph's type for a value that a kernel can hold."""
    type_ = type_of(getattr(aval, "dtype", type(aval).__name__))
    if aval.size > MAX_ARRAY_SIZE:
        raise Unsupported(f"it uses an array of {aval.size:,} elements (limit {MAX_ARRAY_SIZE:,})")
    return type_


def _needed(jaxpr: core.Jaxpr) -> list[Any]:
    wanted = {id(var) for var in jaxpr.outvars}
    needed = []
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in wanted for var in eqn.outvars):
            wanted.update(map(id, eqn.invars))
            needed.append(eqn)
    return needed[::-1]
