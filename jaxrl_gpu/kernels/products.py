"""LLVM IR for matrix products of fixed sizes, as functions whose arguments are all pointers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

Finish = Literal["bias", "bias_relu", "where_positive", "store", "add"]
"""What happens to a product P on its way to C, given a fourth array E.

bias: P + E, where E is one row. bias_relu: the same, through a ReLU. where_positive: P where E > 0,
else 0. store: P. add: C + P.
"""

Call = tuple[str, Sequence[str]]
"""A function, and the pointers to call it with."""


class Module:
    """A growing set of functions over float32 arrays. Equal functions are written once."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._names: dict[str, str] = {}

    def text(self) -> str:
        return "".join(f"define internal void {name}{body}" for body, name in self._names.items())

    def function(self, pointers: int, lines: Sequence[str]) -> str:
        """Defines a function of `%p0`, `%p1`, ... and returns its name."""
        head = ", ".join(f"ptr %p{k}" for k in range(pointers))
        body = "\n".join([f"({head}) #0 {{", "entry:", *lines, "ret void", "}\n"])
        return self._names.setdefault(body, f"@f{len(self._names)}")

    def sequence(self, pointers: int, calls: Sequence[Call], prologue: Sequence[str] = ()) -> str:
        return self.function(pointers, [*prologue, *(call(*each) for each in calls)])

    def pieces(
        self, total: int, size: int, piece: Callable[[int], str], strides: Sequence[int]
    ) -> str:
        """Covers `total` with calls of `piece(size)` and one for the rest.

        Each pointer moves by its stride, in floats, for every unit that has been covered.
        """
        if total <= size:
            return piece(total)

        def moved(tag: str, function: str, units: object) -> list[str]:
            names = [f"%{tag}{k}" for k in range(len(strides))]
            steps = zip(names, strides, strict=True)
            moves = (
                f"{n} = getelementptr [{s} x float], ptr %p{k}, i64 {units}"
                for k, (n, s) in enumerate(steps)
            )
            return [*moves, call(function, names)]

        whole, rest = total - total % size, total % size
        lines = [
            "br label %top\ntop:\n%done = phi i64 [0, %entry], [%later, %top]",
            *moved("at", piece(size), "%done"),
            f"%later = add i64 %done, {size}\n%more = icmp ult i64 %later, {whole}",
            "br i1 %more, label %top, label %end\nend:",
            *(moved("last", piece(rest), whole) if rest else ()),
        ]
        return self.function(len(strides), lines)

    def product(self, m: int, n: int, k: int, a_strides: tuple[int, int], finish: Finish) -> str:
        """A function of (A, B, C, E) for A[m, k] · B[k, n]. All but A are row-major."""
        # A block of C stays in registers: 24 of AVX-512's 32, or 12 of the others' 16.
        most_vectors, registers = (4, 24) if self.width == 16 else (2, 12)
        e_stride = n if finish == "where_positive" else 0

        def panel(columns: int) -> str:
            height = min(registers // -(-columns // self.width), 12)

            def block(rows: int) -> str:
                return self._block(rows, columns, n, k, a_strides, finish)

            return self.pieces(m, height, block, (a_strides[0], 0, n, e_stride))

        return self.pieces(n, most_vectors * self.width, panel, (0, 1, 1, 1))

    def _block(
        self, rows: int, columns: int, n: int, k: int, a_strides: tuple[int, int], finish: Finish
    ) -> str:
        width, lines = self.width, list[str]()
        vector, suffix = f"<{width} x float>", f"v{width}f32"
        cells = [(i, j) for i in range(rows) for j in range(0, columns, width)]

        def add(instruction: str) -> str:
            lines.append(f"%v{len(lines)} = {instruction}")
            return f"%v{len(lines) - 1}"

        def mask(j: int) -> str:
            return (
                f"<{width} x i1> <{', '.join(f'i1 {int(j + e < columns)}' for e in range(width))}>"
            )

        def load(base: str, row: int, j: int) -> str:
            place = add(f"getelementptr float, ptr {base}, i64 {row * n + j}")
            if j + width <= columns:
                return add(f"load {vector}, ptr {place}, align 4")
            masked = f"ptr {place}, i32 4, {mask(j)}, {vector} zeroinitializer"
            return add(f"call {vector} @llvm.masked.load.{suffix}.p0({masked})")

        def store(value: str, row: int, j: int) -> None:
            place = add(f"getelementptr float, ptr %p2, i64 {row * n + j}")
            masked = (
                f"@llvm.masked.store.{suffix}.p0({vector} {value}, ptr {place}, i32 4, {mask(j)})"
            )
            whole = f"store {vector} {value}, ptr {place}, align 4"
            lines.append(whole if j + width <= columns else f"call void {masked}")

        lines.append("br label %top\ntop:\n%k = phi i64 [0, %entry], [%later, %top]")
        lines += [
            f"%s{i}.{j} = phi {vector} [zeroinitializer, %entry], [%t{i}.{j}, %top]"
            for i, j in cells
        ]
        a = add(f"getelementptr [{a_strides[1]} x float], ptr %p0, i64 %k")
        b = add(f"getelementptr [{n} x float], ptr %p1, i64 %k")
        right = {j: load(b, 0, j) for j in range(0, columns, width)}
        for i in range(rows):
            one = add(
                "load float, ptr " + add(f"getelementptr float, ptr {a}, i64 {i * a_strides[0]}")
            )
            first = add(f"insertelement {vector} poison, float {one}, i32 0")
            left = add(
                f"shufflevector {vector} {first}, {vector} poison, <{width} x i32> zeroinitializer"
            )
            for j, value in right.items():
                terms = ", ".join(f"{vector} {term}" for term in (left, value, f"%s{i}.{j}"))
                lines.append(f"%t{i}.{j} = call {vector} @llvm.fmuladd.{suffix}({terms})")
        lines.append(f"%later = add i64 %k, 1\n%more = icmp ult i64 %later, {k}")
        lines.append("br i1 %more, label %top, label %end\nend:")

        for i, j in cells:
            value = f"%t{i}.{j}"
            if finish in ("bias", "bias_relu", "add"):
                other = load("%p2", i, j) if finish == "add" else load("%p3", 0, j)
                value = add(f"fadd {vector} {value}, {other}")
            if finish in ("bias_relu", "where_positive"):
                # An unordered comparison lets a NaN through, as XLA's maximum does.
                test = (
                    f"ugt {vector} {value}"
                    if finish == "bias_relu"
                    else f"ogt {vector} {load('%p3', i, j)}"
                )
                keep = add(f"fcmp {test}, zeroinitializer")
                value = add(
                    f"select <{width} x i1> {keep}, {vector} {value}, {vector} zeroinitializer"
                )
            store(value, i, j)
        return self.function(4, lines)


def call(function: str, pointers: Sequence[str]) -> str:
    return f"call void {function}({', '.join(f'ptr {pointer}' for pointer in pointers)})"
