"""Kernels for all the layers of a ReLU network at once, forwards and backwards.

XLA runs each product, bias, ReLU and sum as a pass of its own over memory, and wakes its threads
for each. Here a thread takes its rows through every layer, a slab at a time, while they are cached.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_gpu.kernels import native
from jaxrl_gpu.kernels.handler import emit_handler
from jaxrl_gpu.kernels.products import Call, Finish, Module, call

_SLAB = 96
"""Rows at a time. It is a multiple of every block's height."""
_WORK_PER_THREAD = 1_000_000
"""Fewer multiply-adds than this, about 30 µs, are done sooner than another thread wakes."""


class Buffer(NamedTuple):
    """How a buffer is divided among tasks, in floats. A stride of 0 shares it."""

    per_network: int
    per_part: int
    per_row: int


class Plan:
    """`size` networks of the same `widths`, each on `rows` rows that are cut into `parts` tasks."""

    def __init__(self, size: int, rows: int, widths: Sequence[int]) -> None:
        self.size, self.rows, self.widths = size, rows, widths
        self.layers = list(itertools.pairwise(widths))
        work = rows * sum(map(math.prod, self.layers))
        self.threads = max(size * work // _WORK_PER_THREAD, 1)
        parts = min(
            -(-(os.cpu_count() or 1) // size), max(work // _WORK_PER_THREAD, 1), -(-rows // 48)
        )
        self.part_rows = -(-rows // parts)
        self.parts = -(-rows // self.part_rows)
        self.module = Module(native.host().width)

    def by_rows(self, array: Any) -> Buffer:
        width = array.shape[-1]
        return Buffer(self.whole(array).per_network, self.part_rows * width, width)

    def whole(self, array: Any) -> Buffer:
        return Buffer(math.prod(array.shape[1:]) if array.shape[0] > 1 else 0, 0, 0)

    def rows_of(self, width: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size, self.rows, width), jnp.float32)

    def run(
        self,
        slab: Callable[[int], str],
        args: Sequence[jax.Array],
        results: Sequence[jax.ShapeDtypeStruct],
        buffers: Sequence[Buffer],
        cleared: Sequence[int] = (),
    ) -> list[jax.Array]:
        """Calls `slab(rows)` on every slab, after zeroing this task's share of the `cleared`."""
        pointers = [f"%b{k}" for k in range(len(buffers))]

        def part(rows: int) -> str:
            return call(
                self.module.pieces(rows, _SLAB, slab, [b.per_row for b in buffers]), pointers
            )

        lines = [
            f"%network = udiv i64 %task, {self.parts}",
            f"%part = urem i64 %task, {self.parts}",
        ]
        for k, buffer in enumerate(buffers):
            side, index = ("%args", k) if k < len(args) else ("%rets", k - len(args))
            lines += [
                f"%d{k} = call ptr @data(ptr {side}, i64 {index})",
                f"%n{k} = getelementptr [{buffer.per_network} x float], ptr %d{k}, i64 %network",
                f"%b{k} = getelementptr [{buffer.per_part} x float], ptr %n{k}, i64 %part",
            ]
        for k in cleared:
            lines.append(
                f"call void @llvm.memset.p0.i64(ptr %b{k}, i8 0, i64 {4 * buffers[k].per_part}, i1 0)"
            )
        last = self.rows - (self.parts - 1) * self.part_rows
        lines += [
            f"%final = icmp eq i64 %part, {self.parts - 1}\nbr i1 %final, label %last, label %other",
            f"last:\n{part(last)}\nret void\nother:\n{part(self.part_rows)}\nret void",
        ]
        tasks = self.size * self.parts
        ir = "\n".join(
            [
                "@one = internal constant float 1.0",
                f"define internal i64 @tasks(ptr %rets) {{\nret i64 {tasks}\n}}",
                "define internal void @task(ptr %args, ptr %rets, i64 %task) #0 {",
                *lines,
                "}",
                self.module.text(),
                emit_handler(self.module.width, tasks_per_thread=max(tasks // self.threads, 1)),
            ]
        )
        name = native.name_of(ir)
        native.register(name, ir)
        return list(jax.ffi.ffi_call(name, list(results))(*args))


def _scratch(plan: Plan) -> list[str]:
    return [f"%scratch{k} = alloca [{_SLAB * max(plan.widths)} x float], align 64" for k in (0, 1)]


def forward(size: int, args: Sequence[jax.Array], keep: bool) -> list[jax.Array]:
    """From `(x, weights, bias, weights, ...)` to every layer's output, or without `keep` the last's."""
    plan = Plan(size, args[0].shape[1], [args[0].shape[2], *(bias.shape[1] for bias in args[2::2])])
    module, depth = plan.module, len(plan.layers)
    results = [plan.rows_of(width) for width in plan.widths[1 if keep else -1 :]]
    buffers = [plan.by_rows(args[0]), *map(plan.whole, args[1:]), *map(plan.by_rows, results)]
    hidden = [f"%p{len(args) + k}" if keep else f"%scratch{k % 2}" for k in range(depth - 1)]
    values = ["%p0", *hidden, f"%p{len(buffers) - 1}"]

    def slab(rows: int) -> str:
        calls: list[Call] = []
        for k, (before, after) in enumerate(plan.layers):
            finish: Finish = "bias" if k == depth - 1 else "bias_relu"
            product = module.product(rows, after, before, (before, 1), finish)
            calls.append((product, [values[k], f"%p{2 * k + 1}", values[k + 1], f"%p{2 * k + 2}"]))
        return module.sequence(len(buffers), calls, () if keep else _scratch(plan))

    return plan.run(slab, args, results, buffers)


def backward(
    size: int, args: Sequence[jax.Array], to_input: bool, to_weights: bool
) -> list[jax.Array]:
    """From `(each layer's input, each layer's weights, the output's gradient)` to gradients.

    They are the input's if `to_input`, then `(weights, bias, weights, ...)` if `to_weights`.
    """
    depth = len(args) // 2
    inputs, slope = args[:depth], args[-1]
    plan = Plan(size, slope.shape[1], [a.shape[2] for a in (*inputs, slope)])
    module, transposed = plan.module, [weights.swapaxes(1, 2) for weights in args[depth:-1]]
    shapes = [shape for layer in plan.layers for shape in (layer, layer[1:])] if to_weights else []
    sums = [jax.ShapeDtypeStruct((size, plan.parts, *shape), jnp.float32) for shape in shapes]
    rows_out = [plan.rows_of(plan.widths[0])] if to_input else []
    buffers = [
        *map(plan.by_rows, inputs),
        *map(plan.whole, transposed),
        *map(plan.by_rows, (slope, *rows_out)),
        *(Buffer(plan.parts * math.prod(shape), math.prod(shape), 0) for shape in shapes),
    ]
    first_sum = len(buffers) - len(sums)
    slopes = [
        f"%p{len(args)}",
        *(f"%scratch{k % 2}" for k in range(1, depth)),
        f"%p{len(args) - 1}",
    ]

    def slab(rows: int) -> str:
        calls: list[Call] = []
        for k, (before, after) in reversed(list(enumerate(plan.layers))):
            if to_weights:
                weights = module.product(before, after, rows, (1, before), "add")
                bias = module.product(1, after, rows, (0, 0), "add")
                calls.append((weights, [f"%p{k}", slopes[k + 1], f"%p{first_sum + 2 * k}", "null"]))
                calls.append((bias, ["@one", slopes[k + 1], f"%p{first_sum + 2 * k + 1}", "null"]))
            if k or to_input:
                product = module.product(
                    rows, before, after, (after, 1), "where_positive" if k else "store"
                )
                calls.append((product, [slopes[k + 1], f"%p{depth + k}", slopes[k], f"%p{k}"]))
        return module.sequence(len(buffers), calls, _scratch(plan))

    operands = [*inputs, *transposed, slope]
    results = plan.run(slab, operands, rows_out + sums, buffers, range(first_sum, len(buffers)))
    # Written as additions, the sum over the parts joins whatever reads the gradient.
    totals = [
        sum((a[:, k] for k in range(1, plan.parts)), a[:, 0]) for a in results[len(rows_out) :]
    ]
    return results[: len(rows_out)] + totals
