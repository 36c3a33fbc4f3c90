"""bfloat16 on CPUs with AVX-512's instructions for it.

One instruction multiplies pairs of neighbours along the summed axis. A pair is as wide as a float,
so matrices of pairs cond through the same products and copies, with half as long a sum.
"""

from jaxrl_gpu.kernels.backends.cpu import native
from jaxrl_gpu.kernels.ops.networks.functions import ZEROS, Function, Module

_HALVES = "<32 x bfloat>"


def available() -> bool:
    """Whether these kernels are used. Where there is AMX too, XLA's products use that instead."""
    cpu = native.processor()
    return cpu.width == 16 and "+avx512bf16" in cpu.features and "+amx-bf16" not in cpu.features


def half(count: int) -> int:
    """The number of pairs. An odd element is paired with 0."""
    return -(-count // 2)


def multiply_add(f: Function, a: str, b: str, sums: str) -> str:
    halves = (f"{_HALVES} " + f.add(f"bitcast {f.vector} {v} to {_HALVES}") for v in (a, b))
    operands = ", ".join([f"{f.vector} {sums}", *halves])
    return f.add(f"call {f.vector} @llvm.x86.avx512bf16.dpbf16ps.512({operands})")


def _rounded(f: Function, first: str, second: str, interleaved: bool) -> str:
    operands = f"{f.vector} {second}, {f.vector} {first}"
    halves = f.add(f"call {_HALVES} @llvm.x86.avx512bf16.cvtne2ps2bf16.512({operands})")
    words = f.add(f"bitcast {_HALVES} {halves} to <32 x i16>")
    if interleaved:
        order = ", ".join(f"i32 {k // 2 + k % 2 * 16}" for k in range(32))
        words = f.add(f"shufflevector <32 x i16> {words}, <32 x i16> poison, <32 x i32> <{order}>")
    return f.add(f"bitcast <32 x i16> {words} to {f.vector}")


def of_columns(module: Module, rows: int, columns: int) -> str:
    """A function of (source, target), from `[rows, columns]` to `[rows, half(columns)]`."""
    f = Function(module.width)
    with f.counting(rows) as row:
        source, target = f.at("%p0", row, columns), f.at("%p1", row, half(columns))
        for j in range(0, columns, 32):
            first, second = (f.read(source, k, columns - k) for k in (j, j + 16))
            f.write(
                _rounded(f, first, second, interleaved=False), target, j // 2, half(columns - j)
            )
    return module.define(2, f)


def of_rows(module: Module, rows: int, columns: int) -> str:
    """A function of (source, target), from `[rows, columns]` to `[half(rows), columns]`."""

    def pair(count: int) -> str:
        f = Function(module.width)
        for j in range(0, columns, 16):
            first = f.read("%p0", j, columns - j)
            second = f.read("%p0", columns + j, columns - j) if count == 2 else ZEROS
            f.write(_rounded(f, first, second, interleaved=True), "%p1", j, columns - j)
        return module.define(2, f)

    f = Function(module.width)
    if rows > 1:
        with f.counting(rows // 2) as k:
            f.call(pair(2), [f.at("%p0", k, 2 * columns), f.at("%p1", k, columns)])
    if rows % 2:
        f.call(pair(1), [f.at("%p0", rows - 1, columns), f.at("%p1", rows // 2, columns)])
    return module.define(2, f)
