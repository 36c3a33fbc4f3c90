"""Writes a scheduled graph as the LLVM function `@tile`, in which each scalar is a vector."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from jaxrl_gpu.kernels.graph import BOOL, Graph
from jaxrl_gpu.kernels.schedule import Block, BranchBlock, LoopBlock

_FLOAT_INTRINSICS = {
    "abs": "fabs",
    **{op: op for op in ("sqrt", "floor", "ceil", "rint", "round", "copysign", "fma")},
}
_INTEGER_INSTRUCTIONS = {"shr": "lshr", "sar": "ashr"}
_LONGEST_BLOCK = 1500
"""LLVM's time to schedule a basic block and allocate its registers grows with its length squared."""


def _element(type_: str) -> str:
    return {"f4": "float", "f8": "double", BOOL: "i1"}.get(type_) or f"i{8 * int(type_[1])}"


def emit_tile(graph: Graph, block: Block, outputs: Sequence[tuple[int, int]], width: int) -> str:
    """`@tile(in, out)`. Input nodes hold their byte offsets; `outputs` are (node, byte offset)."""
    return _Emitter(graph, outputs, width).function(block)


class _Emitter:
    def __init__(self, graph: Graph, outputs: Sequence[tuple[int, int]], width: int) -> None:
        self.graph, self.width = graph, width
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.helpers: dict[str, str] = {}
        self.label, self.started = "entry", 0
        self.vectors = {t: f"<{width} x {_element(t)}>" for t in {n[1] for n in graph.nodes} - {""}}
        self.pending: dict[int, list[int]] = {}
        for a, offset in outputs:
            self.pending.setdefault(a, []).append(offset)

    def function(self, block: Block) -> str:
        for item in block:  # an output is stored at once, which frees its register
            self._block([item])
            for a in [item] if isinstance(item, int) else item.results:
                self._store(a)
        for a in list(self.pending):
            self._store(a)
        head = "define internal void @tile(ptr noalias %in, ptr noalias %out) #0 {\nentry:"
        return "\n".join([*self.helpers.values(), head, *self.lines, "ret void\n}\n"])

    def _add(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def _name(self, a: int) -> str:
        if a not in self.graph.values:
            return self.names[a]
        value, type_ = self.graph.values[a], self.graph.type(a)
        text = "0x" + struct.pack(">d", value).hex() if type_[0] == "f" else str(int(value))
        return f"splat ({_element(type_)} {text})"

    def _vector(self, a: int) -> str:
        return self.vectors[self.graph.nodes[a][1]]

    def _typed(self, a: int) -> str:
        return f"{self._vector(a)} {self._name(a)}"

    def _store(self, a: int) -> None:
        for offset in self.pending.pop(a, ()):
            value = self._typed(a)
            if self.graph.type(a) == BOOL:
                bytes_ = f"<{self.width} x i8>"
                value = f"{bytes_} {self._add(f'zext {value} to {bytes_}')}"
            place = self._add(f"getelementptr i8, ptr %out, i64 {offset}")
            self.lines.append(f"store {value}, ptr {place}, align 4")

    def _block(self, block: Block) -> None:
        for item in block:
            if isinstance(item, int):
                self.names[item] = self._add(self._instruction(item))
                if len(self.lines) - self.started > _LONGEST_BLOCK:
                    self._cut()
            elif isinstance(item, BranchBlock):
                self._branch(item)
            else:
                self._loop(item)

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label, self.started = label, len(self.lines)

    def _cut(self) -> None:
        """Ends the basic block with a test that always passes, so that LLVM cannot join it up."""
        tag, passes = f"cut{len(self.lines)}", self._add("icmp ne ptr %in, null")
        self.lines.append(f"br i1 {passes}, label %{tag}, label %{tag}.never")
        self.lines.append(f"{tag}.never:\nret void")
        self._start(tag)

    def _if_any(self, go: int, yes: str, no: str, weights: str = "") -> None:
        bits = self._add(f"bitcast {self._typed(go)} to i{self.width}")
        some = self._add(f"icmp ne i{self.width} {bits}, 0")
        self.lines.append(f"br i1 {some}, label %{yes}, label %{no}{weights}")

    def _branch(self, branch: BranchBlock) -> None:
        tag, outside = f"branch{len(self.lines)}", self.label
        # Weights send the spills of a short branch, such as a call to libm, into the branch.
        rare = ', !prof !{!"branch_weights", i32 1, i32 100}' if len(branch.body) < 5 else ""
        self._if_any(branch.go, tag, f"{tag}.end", rare)
        self._start(tag)
        self._block(branch.body)
        inside = self.label
        self.lines.append(f"br label %{tag}.end")
        self._start(f"{tag}.end")
        for result, a in branch.results.items():
            arms = f"[{self._name(a)}, %{inside}], [zeroinitializer, %{outside}]"
            self.names[result] = self._add(f"phi {self._vector(a)} {arms}")

    def _loop(self, loop: LoopBlock) -> None:
        tag, outside = f"loop{len(self.lines)}", self.label
        self.lines.append(f"br label %{tag}")
        self._start(tag)
        first = len(self.lines)
        for param, init, _ in loop.carries:
            self.names[param] = self._add(
                f"phi {self._vector(init)} [{self._name(init)}, %{outside}]"
            )
        self._block(loop.before)
        self._if_any(loop.go, f"{tag}.more", f"{tag}.end")
        self._start(f"{tag}.more")
        self._block(loop.between)
        for line, (_, _, next_) in enumerate(loop.carries, first):
            self.lines[line] += f", [{self._name(next_)}, %{self.label}]"
        self.lines.append(f"br label %{tag}")
        self._start(f"{tag}.end")
        self._block(loop.after)
        self.names.update({result: self._name(a) for result, a in loop.results.items()})

    def _instruction(self, a: int) -> str:
        op, type_, *args = self.graph.nodes[a]
        vector = self.vectors[type_]
        if op == "input":
            place = self._add(f"getelementptr i8, ptr %in, i64 {args[0]}")
            if type_ != BOOL:
                return f"load {vector}, ptr {place}, align 4"
            bytes_ = f"<{self.width} x i8>"
            return f"icmp ne {bytes_} {self._add(f'load {bytes_}, ptr {place}, align 4')}, zeroinitializer"
        source = self.graph.type(args[0])
        operands = ", ".join([self._typed(args[0]), *map(self._name, args[1:])])
        if type_[0] == "f" and op == "rem":
            return self._libm("fmod", type_, args)
        if type_[0] == "f" and op in ("add", "sub", "mul", "div", "neg"):
            return f"f{op} contract {operands}"
        if op == "select":
            return f"select {', '.join(map(self._typed, args))}"
        if op in ("lt", "le", "eq", "ne"):
            if source[0] == "f":
                return f"fcmp {'u' if op == 'ne' else 'o'}{op} {operands}"
            return f"icmp {'' if op in ('eq', 'ne') else 's' if source[0] == 'i' else 'u'}{op} {operands}"
        if op in ("convert", "bitcast"):
            return f"{_cast(source, type_) if op == 'convert' else op} {operands} to {vector}"
        if op in _FLOAT_INTRINSICS:
            return self._intrinsic(_FLOAT_INTRINSICS[op], type_, list(map(self._typed, args)))
        if op.startswith("libm."):
            return self._libm(op.removeprefix("libm."), type_, args)
        return self._integer(op, type_, args, operands)

    def _integer(self, op: str, type_: str, args: list[int], operands: str) -> str:
        vector = self.vectors[type_]
        if op == "neg":
            return f"sub {vector} zeroinitializer, {self._name(args[0])}"
        if op == "not":
            return f"xor {operands}, splat ({_element(type_)} -1)"
        if op in ("div", "rem"):
            return self._divide(f"{'s' if type_[0] == 'i' else 'u'}{op}", type_, *args)
        if op == "popcount":
            return self._intrinsic("ctpop", type_, [operands])
        if op == "clz":
            return self._intrinsic("ctlz", type_, [operands, "i1 false"])
        if op == "pair":
            high, low = (self._add(f"zext {self._typed(a)} to {vector}") for a in args)
            return f"or {vector} {self._add(f'shl {vector} {high}, splat (i64 32)')}, {low}"
        if op in ("first", "second"):
            half = self._add(f"lshr {operands}, splat (i64 {32 if op == 'first' else 0})")
            return f"trunc {self._vector(args[0])} {half} to {vector}"
        return f"{_INTEGER_INSTRUCTIONS.get(op, op)} {operands}"

    def _divide(self, instruction: str, type_: str, a: int, b: int) -> str:
        if b in self.graph.values and type_[1] != "8":  # LLVM turns it into a vector product
            return f"{instruction} {self._typed(a)}, {self._name(b)}"
        # CPUs divide integers one lane at a time. Many inline copies of that take minutes to compile.
        vector, name = self.vectors[type_], f"{instruction}.{type_}"
        self.helpers[name] = f"""
define internal {vector} @{name}({vector} %a, {vector} %b) #0 {{
%result = {instruction} {vector} %a, %b
ret {vector} %result
}}"""
        return f"call {vector} @{name}({self._typed(a)}, {self._typed(b)})"

    def _intrinsic(self, name: str, type_: str, args: list[str]) -> str:
        suffix = f"v{self.width}{'f' if type_[0] == 'f' else 'i'}{8 * int(type_[1])}"
        return f"call {self.vectors[type_]} @llvm.{name}.{suffix}({', '.join(args)})"

    def _libm(self, name: str, type_: str, args: list[int]) -> str:
        name += "f" if type_ == "f4" else ""
        vector, element, numbers = self.vectors[type_], _element(type_), range(len(args))
        lanes = "\n".join(f"%x{k} = extractelement {vector} %a{k}, i32 %lane" for k in numbers)
        self.helpers[name] = f"""
declare {element} @{name}({", ".join(element for _ in numbers)})
define internal {vector} @each.{name}({", ".join(f"{vector} %a{k}" for k in numbers)}) #0 {{
entry:
br label %more
more:
%lane = phi i32 [0, %entry], [%next, %more]
%old = phi {vector} [zeroinitializer, %entry], [%new, %more]
{lanes}
%y = call {element} @{name}({", ".join(f"{element} %x{k}" for k in numbers)})
%new = insertelement {vector} %old, {element} %y, i32 %lane
%next = add i32 %lane, 1
%again = icmp ult i32 %next, {self.width}
br i1 %again, label %more, label %end
end:
ret {vector} %new
}}"""
        return f"call {vector} @each.{name}({', '.join(map(self._typed, args))})"


def _cast(source: str, to: str) -> str:
    signed, growth = source[0] == "i", int(to[1]) - int(source[1])
    if source[0] == "f":
        return {"f": "fpext" if growth > 0 else "fptrunc", "i": "fptosi", "u": "fptoui"}[to[0]]
    if to[0] == "f":
        return "sitofp" if signed else "uitofp"
    return "trunc" if growth < 0 else ("sext" if signed else "zext") if growth else "bitcast"
