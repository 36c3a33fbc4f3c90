"""CheetahRun in XLA with fresh resets, against Playground's wrappers, which reuse one state."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

import jaxrl_gpu as jrl
from benchmarks import timing
from jaxrl_gpu.envs.adapters.playground import playground

_SIZE, _LENGTH = 1024, 10


def _scanned(step: Any, state: Any, actions: jax.Array, length: int, outer: tuple[int, ...]) -> Any:
    """Times `length` steps from a state shaped like `state`, with the batch split by `outer`."""

    def split(a: jax.Array) -> jax.Array:
        return a.reshape(*outer, _SIZE // math.prod(outer), *a.shape[1:])

    def one(k: jax.Array, state: Any) -> Any:
        keys = jax.random.split(jax.random.key(k), outer)
        return (jax.vmap(step) if outer else step)(keys, state, split(actions[k % 16]))

    run = jax.jit(
        lambda state, length: jax.lax.fori_loop(0, length, one, jax.tree.map(split, state))
    )
    return lambda state=state, length=length: (
        length * _SIZE * bool(jax.block_until_ready(run(state, length)))
    )


def main() -> None:
    task = jrl.make("playground/CheetahRun", fuse=False)
    theirs = playground.wrapper.wrap_for_brax_training(task.env.env)
    actions = task.action_space.sample(jax.random.key(0), (16, _SIZE))
    first = jax.jit(jrl.Vectorize(task, _SIZE).reset)(jax.random.key(0))[0]
    their_first = jax.jit(theirs.reset)(jax.random.split(jax.random.PRNGKey(0), _SIZE))
    # Every episode lasts 1,000 steps, and all end together. Timing that step separately gives the
    # average over full episodes without running five of them.
    last = first._replace(episode=first.episode._replace(length=jnp.full(_SIZE, 999)))

    for label, outer in (("alone", ()), ("under an outer vmap", (4,))):
        envs = jrl.Vectorize(task, _SIZE // math.prod(outer))
        ours = _scanned(lambda *args, e=envs: e.step(*args)[0], first, actions, _LENGTH, outer)
        peer = _scanned(lambda _, *args: theirs.step(*args), their_first, actions, _LENGTH, outer)
        found = timing.rates({"ours": ours, "Playground": peer}, 0.1, warm_ups=1, rounds=21)
        timing.compare(f"CheetahRun within an episode, {label}", found, "ours", "Playground", 0.9)
        last_step = {"going": ours, "ending": functools.partial(ours, last, 1)}
        cost = timing.ratio(*timing.rates(last_step, 0.1, warm_ups=0, rounds=3).values())
        found["ours"] = [rate * 1000 / (999 + cost) for rate in found["ours"]]
        whole = f"  over whole episodes, whose last step costs {cost:.0f}"
        timing.compare(whole, found, "ours", "Playground", 0.9)
