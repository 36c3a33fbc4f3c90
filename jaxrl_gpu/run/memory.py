"""Refuses sizes that cannot fit in the device's memory, before anything is allocated."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.errors import TrainingError, UsageError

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


class Budget:
    """What a run's largest parts need on one device, by the setting that decides each."""

    def __init__(self, agent: Agent, spec: Spec, members: int, saves_replay: bool) -> None:
        state, replay = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
        rollout = 2 * _bytes(spec.obs) * spec.num_envs * agent.rollout_length
        copied = saves_replay and jax.default_backend() == "cpu"  # a save takes a copy
        memory = "The replay buffer needs", "buffer_size"
        if copied:
            memory = (
                f"{memory[0]}, with its copy while saving,",
                "buffer_size (or turn off save_replay)",
            )
        self._needs = {
            memory: (1 + copied) * members * _bytes(replay),
            ("The networks need", "hidden_sizes"): members * _bytes(state),
            ("A rollout needs", "num_envs or rollout_length"): members * rollout,
        }
        self._others = ", or num_seeds" if members > 1 else ""
        # Virtual CPU devices share one memory.
        sharing = spec.num_devices // jax.process_count() if jax.default_backend() == "cpu" else 1
        self._capacity = capacity() // sharing

    def check(self) -> None:
        if sum(self._needs.values()) > self._capacity:
            (what, setting), size = max(self._needs.items(), key=lambda item: item[1])
            raise UsageError(
                f"{what} {size / 1e9:,.1f} GB, and the device has {self._capacity / 1e9:,.1f} GB "
                f"of memory in all. Lower {setting}{self._others}."
            )

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns XLA's failure to allocate into advice."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
                raise
            (_, setting), size = max(self._needs.items(), key=lambda item: item[1])
            if size < self._capacity / 4:  # then it is the intermediate values that do not fit
                setting = "num_envs, eval_episodes or the agent's batch_size"
            raise TrainingError(
                f"The device ran out of memory ({str(error).splitlines()[0].rstrip('.')}). "
                f"Lower {setting}{self._others}."
            ) from error
