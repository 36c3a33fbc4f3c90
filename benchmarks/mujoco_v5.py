"""The `mjx/` tasks compared with Gymnasium's: the one-step error, and the speed."""

from __future__ import annotations

import copy
import statistics
import time
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

import jaxrl_gpu as jrl
from benchmarks import timing
from jaxrl_gpu.envs import registry
from jaxrl_gpu.errors import choose


class Steps(NamedTuple):
    """A batch of transitions, one per row."""

    first_obs: Any
    obs: Any
    reward: Any
    terminated: Any


def theirs(name: str, count: int, **options: Any) -> tuple[tuple[np.ndarray, ...], Steps]:
    """Samples states and actions from random Gymnasium episodes, and takes one step from each."""
    env, probe = (gymnasium.make(name, **options) for _ in range(2))
    env.reset(seed=0)
    env.action_space.seed(0)
    starts, steps = [], []
    for _ in range(count):
        data, own = env.unwrapped.data, probe.unwrapped  # type: ignore[attr-defined]
        start = np.float32(data.qpos), np.float32(data.qvel), env.action_space.sample()
        probe.reset()
        own.set_state(*start[:2])  # type: ignore[attr-defined]
        starts.append(start)
        steps.append(Steps(own._get_obs(), *probe.step(start[2])[:3]))  # type: ignore[attr-defined]
        for _ in range(3):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
    return jax.tree.map(lambda *rows: np.stack(rows), *zip(starts, steps, strict=True))


def ours(name: str, starts: tuple[np.ndarray, ...], **options: Any) -> Steps:
    """Takes the same steps with the fused kernel."""
    env = jrl.make(f"mjx/{name}", **options).env

    def step(qpos: jax.Array, qvel: jax.Array, action: jax.Array) -> Steps:
        placed, key = copy.copy(env), jax.random.key(0)
        placed.start = lambda key, data, *info: data.replace(qpos=qpos, qvel=qvel)
        state, first_obs = placed.reset(key)
        return Steps(first_obs, *placed.step(key, state, action)[1][:3])

    return jax.device_get(jax.jit(jax.vmap(jrl.fuse(step)))(*starts))


def differences(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each row's largest error, relative to 1 + that row's largest value."""
    found, expected = (np.float64(rows).reshape(len(rows), -1) for rows in (found, expected))
    return abs(found - expected).max(1) / (1 + abs(expected).max(1))


def _in_gymnasium(name: str) -> timing.Work:
    env = gymnasium.make(name)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(100)]

    def work() -> int:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        return len(actions)

    return work


def main(*names: str) -> None:
    known = registry.adapter("mjx").names()
    print(
        "| Task | Median | 99th percentile | Reward | Mismatches | Steps/s | Ratio | Compile, s |"
    )
    for name in [choose("task", name, known) for name in names] or known:
        starts, expected = theirs(name, 1000)
        found = ours(name, starts)
        gaps = differences(found.obs, expected.obs)
        reward_gap = np.median(differences(found.reward, expected.reward))
        started = time.perf_counter()
        (fused := timing.stepping(f"mjx/{name}", 256, 8))()
        seconds = time.perf_counter() - started
        rates = timing.rates({"ours": fused, "theirs": _in_gymnasium(name)}, 0.2)
        cells = (
            *(f"{gap:.0e}" for gap in [*np.percentile(gaps, [50, 99]), reward_gap]),
            (found.terminated != expected.terminated).sum(),
            f"{statistics.median(rates['ours']):,.0f}",
            f"{timing.ratio(rates['ours'], rates['theirs']):.1f} ×",
            f"{seconds:.0f}",
        )
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)
