"""The work between products: any element-wise JAX function, and LayerNorm."""

import functools
import inspect
from collections.abc import Callable

import jax
import numpy as np

from jaxrl_gpu.kernels.expand import expand
from jaxrl_gpu.kernels.graph.schedule import KernelBody
from jaxrl_gpu.kernels.ops.networks.functions import Function, Module
from jaxrl_gpu.kernels.ops.networks.stages import EPSILON


@functools.lru_cache(maxsize=64)
def scalar_body(function: Callable[..., object]) -> KernelBody:
    """The graph of a JAX function of single floats."""
    numbers = [jax.ShapeDtypeStruct((), np.float32)] * len(inspect.signature(function).parameters)
    return expand(jax.make_jaxpr(function)(*numbers), "cpu")


def elementwise(module: Module, body: KernelBody, size: int) -> str:
    """A function of (*inputs, *outputs), each of `size` floats. An output may replace an input."""
    # Several registers at a time, or the processor would wait on each link of a long formula.
    f, count = Function(4 * module.width, body.graph), len(body.inputs)

    def one_vector(first: object, lanes: int) -> None:
        pointers = [f.at(f"%p{k}", first) for k in range(count + len(body.outputs))]
        f.inputs = [f.read(pointer, 0, lanes) for pointer in pointers[:count]]
        f.block(body.block)
        for store in body.stores:
            f.write(f.name(store.node), pointers[count + store.buffer], 0, lanes)

    rest = size % f.width
    if size > rest:
        with f.counting(size - rest, f.width) as first:
            one_vector(first, f.width)
    if rest:
        one_vector(size - rest, rest)
    return module.define(count + len(body.outputs), f)


class _Rows(Function):
    """A function over rows of `columns` floats, each of which is a list of vectors."""

    def __init__(self, width: int, columns: int) -> None:
        super().__init__(width)
        self.columns, self.starts = columns, range(0, columns, width)

    def row(self, pointer: str, index: object = 0) -> list[str]:
        first = self.at(pointer, index, self.columns)
        return [self.read(first, j, self.columns - j) for j in self.starts]

    def put(self, row: list[str], pointer: str, index: object = 0) -> None:
        first = self.at(pointer, index, self.columns)
        for j, value in zip(self.starts, row, strict=True):
            self.write(value, first, j, self.columns - j)

    def each(self, name: str, a: list[str], b: list[str] | str) -> list[str]:
        return [self.op(name, one, b if isinstance(b, str) else b[j]) for j, one in enumerate(a)]

    def mean(self, row: list[str]) -> str:
        return self.op("mul", self.total(row), self.number(1 / self.columns))

    def standardised(self, x: list[str]) -> tuple[list[str], str]:
        """The standardised row, and the reciprocal of its standard deviation."""
        mean, squares = self.mean(x), self.mean(self.each("mul", x, x))
        variance = self.op("sub", squares, self.op("mul", mean, mean))
        variance = self.intrinsic("maxnum", variance, self.number(0))
        variance = self.op("add", variance, self.number(EPSILON))
        factor = self.op("div", self.number(1), self.intrinsic("sqrt", variance))
        return self.each("mul", self.each("sub", x, mean), factor), factor


def layer_norm(module: Module, rows: int, columns: int) -> str:
    """A function of (x, scale, bias, result)."""
    f = _Rows(module.width, columns)
    with f.counting(rows) as row:
        standard, _ = f.standardised(f.row("%p0", row))
        f.put(f.each("add", f.each("mul", standard, f.row("%p1")), f.row("%p2")), "%p3", row)
    return module.define(4, f)


def layer_norm_backward(module: Module, rows: int, columns: int, to_params: bool) -> str:
    """A function of (x, scale, the result's gradient, x's), and the sums for scale's and bias's.

    With s the standardised row and g = gradient·scale, x's is (g - mean g - s·mean(g·s)) / std.
    """
    f = _Rows(module.width, columns)
    with f.counting(rows) as row:
        (standard, factor), gradient = f.standardised(f.row("%p0", row)), f.row("%p2", row)
        if to_params:
            f.put(f.each("add", f.each("mul", gradient, standard), f.row("%p4")), "%p4")
            f.put(f.each("add", gradient, f.row("%p5")), "%p5")
        scaled = f.each("mul", gradient, f.row("%p1"))
        along = f.each("mul", standard, f.mean(f.each("mul", scaled, standard)))
        centred = f.each("sub", f.each("sub", scaled, f.mean(scaled)), along)
        f.put(f.each("mul", centred, factor), "%p3", row)
    return module.define(6 if to_params else 4, f)
