"""Which devices a run uses, and how its processes agree with one another."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl_gpu.errors import UsageError

AXIS = "devices"


def provide(count: int) -> None:
    """Asks for `count` CPU devices. That works only before JAX's first computation."""
    if count > 1:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def for_training(num_devices: int | None, num_envs: int) -> list[Any]:
    """`num_devices` counts over all processes. By default: every accelerator, or one CPU each."""
    processes, available = jax.process_count(), jax.local_device_count()
    if num_devices is None:
        each = 1 if jax.default_backend() == "cpu" else available
        num_devices = math.gcd(each, num_envs) if processes == 1 else each * processes
    if num_devices % processes:
        raise UsageError(f"The {processes} processes must divide num_devices ({num_devices}).")
    if num_devices > processes * available:
        hint = (
            "Virtual CPU devices must be made before JAX's first computation: start the program "
            f"with jax.config.update('jax_num_cpu_devices', {num_devices // processes})."
            if jax.default_backend() == "cpu"
            else "Lower it."
        )
        raise UsageError(f"num_devices is {num_devices}, but JAX sees {jax.device_count()}. {hint}")
    if num_envs % num_devices:
        raise UsageError(f"num_devices ({num_devices}) must divide num_envs ({num_envs}).")
    each = num_devices // processes
    return [device for index in range(processes) for device in jax.local_devices(index)[:each]]


def find(name: Any) -> Any:
    """A device, given as itself or by a name such as cpu or cuda:1."""
    if isinstance(name, jax.Device):
        return name
    platform, _, index = str(name).strip().lower().partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError):
        found = {*jax.local_devices(), *jax.local_devices(backend="cpu")}
        known = sorted(
            f"{d.platform}:{jax.local_devices(backend=d.platform).index(d)}" for d in found
        )
        raise UsageError(f"There is no device '{name}'. Choose from: {', '.join(known)}.") from None


def is_leader() -> bool:
    """Whether this is the process that evaluates, logs and owns the run directory."""
    return jax.process_index() == 0


def local(tree: Any) -> Any:
    """Replicated arrays as ordinary ones on this process's first device."""
    return jax.tree.map(lambda a: a.addressable_data(0) if isinstance(a, jax.Array) else a, tree)


def largest(numbers: Sequence[int]) -> list[int]:
    """Each number's maximum over the processes, all of which must call this."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()


def from_leader(text: str) -> str:
    """The leader's `text`, once every process has called this."""
    data = list(text.encode()) if is_leader() else []
    (size,) = largest([len(data)])
    return bytes(largest(data or [0] * size) if size else []).decode()
