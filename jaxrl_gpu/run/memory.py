"""Refuses sizes that cannot fit in the device's memory, before anything is allocated."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import jax

from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.errors import UsageError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def capacity() -> int:
    """The bytes of the default device."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit:
        return limit
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check(agent: Agent, spec: Spec) -> None:
    state, replay = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
    rollout = 2 * _bytes(spec.obs) * spec.num_envs * agent.rollout_length
    needs = {
        ("The replay buffer needs", "buffer_size"): _bytes(replay),
        ("The networks need", "hidden_sizes"): _bytes(state),
        ("A rollout needs", "num_envs or rollout_length"): rollout,
    }
    if sum(needs.values()) > capacity():
        (what, setting), size = max(needs.items(), key=lambda item: item[1])
        raise UsageError(
            f"{what} {size / 1e9:,.1f} GB, and the device has {capacity() / 1e9:,.1f} GB of "
            f"memory in all. Lower {setting}."
        )
