"""Brax's own trainers, run one epoch at a time so that ours can be timed in between."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import Work
from jaxrl_gpu.envs.loading import quiet

with quiet():
    from brax import envs
    from brax.training import acting


def _device_put_replicated(tree: Any, devices: list[Any]) -> Any:
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    sharding = jax.NamedSharding(mesh, jax.P("i"))
    return jax.tree.map(lambda a: jax.device_put(jnp.stack([a] * len(devices)), sharding), tree)


def environment(name: str, backend: str, wrapped: bool = False) -> Any:
    with quiet():
        env = envs.get_environment(name, backend=backend)
    return envs.training.wrap(env, episode_length=1000) if wrapped else env


def trainer(train: Callable[..., Any], steps_per_epoch: int, **settings: Any) -> Work:
    """Each call runs one epoch, without its evaluation, and counts the steps that Brax reports."""
    jax.device_put_replicated = _device_put_replicated  # type: ignore  # removed from JAX
    acting.Evaluator.run_evaluation = lambda *args, **kwargs: {}
    reports: queue.Queue[int | Exception] = queue.Queue()
    go, epochs = threading.Semaphore(0), 1000

    def pause(step: int, metrics: Any) -> None:
        reports.put(step)
        go.acquire()

    def run() -> None:
        try:
            budget = epochs * steps_per_epoch
            train(num_timesteps=budget, num_evals=epochs + 1, progress_fn=pause, **settings)
        except Exception as error:
            reports.put(error)

    def report() -> int:
        if isinstance(step := reports.get(), Exception):
            raise step
        return step

    threading.Thread(target=run, daemon=True).start()
    taken = [report()]

    def work() -> int:
        go.release()
        taken.append(report())
        return taken[-1] - taken[-2]

    return work
