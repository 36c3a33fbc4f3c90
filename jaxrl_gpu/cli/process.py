"""What a command may do to its own process, and a library may not."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_IMPORTED = time.monotonic()


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as Ctrl-C does."""


def started() -> float:
    """The reading of `time.monotonic` when the process started, as nearly as the system tells."""
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError, AttributeError):
        return _IMPORTED
    start = time.monotonic() - age
    # A container may show the host's clock, and a shell's `exec` keeps the shell's start.
    return start if 0 <= _IMPORTED - start < 5 else _IMPORTED


def _terminate(number: int, frame: Any) -> None:
    raise Terminated


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """One line per warning, none of the dependencies' logs, and SIGTERM as an exception."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    before = signal.signal(signal.SIGTERM, _terminate)
    # Importing and tracing make millions of objects that stay, so collecting often is wasted.
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, 20, 20)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        gc.set_threshold(*thresholds)
        signal.signal(signal.SIGTERM, before)


def cache_compilations() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up."""
    import jax

    from jaxrl_gpu.kernels.cache import cache_dir
    from jaxrl_gpu.kernels.native import host

    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    # A home directory may be shared by machines with different CPUs.
    folder = cache_dir() / f"xla-{host().cpu}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # An entry that cannot be read or written is only compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
