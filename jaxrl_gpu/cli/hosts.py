"""Joins a command's process to those on other hosts, through `jax.distributed`."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from jaxrl_gpu.cli import flags
from jaxrl_gpu.errors import TrainingError, UsageError

_SILENCE_SECONDS = 60
"""A process that gives no sign of life for this long ends the others."""


def take_flags(args: list[str]) -> dict[str, Any] | None:
    """Removes the flags that describe the cluster. They are a process's, so no run records them."""
    detect = "--distributed" in args
    args[:] = [arg for arg in args if arg != "--distributed"]
    address, size, index = (
        flags.take(args, f) for f in ("--coordinator", "--num-processes", "--process-id")
    )
    if (address, size, index) == (None, None, None):
        return {} if detect else None
    if not (address and size and index and address.rpartition(":")[2].isdecimal()):
        raise UsageError(
            "Give all of --coordinator HOST:PORT, --num-processes N and --process-id I."
        )
    if not (size.isdecimal() and index.isdecimal() and int(index) < int(size)):
        raise UsageError(
            f"--process-id ({index}) must be from 0 to below --num-processes ({size})."
        )
    return {"coordinator_address": address, "num_processes": int(size), "process_id": int(index)}


@contextlib.contextmanager
def joined(cluster: dict[str, Any] | None, num_devices: int | None) -> Iterator[None]:
    if cluster is None:
        yield
        return
    import jax

    from jaxrl_gpu import devices

    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    try:
        jax.distributed.initialize(**cluster, heartbeat_timeout_seconds=_SILENCE_SECONDS)
    except ValueError as error:
        raise UsageError(
            f"No cluster was detected ({str(error).rstrip('.')}). Give each process --coordinator "
            "HOST:PORT --num-processes N --process-id I."
        ) from error
    # Asking JAX for the number of processes would fix the number of CPU devices.
    devices.provide((num_devices or 1) // jax._src.distributed.global_state.num_processes)  # type: ignore[attr-defined]
    try:
        yield
    except (UsageError, TrainingError) as error:
        _leave(str(error), 2 if isinstance(error, UsageError) else 1)
    except Exception as error:
        if re.search(
            "gloo|nccl|coordination|barrier|UNAVAILABLE|DEADLINE", str(error), re.IGNORECASE
        ):
            _leave(f"Another process has failed, so this one stops. Resume them all. {error}", 1)
        traceback.print_exc()
        _leave("This process failed as shown above.", 1)


def _leave(message: str, status: int) -> None:
    """An orderly exit would wait for processes that are dead, or that wait for this one."""
    print(f"Error: {message}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(status)
