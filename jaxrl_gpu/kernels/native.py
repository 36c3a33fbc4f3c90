"""Compiles LLVM IR for this machine's CPU and registers it with XLA."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import threading
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm

from jaxrl_gpu.kernels import cache
from jaxrl_gpu.kernels.graph import Unsupported

_libraries: dict[str, Any] = {}  # never dropped: compiled programs point into their memory
_lock = threading.Lock()


class Host(NamedTuple):
    triple: str
    cpu: str
    features: str
    width: int
    """float32 lanes in a vector register: 16 with AVX-512, 8 with AVX, else 4 (NEON, SSE)."""


@functools.cache
def host() -> Host:
    if os.name != "posix" or ctypes.sizeof(ctypes.c_void_p) != 8:
        raise Unsupported("kernels need 64-bit Linux or macOS")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies them
        features = llvm.FeatureMap()
    width = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), width)


def _machine() -> Any:
    triple, cpu, features, _ = host()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=1, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    # JITLink keeps a kernel's code and constants together, as the small code model needs.
    return llvm.create_lljit_compiler(_machine(), use_jit_link=True)


def name_of(ir: str) -> str:
    """A name for the machine code of `ir`: it changes with the content, the CPU and LLVM."""
    identity = repr((host(), llvm.llvm_version_info, ir))
    return "jaxrl_gpu_" + hashlib.sha256(identity.encode()).hexdigest()[:32]


def register(name: str, ir: str) -> None:
    """Makes `@handler` of `ir` callable as the FFI target `name`."""
    with _lock:
        if name in _libraries:
            return
        code = cache.read(f"{name}.o")
        if code is None:
            try:
                module = llvm.parse_assembly(ir)
                module.verify()
            except RuntimeError as error:
                raise Unsupported(f"LLVM refused its kernel ({str(error)[:200]})") from error
            code = _machine().emit_object(module)
            cache.write(f"{name}.o", code)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        try:
            library = builder.export_symbol("handler").export_symbol("alone").link(_linker(), name)
        except RuntimeError as error:
            raise Unsupported(f"its kernel could not be loaded ({error})") from error
        handler = ctypes.CFUNCTYPE(None)(library["handler"])
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
        _libraries[name] = library


def address(name: str, symbol: str) -> int:
    return _libraries[name][symbol]
