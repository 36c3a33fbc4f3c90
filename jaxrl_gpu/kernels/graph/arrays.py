"""The graph's arrays in LLVM IR: tables among a kernel's constants, the others on its stack."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxrl_gpu.kernels.graph.nodes import BOOL, Unsupported

if TYPE_CHECKING:
    from jaxrl_gpu.kernels.graph.emit import Emitter


class Arrays:
    """One function's arrays. On the stack, an element is a vector with a value for each lane.

    Args:
        space: LLVM's address space for tables.
        limit: The most bytes on the stack, for each lane.
    """

    def __init__(self, emitter: Emitter, space: int, limit: int) -> None:
        self.emitter, self.graph, self.width = emitter, emitter.graph, emitter.width
        self.space, self.limit = space, limit
        self._offsets: dict[int, int] = {}
        self._tables: dict[int, str] = {}
        self._top = self._size = 0

    def declaration(self) -> list[str]:
        """The first lines of the function, once it is whole."""
        if self._size > self.limit:
            raise Unsupported(f"it keeps {self._size:,} bytes in arrays (limit {self.limit:,})")
        return [f"%arrays = alloca [{self._size * self.width} x i8], align 64"] * bool(self._size)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """The room of the arrays made inside is free afterwards."""
        top = self._top
        yield
        self._top = top

    def make(self, array: int, length: int) -> None:
        self._offsets[array] = self._top
        self._top += -(-length * self._itemsize(array) // 8) * 8
        self._size = max(self._size, self._top)

    def store(self, array: int, index: int | str, a: int) -> None:
        self.emitter.store(a, self._element(array, index), self._itemsize(array))

    def load(self, array: int, index: int) -> str:
        """`index` is a node that has one value in all lanes."""
        emitter, type_, at = self.emitter, self.graph.type(array), self.first_lane(index)
        if array in self._offsets or self.width == 1:
            return emitter.load(type_, self._element(array, at), self._itemsize(array))
        stored, vector = self._stored(array), f"<{self.width} x {self._stored(array)}>"
        one = emitter.add(f"load {stored}, {self._element(array, at)}")
        first = emitter.add(f"insertelement {vector} poison, {stored} {one}, i32 0")
        zeros = f"<{self.width} x i32> zeroinitializer"
        spread = emitter.add(f"shufflevector {vector} {first}, {vector} poison, {zeros}")
        return self._as_value(array, spread)

    def gather(self, array: int, index: int) -> str:
        if self.width == 1:
            return self.load(array, index)
        add, stored, width = self.emitter.add, self._stored(array), self.width
        indices, at = f"<{width} x i32>", self.emitter.name(index)
        if array in self._offsets:
            lanes = ", ".join(f"i32 {lane}" for lane in range(width))
            at = add(f"add {indices} {add(f'mul {indices} {at}, splat (i32 {width})')}, <{lanes}>")
        places = add(f"getelementptr {stored}, {self._start(array)}, {indices} {at}")
        vector, size = f"<{width} x {stored}>", self._itemsize(array)
        name = f"v{width}{'f' if self.graph.type(array)[0] == 'f' else 'i'}{8 * size}.v{width}p0"
        operands = f"<{width} x ptr> {places}, i32 {size}, <{width} x i1> splat (i1 true)"
        call = f"call {vector} @llvm.masked.gather.{name}({operands}, {vector} zeroinitializer)"
        return self._as_value(array, add(call))

    def first_lane(self, index: int) -> int | str:
        if index in self.graph.values:
            return int(self.graph.values[index])
        name = self.emitter.name(index)
        if self.width == 1:  # frozen, or LLVM would count each array's address along with a loop
            return self.emitter.add(f"freeze i32 {name}")
        return self.emitter.add(f"extractelement <{self.width} x i32> {name}, i32 0")

    def _itemsize(self, array: int) -> int:
        return int(self.graph.type(array)[1])

    def _stored(self, array: int) -> str:
        kind, size = self.graph.type(array)[0], self._itemsize(array)
        return {4: "float", 8: "double"}[size] if kind == "f" else f"i{8 * size}"

    def _as_value(self, array: int, stored: str) -> str:
        if self.graph.type(array) != BOOL:
            return stored
        return self.emitter.add(f"icmp ne <{self.width} x i8> {stored}, zeroinitializer")

    def _start(self, array: int) -> str:
        if array in self._offsets:
            offset = self._offsets[array] * self.width
            return f"ptr {self.emitter.add(f'getelementptr i8, ptr %arrays, i32 {offset}')}"
        space = f"addrspace({self.space})"
        if array not in self._tables:
            data = self.graph.tables[self.graph.nodes[array][2]].tobytes()
            name = self._tables[array] = f"table.{hashlib.sha256(data).hexdigest()[:16]}"
            text = "\\" + data.hex("\\")
            definition = f'[{len(data)} x i8] c"{text}", align 8'
            self.emitter.helpers[name] = f"@{name} = internal {space} constant {definition}"
        name = self._tables[array]
        return f"ptr {space} @{name}"

    def _element(self, array: int, index: int | str) -> str:
        start, on_stack = self._start(array), array in self._offsets
        size = self._itemsize(array) * (self.width if on_stack else 1)
        place = self.emitter.add(f"getelementptr [{size} x i8], {start}, i32 {index}")
        return f"{start.rpartition(' ')[0]} {place}"
