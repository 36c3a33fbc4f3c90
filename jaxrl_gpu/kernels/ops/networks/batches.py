"""Draws a minibatch's rows. XLA's gather copies them element by element, an array at a time."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.kernels.ops.networks.functions import Function, Module
from jaxrl_gpu.kernels.ops.networks.plan import Plan
from jaxrl_gpu.kernels.primitive import Builtin, kernels_allowed

T = TypeVar("T")

_MIN_ELEMENTS = 4096  # fewer elements are not worth a kernel's compilation


def take_rows(tree: T, rows: Array) -> T:
    """`array[rows]` for every array of a tree. A row out of range is clipped into it."""
    arrays, structure = jax.tree.flatten(tree)
    suited = [k for k, a in enumerate(arrays) if a.size and a.dtype in (jnp.float32, jnp.int32)]
    elements = len(rows) * sum(arrays[k].size // len(arrays[k]) for k in suited)

    def on_xla() -> list[Array]:
        return _plain(rows, *arrays)

    def on_kernel() -> list[Array]:
        operands = rows.astype(jnp.int32), *(arrays[k] for k in suited)
        found = dict(zip(suited, Builtin(_plain, operands, _native)(*operands), strict=True))
        return [found[k] if k in found else _plain(rows, a)[0] for k, a in enumerate(arrays)]

    if elements < _MIN_ELEMENTS or not kernels_allowed.value:
        return jax.tree.unflatten(structure, on_xla())
    return jax.tree.unflatten(structure, jax.lax.platform_dependent(cpu=on_kernel, default=on_xla))


def _plain(rows: Array, *arrays: Array) -> list[Array]:
    return [jnp.take(a, rows, axis=0, mode="clip") for a in arrays]


def _native(size: int, args: Sequence[Array]) -> list[Array]:
    rows, *arrays = args
    tables = [a.reshape(*a.shape[:2], -1) for a in arrays]
    plan = Plan(size, rows.shape[1], weights=32 * sum(table.shape[2] for table in tables))
    index, steps = plan.argument(rows[..., None], by_rows=True), []
    for table in tables:
        _, length, columns = table.shape
        source, target = plan.argument(table, by_rows=False), plan.rows_out(columns, table.dtype)
        copy = functools.partial(_copy, plan.module, length, columns)
        steps.append((copy, (index, source, target)))
    pairs = zip(plan.run(steps), arrays, strict=True)
    return [found.reshape(*found.shape[:2], *a.shape[2:]) for found, a in pairs]


def _copy(module: Module, length: int, columns: int, rows: int) -> str:
    """A function of (indices, table, result)."""
    f = Function(module.width)
    with f.counting(rows) as row:
        index = f.add(f"sext i32 {f.add('load i32, ptr ' + f.at('%p0', row))} to i64")
        for bound, limit in (("smax", 0), ("smin", length - 1)):
            index = f.add(f"call i64 @llvm.{bound}.i64(i64 {index}, i64 {limit})")
        places = f"ptr {f.at('%p2', row, columns)}, ptr {f.at('%p1', index, columns)}"
        f.lines.append(f"call void @llvm.memcpy.p0.p0.i64({places}, i64 {4 * columns}, i1 false)")
    return module.define(3, f)
