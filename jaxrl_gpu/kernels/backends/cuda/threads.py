"""A body as the LLVM IR of a CUDA kernel, in which each thread runs one instance.

    @kernel(ptr %last, ptr %in0, ..., ptr %out0, ...)

`%last` lists the number of the batch's last row, and then that of each input, which is 0 if all
instances share it. So one piece of machine code serves every batch, and is verified once for all.
"""

from jaxrl_gpu.kernels.graph.emit import Emitter
from jaxrl_gpu.kernels.graph.nodes import ScalarNode
from jaxrl_gpu.kernels.graph.schedule import BufferSpec, KernelBody

BLOCK = 64
"""Threads in a block. Few, so that 8,192 instances spread over an H100's 132 multiprocessors."""

_GLOBAL = "ptr addrspace(1)"
_ATTRIBUTES = f"""
attributes #0 = {{ noinline nounwind }}
attributes #1 = {{ nounwind "nvvm.maxntid"="{BLOCK}" }}
"""


class ThreadEmitter(Emitter):
    """Emits a kernel that takes only the inputs that its body reads."""

    table_space = 1
    max_array_bytes = 65_536  # the driver reserves this for every thread that a GPU can hold

    def __init__(self, body: KernelBody, max_iterations: int | None) -> None:
        super().__init__(body.graph, width=1)
        self.kernel_body, self.max_iterations = body, max_iterations
        self.starts: dict[int, str] = {}

    def kernel(self) -> str:
        body, read = self.kernel_body, self.kernel_body.read
        if self.max_iterations is not None:
            self.lines += ["%rounds = alloca i32", f"store i32 {self.max_iterations}, ptr %rounds"]
        self.lines += [
            "%thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
            "%block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()",
            f"%first = mul i32 %block, {BLOCK}",
            "%row = add i32 %first, %thread",
        ]
        self.return_unless(f"icmp ule i32 %row, {self._last_row(0)}")
        for place, k in enumerate(read, 1):
            row = self.add(f"call i32 @llvm.umin.i32(i32 %row, i32 {self._last_row(place)})")
            self.starts[k] = self._start_of(f"%in{k}", body.inputs[k], row)
        self.block(body.block)

        # Nothing is written until all has been read, since an output may replace an input.
        starts = [self._start_of(f"%out{k}", row, "%row") for k, row in enumerate(body.outputs)]
        for store in body.stores:
            size = body.outputs[store.buffer].itemsize
            self.store(store.node, self._at(starts[store.buffer], size * store.column), size)

        names = ["last", *(f"in{k}" for k in read), *(f"out{k}" for k in range(len(starts)))]
        parameters = ", ".join(f"{_GLOBAL} %{name}" for name in names)
        return self.function(f"define ptx_kernel void @kernel({parameters}) #1") + _ATTRIBUTES

    def input(self, type_: str, buffer: int, column: int) -> str:
        size = self.kernel_body.inputs[buffer].itemsize
        return self.load(type_, self._at(self.starts[buffer], size * column), size)

    def integer(self, node: ScalarNode, operands: str) -> str:
        if node.op != "add":
            return super().integer(node, operands)
        # LLVM's strength reduction would spend 95% of the time on the generator's chains of sums.
        # It ignores subtractions, and a later stage turns this one back into a sum.
        integer, (a, b) = self.vectors[node.type], map(self.name, node.args)
        return f"sub {integer} {a}, {self.add(f'sub {integer} 0, {b}')}"

    def on_back_edge(self) -> None:
        if self.max_iterations is not None:
            left = self.add(f"sub i32 {self.add('load i32, ptr %rounds')}, 1")
            self.lines.append(f"store i32 {left}, ptr %rounds")
            self.return_unless(f"icmp sgt i32 {left}, 0")

    def _last_row(self, place: int) -> str:
        return self.add(f"load i32, {self._at('%last', 4 * place)}, align 4")

    def _start_of(self, buffer: str, row: BufferSpec, number: str) -> str:
        index = self.add(f"zext i32 {number} to i64")
        size = row.columns * row.itemsize
        return self.add(f"getelementptr [{size} x i8], {_GLOBAL} {buffer}, i64 {index}")

    def _at(self, start: str, offset: int) -> str:
        return f"{_GLOBAL} {self.add(f'getelementptr i8, {_GLOBAL} {start}, i64 {offset}')}"
