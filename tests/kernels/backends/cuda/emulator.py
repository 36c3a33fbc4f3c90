"""The CUDA back end without a card: the IR that becomes PTX, run on the CPU a thread at a time."""

import contextlib
import ctypes
import mmap
import re
from unittest import mock

import jax
import llvmlite.binding as llvm
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxrl_gpu.kernels.backends import platforms
from jaxrl_gpu.kernels.backends.cpu import native
from jaxrl_gpu.kernels.backends.cuda.kernel import CudaKernel
from jaxrl_gpu.kernels.backends.cuda.threads import BLOCK

_FILLER = 0xA5
_libc = ctypes.CDLL(None)


class Guarded:
    """A copy of an array between two pages that end the process if they are touched.

    It lies flush with the second. The gap after the first is filled, so that a write there shows.
    """

    def __init__(self, array, writable):
        pages = -(-array.nbytes // mmap.PAGESIZE)
        memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
        inside = memory[mmap.PAGESIZE : -mmap.PAGESIZE]
        self.gap, self.bytes = np.split(inside, [len(inside) - array.nbytes])
        self.gap[:], self.bytes[:] = _FILLER, array.reshape(-1).view(np.uint8)
        _protect(memory, 0)
        _protect(inside, mmap.PROT_READ | mmap.PROT_WRITE * writable)


def _protect(memory, access):
    assert not _libc.mprotect(ctypes.c_void_p(memory.ctypes.data), memory.nbytes, access)


def for_the_cpu(ir):
    """`@kernel` takes its thread's and block's numbers as arguments, and `@grid` runs them all.

    It runs them last to first, so that a thread cannot rely on those before it.
    """
    ir, found = re.subn(r"%(thread|block) = call i32 @llvm\.nvvm\.read\S+\n", "", ir)
    head = re.search(r"define ptx_kernel void @kernel\((.*)\) #", ir)
    assert found == 2 and "nvvm.read" not in ir
    numbers, pointer = range(head[1].count("%")), "ptr addrspace(1)"
    ir = ir.replace("ptx_kernel void @kernel(", "void @kernel(i32 %thread, i32 %block, ")
    loads = "".join(
        f"%place{k} = getelementptr ptr, ptr %buffers, i64 {k}\n%b{k} = load {pointer}, ptr %place{k}\n"
        for k in numbers
    )
    return (
        f"""{ir.replace("{ nounwind", '{ nounwind "probe-stack"="inline-asm"')}
define void @grid(ptr %buffers, i32 %threads) {{
entry:
{loads}br label %next
next:
%left = phi i32 [%threads, %entry], [%number, %next]
%number = sub i32 %left, 1
%thread = urem i32 %number, {BLOCK}
%block = udiv i32 %number, {BLOCK}
call void @kernel(i32 %thread, i32 %block{"".join(f", {pointer} %b{k}" for k in numbers)})
%more = icmp ne i32 %number, 0
br i1 %more, label %next, label %end
end:
ret void
}}""",
        len(numbers),
    )


class Emulated(CudaKernel):
    """All but the launch is the real back end's, the translation to PTX included."""

    count = 0

    def compile(self, ir):
        name = super().compile(ir)
        source, self.parameters = for_the_cpu(ir)
        module = llvm.parse_assembly(source)
        # The C library is not linked, but LLVM may turn loads and stores into its memcpy.
        assert all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration)
        builder = llvm.JITLibraryBuilder().add_object_img(native._machine().emit_object(module))
        Emulated.count += 1
        self.library = builder.export_symbol("grid").link(native._linker(), f"grid{self.count}")
        self.grid = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)(self.library["grid"])
        return name

    def start(self, parameters, outputs, aliases, blocks):
        assert len(parameters) + len(outputs) == self.parameters

        def run(context, results, *operands):
            results = [np.asarray(result) for result in results]
            ins = [Guarded(np.asarray(a), writable=k in aliases) for k, a in enumerate(operands)]
            outs = [Guarded(np.full(a.nbytes, _FILLER, np.uint8), writable=True) for a in results]
            for k, output in aliases.items():
                outs[output] = ins[k]
            addresses = np.array([each.bytes.ctypes.data for each in ins + outs], np.uintp)
            self.grid(addresses.ctypes.data, blocks * BLOCK)
            assert all((each.gap == _FILLER).all() for each in ins + outs), "a write out of bounds"
            for result, out in zip(results, outs, strict=True):
                result.reshape(-1).view(np.uint8)[:] = out.bytes

        return buffer_callback(run, list(outputs))(*parameters)

    @classmethod
    def machine(cls, device):
        return "emulator"


@contextlib.contextmanager
def emulated(back_end=Emulated):
    """Programs that are traced inside get the CUDA back end on the CPU."""
    with mock.patch.dict(platforms.BACK_ENDS, cpu=back_end):
        with jax.default_device(platforms.devices_of("cpu")[0]):
            yield
