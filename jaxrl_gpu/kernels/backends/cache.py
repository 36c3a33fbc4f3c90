"""An on-disk cache of bytes that tolerates concurrent writers, damage and a read-only disk."""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import jax
import llvmlite.binding as llvm

from jaxrl_gpu.kernels.graph.nodes import Unsupported

_Emit = Callable[[llvm.ModuleRef, str], bytes]
_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_dir() -> Path:
    """`$JAXRL_GPU_CACHE`, or `jaxrl-gpu` in the user's cache directory."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("JAXRL_GPU_CACHE") or f"{base}/jaxrl-gpu"))


def entry(pattern: str, identity: object) -> str:
    """An entry's name: `pattern` with a hash of `identity`, the compiler's source and JAX's version."""
    text = repr((identity, _compiler_digest(), jax.__version__))
    return pattern.format(hashlib.sha256(text.encode()).hexdigest()[:32])


@functools.cache
def _compiler_digest() -> str:
    files = sorted(p for p in Path(__file__).parents[1].rglob("*") if p.suffix in (".py", ".ll"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _digest(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def compiled(ir: str, settings: object, kind: str, emit: _Emit) -> tuple[str, bytes]:
    """A name that changes with `ir`, the settings and LLVM, and `emit(module, name)`, cached."""
    identity = repr((settings, llvm.llvm_version_info, ir))
    name = "jaxrl_gpu_" + hashlib.sha256(identity.encode()).hexdigest()[:32]
    if (code := read(f"{name}.{kind}")) is None:
        try:
            module = llvm.parse_assembly(ir)
            module.verify()
        except RuntimeError as error:
            raise Unsupported(f"LLVM refused its kernel ({str(error)[:200]})") from error
        write(f"{name}.{kind}", code := emit(module, name))
    return name, code


def read(name: str) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    try:
        stored = (cache_dir() / "kernels" / name).read_bytes()
    except OSError:
        return None
    digest, data = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return data if digest == _digest(name, data) else None


def write(name: str, data: bytes) -> None:
    """Stores the entry if it can. Readers see the old entry or the new one, never a part."""
    path = cache_dir() / "kernels" / name
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_digest(name, data) + data)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
