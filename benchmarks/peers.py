"""Baseline libraries, each in its own process. Rejax and SBX need other dependency versions, so
install them in a separate environment and set PEERS_PYTHON to its Python (see benchmarks/peers.txt).
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any


def peer(name: str, *args: int) -> Any:
    """Runs the function `name` below in another process, which is idle between calls."""
    python = sys.executable if name == "sb3_ppo" else os.environ.get("PEERS_PYTHON")
    if python is None:
        raise SystemExit(__doc__)
    return served([python, "-P", __file__, name, *map(str, args)])


@contextlib.contextmanager
def served(command: list[str]) -> Iterator[Callable[[], int]]:
    """Wraps a process that answers each input line with the number of steps that it ran."""
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:

        def work() -> int:
            assert child.stdin and child.stdout
            child.stdin.write(b"\n")
            return int(child.stdout.readline())

        yield work


def _rejax(algorithm: Any, seeds: int, iterations: int, steps: int) -> Callable[[], int]:
    import jax

    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, iterations, lambda _, s: algorithm.train_iteration(s), state)

    each = jax.vmap if seeds > 1 else lambda function: function
    key = jax.random.PRNGKey(0)
    box = [jax.jit(each(algorithm.init_state))(jax.random.split(key, seeds) if seeds > 1 else key)]
    run = jax.jit(each(train), donate_argnums=0)

    def work() -> int:
        box[0] = jax.block_until_ready(run(box[0]))
        return seeds * iterations * steps

    return work


def rejax_ppo(seeds: int, num_envs: int) -> Callable[[], int]:
    import rejax

    algorithm = rejax.PPO.create(
        env="CartPole-v1" if seeds > 1 else "Pendulum-v1",
        num_envs=num_envs,
        num_steps=16,
        num_minibatches=8,
        num_epochs=2,
        normalize_observations=True,
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "relu"},
    )
    return _rejax(algorithm, seeds, 10, num_envs * 16)


def rejax_sac() -> Callable[[], int]:
    import rejax

    algorithm = rejax.SAC.create(
        env="Pendulum-v1",
        num_envs=1,
        num_epochs=1,
        batch_size=256,
        buffer_size=10**5,
        fill_buffer=0,
        hidden_layer_sizes=(256, 256),
        agent_kwargs={"activation": "relu"},
    )
    return _rejax(algorithm, 1, 100, 1)


def _learning(model: Any, steps: int) -> Callable[[], int]:
    def work() -> int:
        before = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        return model.num_timesteps - before

    return work


def sb3_ppo(threads: int) -> Callable[[], int]:
    import stable_baselines3
    import torch

    torch.set_num_threads(threads)
    options = {"activation_fn": torch.nn.ReLU}
    return _learning(
        stable_baselines3.PPO("MlpPolicy", "HalfCheetah-v5", policy_kwargs=options), 2048
    )


def sbx_sac() -> Callable[[], int]:
    import sbx

    return _learning(
        sbx.SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=100, buffer_size=10**5), 200
    )


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    chosen = globals()[sys.argv[1]](*map(int, sys.argv[2:]))
    for _ in sys.stdin:
        print(chosen(), file=answers, flush=True)
