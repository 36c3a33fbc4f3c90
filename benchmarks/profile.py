"""A profile of `ant_ppo.py`: each part timed in isolation, with its lower bound."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp

import jaxrl_gpu as jrl
from benchmarks import runs, timing
from benchmarks.sac import products
from jaxrl_gpu.agents import Rollout
from jaxrl_gpu.agents.parts.gradients import permutation
from jaxrl_gpu.agents.parts.on_policy import Batch
from jaxrl_gpu.kernels.ops.networks.batches import take_rows
from jaxrl_gpu.storage import config_files
from jaxrl_gpu.support.trees import merge_leading, take


def _start_up() -> None:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", "import jax, flax.linen, optax, orbax.checkpoint, brax.envs"],
        capture_output=True,
        check=True,
    )
    print(f"Importing the dependencies alone: {time.perf_counter() - started:.1f} s")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold", "warm"):
            flags = "--config", "ant_ppo", "--total-steps", "1", "--run-dir", f"{folder}/{name}"
            command, variables = [sys.executable, "train.py", *flags], runs.with_cache(folder)
            output = subprocess.check_output(command, cwd=runs.ROOT, env=variables, text=True)
            print(name, *(line for line in output.splitlines() if line.startswith("[")), sep="\n  ")


def main() -> None:
    _start_up()
    config = config_files.load_config("ant_ppo")
    agent: Any = config.agent
    task, size, key = jrl.make(config.env, **config.env_options), config.num_envs, jax.random.key(0)
    envs, steps = jrl.Vectorize(task, size), config.num_envs * agent.rollout_length
    state = jax.jit(lambda: jrl.init(agent, envs, key, 1000))()
    obs = jax.random.normal(key, (agent.rollout_length, *state.obs.shape))
    no = jnp.zeros(obs.shape[:2], bool)
    rollout = Rollout(obs, obs[..., :8], obs[..., 0], obs, no, no, ~no, obs[..., 0])
    labels = dict.fromkeys(("log_prob", "advantage", "target"), rollout.reward)
    batch = merge_leading(Batch(obs, rollout.action, valid=~no, done=no, **labels))
    rows = steps // agent.num_minibatches

    def repeated(function: Any, *args: Any, share: float = 1) -> timing.Work:
        """`share` is the fraction of an update's work that one call does."""
        run = jax.jit(
            lambda *args: jax.lax.map(lambda k: function(k, *args), jax.random.split(key, 16))
        )
        return lambda: (
            int(16 * share * steps) if jax.block_until_ready(run(*args)) is not None else 0
        )

    def gradient(key: jax.Array, params: Any, batch: Any) -> Any:
        batch = batch._replace(
            advantage=batch.advantage + jax.random.uniform(key),
            obs=batch.obs + jax.random.uniform(key),
        )
        return jax.grad(lambda p: agent.loss(p, state.agent, batch)[0])(params)

    evaluation = jrl.Vectorize(task, config.eval_episodes)
    standing = state.policy(agent)
    parts = {
        "A whole update": timing.training(agent, task, size, 4),
        "The environments' kernel": timing.stepping(task, size, 64),
        "Acting": repeated(
            lambda k, s, o: agent.act(s, k, None, o + jax.random.uniform(k), True),
            state.agent,
            obs[0],
            share=1 / agent.rollout_length,
        ),
        "Learning": repeated(
            lambda k, s, r: agent.learn(s, None, k, r._replace(obs=r.obs + jax.random.uniform(k))),
            state.agent,
            rollout,
        ),
        "  shuffling": repeated(
            lambda k, b: take_rows(b, permutation(k, steps)), batch, share=1 / agent.num_epochs
        ),
        "  forward and backward": repeated(
            gradient,
            state.agent.params,
            take(batch, slice(rows)),
            share=rows / steps / agent.num_epochs,
        ),
        "One evaluation": lambda: (
            steps if jax.block_until_ready(jrl.evaluate(standing, evaluation, key)) else 0
        ),
        "products": products(),
    }
    found = {name: statistics.median(rates) for name, rates in timing.rates(parts, 0.4).items()}
    flops = found.pop("products")
    weights = {
        k: sum(a.size for a in jax.tree.leaves(v) if a.ndim == 2)
        for k, v in state.agent.params.items()
    }
    passes = 2 * steps * agent.num_epochs * 3 * (weights["actor"] + weights["critic"]) / flops
    kernel = found["The environments' kernel"]
    floors = {
        "Acting": 2 * steps * weights["actor"] / flops,
        "Learning": passes + 2 * steps * weights["critic"] / flops,
        "  forward and backward": passes,
        "One evaluation": config.eval_episodes * 1000 / kernel,
    }
    for name, rate in found.items():
        floor = f" (floor {1000 * floors[name]:.1f})" if name in floors else ""
        print(f"{name}: {1000 * steps / rate:.1f} ms{floor}")
    print(
        f"Floors are from XLA's {flops / 1e9:.0f} GFLOP/s, and the kernel's {kernel:,.0f} steps/s"
    )
