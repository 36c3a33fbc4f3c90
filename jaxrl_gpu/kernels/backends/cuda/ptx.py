"""Compiles LLVM IR to PTX, which NVIDIA's driver assembles for the GPU when XLA loads it."""

import functools

import llvmlite.binding as llvm

from jaxrl_gpu.kernels.backends import cache
from jaxrl_gpu.kernels.graph.nodes import Unsupported

MIN_CAPABILITY = 7.5
"""The compute capability that the PTX is for. Drivers assemble it for every later one too."""

_TRIPLE, _ARCH, _VERSION = "nvptx64-nvidia-cuda", "sm_75", "+ptx70"
_OPTIMISATION = 1


@functools.cache
def _target() -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        return llvm.Target.from_triple(_TRIPLE)
    except RuntimeError as error:
        raise Unsupported("this build of llvmlite cannot write PTX") from error


def translate(ir: str) -> tuple[str, str]:
    """A name for the PTX of `ir`, and that PTX, in which its `@kernel` has that name."""

    def emit(module: llvm.ModuleRef, name: str) -> bytes:
        machine = _target().create_target_machine(_ARCH, _VERSION, opt=_OPTIMISATION)
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        module.get_function("kernel").name = name
        return machine.emit_assembly(module).encode()

    name, code = cache.compiled(ir, (_ARCH, _VERSION, _OPTIMISATION), "ptx", emit)
    return name, code.decode()
