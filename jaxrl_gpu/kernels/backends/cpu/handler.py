"""The FFI handler around a kernel: XLA's call frame and its thread pool."""

import functools
import re
import string
from importlib import resources
from pathlib import Path

import jax

from jaxrl_gpu.kernels.graph.nodes import Unsupported

KNOWN_VERSIONS = frozenset((0, minor) for minor in range(3, 7))

OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
    "CallFrame.args.args": 72,
    "CallFrame.rets.rets": 112,
    "Buffer.data": 24,
    "Buffer.dims": 40,
    "Metadata_Extension.extension_base.type": 8,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version.major_version": 24,
    "Api.XLA_FFI_Error_Destroy": 64,
    "Api.XLA_FFI_ThreadPool_Schedule": 136,
    "Api.XLA_FFI_ThreadPool_NumThreads": 144,
}
"""Byte offsets into the structs of `xla/ffi/api/c_api.h`, the same in every known version."""
METADATA_EXTENSION = 1
_STACK_BYTES = 64 * 2**20
"""Enough for the largest kernel with every value spilled. Only the pages in use take RAM."""


def header() -> Path:
    return Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h"


@functools.cache
def ffi_version() -> tuple[int, int]:
    try:
        major, minor = re.findall(r"#define XLA_FFI_API_M\w+OR (\d+)", header().read_text())
    except (OSError, ValueError) as error:
        raise Unsupported(f"the version of XLA's FFI cannot be read ({error})") from error
    return int(major), int(minor)


def emit_handler(width: int, tasks_per_thread: int) -> str:
    """The LLVM IR of `@handler`, which wakes a thread for every `tasks_per_thread` tasks."""
    major, minor = ffi_version()
    if (major, minor) not in KNOWN_VERSIONS:
        raise Unsupported(f"version {major}.{minor} of XLA's FFI is not known to this release")
    sizes = dict(bits=32 * width, tasks_per_thread=tasks_per_thread, stack_bytes=_STACK_BYTES)
    return fill("handler.ll", major=major, minor=minor, metadata_type=METADATA_EXTENSION, **sizes)


def fill(template: str, **fields: object) -> str:
    text = (resources.files(__package__) / template).read_text()
    offsets = {name.replace(".", "_"): offset for name, offset in OFFSETS.items()}
    return string.Template(text).substitute(offsets, **fields)
