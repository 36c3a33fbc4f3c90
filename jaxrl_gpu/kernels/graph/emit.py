"""Writes a scheduled graph as LLVM IR. A back end says where its inputs and outputs lie."""

import abc
import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable

from jaxrl_gpu.kernels.graph.arrays import Arrays
from jaxrl_gpu.kernels.graph.nodes import BOOL, Graph, Node, Routine
from jaxrl_gpu.kernels.graph.schedule import Block, BranchBlock, LoopBlock, Scheduler

_FLOAT_INTRINSICS = {
    "abs": "fabs",
    **{op: op for op in ("sqrt", "floor", "ceil", "rint", "round", "copysign", "fma")},
}
_INTEGER_INSTRUCTIONS = {"shr": "lshr", "sar": "ashr"}
_LONGEST_BLOCK = 1500
"""LLVM's time to schedule a basic block and allocate its registers grows with its length squared."""

Write = tuple[int, Callable[[], None]]
"""A node, and the code that stores it."""


def element(type_: str) -> str:
    return {"f4": "float", "f8": "double", BOOL: "i1"}.get(type_) or f"i{8 * int(type_[1])}"


class Emitter(abc.ABC):
    """The lines of one function, in which each node is a vector of `width` lanes, or a scalar.

    Attributes:
        helpers: The functions that it calls, by name. Their attributes are the back end's `#0`.
    """

    table_space = 0
    """LLVM's address space for constants."""
    array_bytes = 2_000_000
    """The most that one lane's arrays take of the stack."""

    def __init__(self, graph: Graph, width: int) -> None:
        self.graph, self.width = graph, width
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.helpers: dict[str, str] = {}
        self.label, self.started = "entry", 0
        self.vectors = {t: self._lanes_of(element(t)) for t in {n[1] for n in graph.nodes} - {""}}
        self.arrays = Arrays(self, self.table_space, self.array_bytes)

    @abc.abstractmethod
    def input(self, type_: str, buffer: int, column: int) -> str:
        """The name of an input's value."""

    def cut(self) -> None:  # noqa: B027
        """Called when a basic block has grown long, which is the time for `go_on_if`."""

    def go_round(self) -> None:  # noqa: B027
        """Called where a loop is about to start another round."""

    def function(self, head: str, last: str = "ret void") -> str:
        """The IR of the function and its helpers."""
        lines = [f"{head} {{\nentry:", *self.arrays.declaration(), *self.lines, last, "}\n"]
        return "\n".join([*self.helpers.values(), *lines])

    def add(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def load(self, type_: str, pointer: str, align: int) -> str:
        """`pointer` comes with its type. In a buffer, a boolean is a byte."""
        if type_ != BOOL:
            return self.add(f"load {self.vectors[type_]}, {pointer}, align {align}")
        bytes_ = self._lanes_of("i8")
        stored = self.add(f"load {bytes_}, {pointer}, align {align}")
        return self.add(f"icmp ne {bytes_} {stored}, zeroinitializer")

    def store(self, a: int, pointer: str, align: int) -> None:
        value = self._typed(a)
        if self.graph.type(a) == BOOL:
            bytes_ = self._lanes_of("i8")
            value = f"{bytes_} {self.add(f'zext {value} to {bytes_}')}"
        self.lines.append(f"store {value}, {pointer}, align {align}")

    def go_on_if(self, test: str) -> None:
        """Returns from the function unless the instruction `test` gives true."""
        tag, passes = f"on{len(self.lines)}", self.add(test)
        self.lines.append(f"br i1 {passes}, label %{tag}, label %{tag}.not")
        self.lines.append(f"{tag}.not:\nret void")
        self._start(tag)

    def block(self, block: Block, writes: Iterable[Write] = ()) -> None:
        """Each value is stored as soon as it is computed, which frees its register."""
        pending: dict[int, list[Callable[[], None]]] = defaultdict(list)
        for a, write in (*writes, *self._make_arrays(block)):
            pending[a].append(write)
        for item in block:
            for a in self._item(item):
                for write in pending.pop(a, ()):
                    write()
            if len(self.lines) - self.started > _LONGEST_BLOCK:
                self.cut()
        for remaining in pending.values():  # constants, and values from outside the block
            for write in remaining:
                write()

    def _make_arrays(self, block: Block) -> list[Write]:
        writes: list[Write] = []
        for item in block:
            if isinstance(item, int) and self.graph.nodes[item][0] == "array":
                elements = self.graph.nodes[item][2:]
                self.arrays.make(item, len(elements))
                for k, a in enumerate(elements):
                    writes.append((a, functools.partial(self.arrays.store, item, k, a)))
            elif isinstance(item, LoopBlock):
                for array in item.stacked:
                    self.arrays.make(array, item.length)
        return writes

    def _item(self, item: int | BranchBlock | LoopBlock) -> Iterable[int]:
        """Writes its code, and gives the nodes that are to be stored by now."""
        if not isinstance(item, int):
            with self.arrays.scope():
                self._branch(item) if isinstance(item, BranchBlock) else self._loop(item)
            return item.results
        node = self.graph.nodes[item]
        if node[0] == "array":
            return node[2:]
        if node[0] == "input":
            self.names[item] = self.input(*node[1:])
        elif node[0] == "load":
            self.names[item] = self.arrays.load(*node[2:])
        elif node[0] == "gather":
            self.names[item] = self.arrays.gather(*node[2:])
        else:
            self.names[item] = self.add(self._instruction(node))
        return (item,)

    def _lanes_of(self, element: str) -> str:
        return element if self.width == 1 else f"<{self.width} x {element}>"

    def _constant(self, element: str, text: object) -> str:
        return str(text) if self.width == 1 else f"splat ({element} {text})"

    def name(self, a: int) -> str:
        if a not in self.graph.values:
            return self.names[a]
        value, type_ = self.graph.values[a], self.graph.type(a)
        text = "0x" + struct.pack(">d", value).hex() if type_[0] == "f" else int(value)
        return self._constant(element(type_), text)

    def _vector(self, a: int) -> str:
        return self.vectors[self.graph.nodes[a][1]]

    def _typed(self, a: int) -> str:
        return f"{self._vector(a)} {self.name(a)}"

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label, self.started = label, len(self.lines)

    def _if_any(self, go: int, yes: str, no: str, weights: str = "") -> None:
        some = self.name(go)
        if self.width > 1:
            bits = self.add(f"bitcast {self._typed(go)} to i{self.width}")
            some = self.add(f"icmp ne i{self.width} {bits}, 0")
        self.lines.append(f"br i1 {some}, label %{yes}, label %{no}{weights}")

    def _branch(self, branch: BranchBlock) -> None:
        tag, outside = f"branch{len(self.lines)}", self.label
        # Weights send the spills of a short branch, such as the call of a routine, into the branch.
        rare = ', !prof !{!"branch_weights", i32 1, i32 100}' if len(branch.body) < 5 else ""
        self._if_any(branch.go, tag, f"{tag}.end", rare)
        self._start(tag)
        self.block(branch.body)
        inside = self.label
        self.lines.append(f"br label %{tag}.end")
        self._start(f"{tag}.end")
        for result, a in branch.results.items():
            default = self.name(branch.defaults[result])
            arms = f"[{self.name(a)}, %{inside}], [{default}, %{outside}]"
            self.names[result] = self.add(f"phi {self._vector(a)} {arms}")

    def _loop(self, loop: LoopBlock) -> None:
        tag, outside = f"loop{len(self.lines)}", self.label
        self.lines.append(f"br label %{tag}")
        self._start(tag)
        first = len(self.lines)
        for param, init, _ in loop.carries:
            arm = f"[{self.name(init)}, %{outside}]"
            self.names[param] = self.add(f"phi {self._vector(init)} {arm}")
        counter = self.arrays.first_lane(loop.carries[0].param) if loop.stacked else 0
        store = self.arrays.store
        writes = [(a, functools.partial(store, to, counter, a)) for to, a in loop.stacked.items()]
        self.block(loop.before, writes)
        self._if_any(loop.go, f"{tag}.more", f"{tag}.end")
        self._start(f"{tag}.more")
        self.block(loop.between)
        self.go_round()
        for line, (_, _, next_) in enumerate(loop.carries, first):
            self.lines[line] += f", [{self.name(next_)}, %{self.label}]"
        self.lines.append(f"br label %{tag}")
        self._start(f"{tag}.end")
        self.block(loop.after)
        self.names.update({result: self.name(a) for result, a in loop.results.items()})

    def _instruction(self, node: Node) -> str:
        op, type_, *args = node
        vector, source = self.vectors[type_], self.graph.type(args[0])
        operands = ", ".join([self._typed(args[0]), *map(self.name, args[1:])])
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
        if op in self.graph.routines:
            if op not in self.helpers:
                self.helpers[op] = _RoutineEmitter(self.graph.routines[op], self.width).define(op)
            return f"call {vector} @{op}({', '.join(map(self._typed, args))})"
        return self.integer(op, type_, args, operands)

    def integer(self, op: str, type_: str, args: list[int], operands: str) -> str:
        vector = self.vectors[type_]
        if op == "neg":
            return f"sub {vector} zeroinitializer, {self.name(args[0])}"
        if op == "not":
            return f"xor {operands}, {self._constant(element(type_), -1)}"
        if op in ("div", "rem"):
            return self._divide(f"{'s' if type_[0] == 'i' else 'u'}{op}", type_, *args)
        if op == "popcount":
            return self._intrinsic("ctpop", type_, [operands])
        if op == "clz":
            return self._intrinsic("ctlz", type_, [operands, "i1 false"])
        if op == "pair":
            high, low = (self.add(f"zext {self._typed(a)} to {vector}") for a in args)
            shifted = self.add(f"shl {vector} {high}, {self._constant('i64', 32)}")
            return f"or {vector} {shifted}, {low}"
        if op in ("first", "second"):
            half = self.add(f"lshr {operands}, {self._constant('i64', 32 * (op == 'first'))}")
            return f"trunc {self._vector(args[0])} {half} to {vector}"
        return f"{_INTEGER_INSTRUCTIONS.get(op, op)} {operands}"

    def _divide(self, instruction: str, type_: str, a: int, b: int) -> str:
        if b in self.graph.values and type_[1] != "8":  # LLVM turns it into a product
            return f"{instruction} {self._typed(a)}, {self.name(b)}"
        # Dividing integers takes many instructions. Many inline copies take minutes to compile.
        vector, name = self.vectors[type_], f"{instruction}_{type_}"
        self.helpers[name] = f"""
define internal {vector} @{name}({vector} %a, {vector} %b) #0 {{
%result = {instruction} {vector} %a, %b
ret {vector} %result
}}"""
        return f"call {vector} @{name}({self._typed(a)}, {self._typed(b)})"

    def _intrinsic(self, name: str, type_: str, args: list[str]) -> str:
        lanes = f"v{self.width}" if self.width > 1 else ""
        suffix = f"{lanes}{'f' if type_[0] == 'f' else 'i'}{8 * int(type_[1])}"
        return f"call {self.vectors[type_]} @llvm.{name}.{suffix}({', '.join(args)})"


class _RoutineEmitter(Emitter):
    def __init__(self, routine: Routine, width: int) -> None:
        super().__init__(routine.graph, width)
        self.routine = routine

    def input(self, type_: str, buffer: int, column: int) -> str:
        return f"%a{buffer}"

    def define(self, name: str) -> str:
        _, arguments, result = self.routine
        self.block(Scheduler(self.graph, [result]).order())
        assert not self.helpers, "a routine calls no other"
        head = ", ".join(f"{self._vector(a)} %a{k}" for k, a in enumerate(arguments))
        signature = f"define internal {self._vector(result)} @{name}({head}) #0"
        return self.function(signature, f"ret {self._typed(result)}")


def _cast(source: str, to: str) -> str:
    signed, growth = source[0] == "i", int(to[1]) - int(source[1])
    if source[0] == "f":
        return {"f": "fpext" if growth > 0 else "fptrunc", "i": "fptosi", "u": "fptoui"}[to[0]]
    if to[0] == "f":
        return "sitofp" if signed else "uitofp"
    return "trunc" if growth < 0 else ("sext" if signed else "zext") if growth else "bitcast"
