"""The text of an LLVM function over a graph's values: names, loads, stores and arrays."""

import contextlib
import hashlib
import struct
from collections.abc import Iterator

from jaxrl_gpu.kernels.graph.builder import ScalarGraph
from jaxrl_gpu.kernels.graph.nodes import BOOL, TYPES, Unsupported


def element(type_: str, boolean: str = "i1") -> str:
    """LLVM's name for a type. In memory, a boolean is an "i8"."""
    return {"f4": "float", "f8": "double", BOOL: boolean}.get(type_) or f"i{8 * int(type_[1])}"


class IRWriter:
    """The lines of one function, in which each node is a vector of `width` lanes, or a scalar.

    Tables lie among the kernel's constants. Other arrays lie on its stack, where an element is a
    vector with a value for each lane. A back end defines the attributes `#0`.
    """

    table_space = 0  # LLVM's address space for constants
    max_array_bytes = 2_000_000  # the limit on one lane's arrays on the stack

    def __init__(self, graph: ScalarGraph, width: int) -> None:
        self.graph, self.width = graph, width
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.helpers: dict[str, str] = {}  # the functions and tables that it uses, by name
        self.label, self.started = "entry", 0
        self.vectors = {type_: self.lanes_of(element(type_)) for type_ in TYPES}
        self._offsets: dict[int, int] = {}
        self._tables: dict[int, str] = {}
        self._stack_top = self._stack_size = 0

    def body(self, last: str = "ret void") -> str:
        """The function's IR, from its opening brace to its closing one."""
        size, limit = self._stack_size, self.max_array_bytes
        if size > limit:
            raise Unsupported(f"it keeps {size:,} bytes in arrays (limit {limit:,})")
        arrays = [f"%arrays = alloca [{size * self.width} x i8], align 64"] if size else []
        return "\n".join(["{", "entry:", *arrays, *self.lines, last, "}"])

    def function(self, head: str, last: str = "ret void") -> str:
        """The IR of the function and its helpers."""
        return "\n".join([*self.helpers.values(), f"{head} {self.body(last)}\n"])

    def add(self, instruction: str) -> str:
        """Appends an instruction, and returns the name of its result."""
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label, self.started = label, len(self.lines)

    def lanes_of(self, element: str) -> str:
        return element if self.width == 1 else f"<{self.width} x {element}>"

    def splat(self, element: str, text: object) -> str:
        return str(text) if self.width == 1 else f"splat ({element} {text})"

    def name(self, a: int) -> str:
        if a not in self.graph.values:
            return self.names[a]
        value, type_ = self.graph.values[a], self.graph.type(a)
        text = "0x" + struct.pack(">d", value).hex() if type_[0] == "f" else int(value)
        return self.splat(element(type_), text)

    def type_of(self, a: int) -> str:
        return self.vectors[self.graph.nodes[a].type]

    def typed(self, a: int) -> str:
        return f"{self.type_of(a)} {self.name(a)}"

    def load(self, type_: str, pointer: str, align: int) -> str:
        """`pointer` includes its LLVM type."""
        stored = self.lanes_of(element(type_, boolean="i8"))
        return self._from_memory(type_, self.add(f"load {stored}, {pointer}, align {align}"))

    def store(self, a: int, pointer: str, align: int) -> None:
        value = self.typed(a)
        if self.graph.type(a) == BOOL:
            bytes_ = self.lanes_of("i8")
            value = f"{bytes_} {self.add(f'zext {value} to {bytes_}')}"
        self.lines.append(f"store {value}, {pointer}, align {align}")

    @contextlib.contextmanager
    def stack_scope(self) -> Iterator[None]:
        """Arrays that are allocated in this scope are freed after it."""
        top = self._stack_top
        yield
        self._stack_top = top

    def allocate(self, array: int, length: int) -> None:
        self._offsets[array] = self._stack_top
        self._stack_top += -(-length * self._itemsize(array) // 8) * 8
        self._stack_size = max(self._stack_size, self._stack_top)

    def store_element(self, array: int, index: int | str, a: int) -> None:
        self.store(a, self._element(array, index), self._itemsize(array))

    def load_element(self, array: int, index: int) -> str:
        """`index` is a node that has one value in all lanes."""
        type_, pointer = self.graph.type(array), self._element(array, self.first_lane(index))
        if array in self._offsets or self.width == 1:
            return self.load(type_, pointer, self._itemsize(array))
        vector = self.lanes_of(stored := element(type_, boolean="i8"))
        one = self.add(f"load {stored}, {pointer}")
        first = self.add(f"insertelement {vector} poison, {stored} {one}, i32 0")
        zeros = f"<{self.width} x i32> zeroinitializer"
        splat = self.add(f"shufflevector {vector} {first}, {vector} poison, {zeros}")
        return self._from_memory(type_, splat)

    def gather(self, array: int, index: int) -> str:
        if self.width == 1:
            return self.load_element(array, index)
        add, type_, width = self.add, self.graph.type(array), self.width
        stored, indices, at = element(type_, boolean="i8"), f"<{width} x i32>", self.name(index)
        if array in self._offsets:
            lanes = ", ".join(f"i32 {lane}" for lane in range(width))
            at = add(f"add {indices} {add(f'mul {indices} {at}, splat (i32 {width})')}, <{lanes}>")
        places = add(f"getelementptr {stored}, {self._address(array)}, {indices} {at}")
        vector, size = f"<{width} x {stored}>", self._itemsize(array)
        name = f"v{width}{'f' if type_[0] == 'f' else 'i'}{8 * size}.v{width}p0"
        operands = f"<{width} x ptr> {places}, i32 {size}, <{width} x i1> splat (i1 true)"
        call = f"call {vector} @llvm.masked.gather.{name}({operands}, {vector} zeroinitializer)"
        return self._from_memory(type_, add(call))

    def first_lane(self, index: int) -> int | str:
        if index in self.graph.values:
            return int(self.graph.values[index])
        name = self.name(index)
        if self.width == 1:  # frozen, or LLVM would count each array's address along with a loop
            return self.add(f"freeze i32 {name}")
        return self.add(f"extractelement <{self.width} x i32> {name}, i32 0")

    def _itemsize(self, array: int) -> int:
        return int(self.graph.type(array)[1])

    def _from_memory(self, type_: str, stored: str) -> str:
        if type_ != BOOL:
            return stored
        return self.add(f"icmp ne {self.lanes_of('i8')} {stored}, zeroinitializer")

    def _address(self, array: int) -> str:
        if array in self._offsets:
            offset = self._offsets[array] * self.width
            return f"ptr {self.add(f'getelementptr i8, ptr %arrays, i32 {offset}')}"
        space = f"addrspace({self.table_space})"
        if array not in self._tables:
            data = self.graph.tables[self.graph.nodes[array].owner].tobytes()
            name = self._tables[array] = f"table.{hashlib.sha256(data).hexdigest()[:16]}"
            text = "\\" + data.hex("\\")
            definition = f'[{len(data)} x i8] c"{text}", align 8'
            self.helpers[name] = f"@{name} = internal {space} constant {definition}"
        name = self._tables[array]
        return f"ptr {space} @{name}"

    def _element(self, array: int, index: int | str) -> str:
        start, on_stack = self._address(array), array in self._offsets
        size = self._itemsize(array) * (self.width if on_stack else 1)
        place = self.add(f"getelementptr [{size} x i8], {start}, i32 {index}")
        return f"{start.rpartition(' ')[0]} {place}"
