"""Our environments stepped from Python, and the cost of array transfers to and from torch."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxrl_gpu as jrl
from benchmarks import brax_peer, timing
from jaxrl_gpu import interop


def looped(env: Any, convert: Callable[[Any], Any] = np.asarray) -> timing.Work:
    env.reset(seed=0)
    size = getattr(env, "num_envs", None)
    actions = [convert(env.action_space.sample()) for _ in range(16)]

    def work() -> int:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if size is None and (terminated or truncated):
                env.reset()
        return len(actions) * (size or 1)

    return work


def _brax_looped(backend: str) -> timing.Work:
    env = brax_peer.environment("ant", backend)
    env = brax_peer.envs.training.AutoResetWrapper(
        brax_peer.envs.training.EpisodeWrapper(env, 1000, 1)
    )
    box, step = [jax.jit(env.reset)(jax.random.PRNGKey(0))], jax.jit(env.step)
    actions = list(jax.random.uniform(jax.random.key(0), (16, env.action_size), minval=-1))

    def work() -> int:
        for action in actions:
            box[0] = step(box[0], action)
            np.asarray(box[0].obs)
        return len(actions)

    return work


def _hand_overs() -> None:
    import torch

    from jaxrl_gpu.envs.host.tensors import share

    print("| Size | To torch, µs | through NumPy | To JAX, µs | through NumPy |")
    for size in (2**10, 2**15, 2**20, 2**26):
        array = jax.numpy.ones(size // 4).block_until_ready()
        tensor = torch.from_dlpack(array).clone()
        ways = (
            lambda a=array: torch.from_dlpack(a),
            lambda a=array, t=tensor: torch.from_numpy(np.array(a)).to(t.device),
            lambda t=tensor: share(t).block_until_ready(),
            lambda t=tensor: jax.device_put(t.cpu().numpy().copy()).block_until_ready(),
        )
        found = timing.rates(
            {str(k): lambda f=f: int(f() is not None) for k, f in enumerate(ways)}, 0.05
        )  # type: ignore[misc]
        print(
            f"| {size // 1024:,} kB |",
            *(f"{1e6 / statistics.median(r):,.0f} |" for r in found.values()),
        )


def main() -> None:
    import torch

    for backend in ("mjx", "spring"):
        ant = jrl.make("brax/ant", backend=backend)
        found = timing.rates(
            {"ours": looped(interop.GymnasiumEnv(ant)), "Brax": _brax_looped(backend)}, 0.5
        )
        timing.compare(f"One Ant in a Python loop, {backend}", found, "ours", "Brax", 8)
    contenders = {
        "scan": timing.stepping(ant, 1024, 100),
        "GymnasiumVectorEnv": looped(interop.GymnasiumVectorEnv(ant, 1024)),
        "TorchVectorEnv": looped(interop.TorchVectorEnv(ant, 1024), torch.as_tensor),
    }
    found = timing.rates(contenders, 0.5)
    for name in list(contenders)[1:]:
        timing.compare("1,024 Ants", found, name, "scan", 0.7)
    sizes = {f"{4**k:,}": looped(interop.GymnasiumVectorEnv(ant, 4**k)) for k in range(8)}
    for size, speeds in timing.rates(sizes, 0.2).items():
        print(f"GymnasiumVectorEnv with {size} Ants: {statistics.median(speeds):,.0f} steps/s")
    _hand_overs()
