"""The time, memory and checkpoint cost of a large replay buffer, and ours against flashbax's."""

from __future__ import annotations

import dataclasses
import importlib.util
import tempfile
from typing import Any

import jax
import jax.numpy as jnp

import jaxrl_gpu as jrl
from benchmarks import runs, timing
from jaxrl_gpu.agents import SAC, Rollout
from jaxrl_gpu.replay import Replay

_BYTES_PER_TRANSITION = 4 * (2 * 27 + 8 + 1) + 3


def _filled(state: Any) -> Any:
    """Fills the buffer, as after a long run, so that samples span all of it."""
    rows = state.memory.rows._replace(valid=jnp.ones_like(state.memory.rows.valid))
    return state._replace(
        memory=dataclasses.replace(state.memory, rows=rows, steps=jnp.int32(10**8))
    )


def _beside_flashbax() -> None:
    import flashbax

    obs, action, flags = jnp.ones((1, 128, 27)), jnp.ones((1, 128, 8)), jnp.ones((1, 128), bool)
    rollout = Rollout(obs, action, obs[..., 0], obs, ~flags, ~flags, flags)
    row = jax.tree.map(lambda a: a[0], rollout)
    # Only the item buffer keeps the true next observation. It has no n-step sampling.
    buffer = flashbax.make_item_buffer(10**6, 128, 1024, add_batches=True)

    def theirs(carry: Any, key: jax.Array) -> Any:
        state = buffer.add(carry[0], row)
        return state, sum(a.sum() for a in jax.tree.leaves(buffer.sample(state, key)))

    def ours(carry: Any, key: jax.Array) -> Any:
        replay = carry[0].add(rollout)
        return replay, sum(a.sum() for a in replay.sample(key, 1024, 0.99))

    starts = {
        "ours": (ours, Replay.create(obs[0, 0], action[0, 0], 10**6, 128)),
        "flashbax": (theirs, buffer.init(jax.tree.map(lambda a: a[0], row))),
    }
    work = {k: timing.rollout(f, (s, jnp.float32(0)), 128, 500) for k, (f, s) in starts.items()}
    timing.compare("Adding 128 and sampling 1,024", timing.rates(work), "ours", "flashbax", 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        buffer = 10**7 * _BYTES_PER_TRANSITION / 1e9
        flags = "--agent.buffer-size", 10**7, "--total-steps", 50_000, "--eval-every", 0
        peak = runs.train(folder, "ant_sac", *flags, "--no-save-replay").peak_gb
        timing.verdict("Peak memory with 10⁷ transitions", peak, buffer + 2, " GB", at_most=True)
        peak = runs.train(folder, "ant_sac", *flags, "--checkpoint-every", 20_000).peak_gb
        timing.verdict("The same while saving", peak, 2 * buffer + 2, " GB", at_most=True)
    if importlib.util.find_spec("flashbax"):
        _beside_flashbax()
    env, agent = jrl.make("brax/ant", backend="spring"), SAC(updates_per_step=4, warmup_steps=0)
    work = {
        name: timing.training(agent.replace(buffer_size=size), env, 128, 25, prepare=_filled)
        for name, size in (("10⁵", 10**5), ("10⁷", 10**7))
    }
    timing.compare("SAC by the buffer's size", timing.rates(work), "10⁷", "10⁵", 0.87)
