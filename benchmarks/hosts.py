"""Gymnasium's HalfCheetah-v5 with one environment and each peer's default sizes."""

from __future__ import annotations

import contextlib
import statistics
import sys

from benchmarks import timing
from benchmarks.peers import peer, served
from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO, SAC

_ORDERED = """
import {}
from benchmarks import timing
from jaxrl_gpu import Config
work = timing.running(Config(env="dm_control/cheetah-run", num_envs=8), 2)
for _ in sys.stdin:
    print(work(), flush=True)
"""


def _import_order() -> None:
    orders = {
        "JAX first": "sys, jax, dm_control.suite",
        "dm_control first": "sys, dm_control.suite, jax",
    }
    with contextlib.ExitStack() as stack:
        work = {
            name: stack.enter_context(
                served([sys.executable, "-W", "ignore", "-c", _ORDERED.format(order)])
            )
            for name, order in orders.items()
        }
        found = timing.rates(work, 0.5)
    timing.compare(
        "PPO on dm_control by the order of imports", found, "JAX first", "dm_control first", 0.9
    )


def main() -> None:
    config = Config(env="gymnasium/HalfCheetah-v5", num_envs=1)
    agent = PPO(rollout_length=2048, num_epochs=10, num_minibatches=32, learning_rate=3e-4)
    with peer("sb3_ppo", 1) as one, peer("sb3_ppo", 2) as two:
        found = timing.rates(
            {"ours": timing.running(config.replace(agent=agent), 1), "one": one, "two": two}
        )
    found["SB3"] = max(
        found["one"], found["two"], key=statistics.median
    )  # at its best thread count
    timing.compare("PPO on HalfCheetah-v5", found, "ours", "SB3", 2)
    ours = timing.running(
        config.replace(agent=SAC(warmup_steps=100, buffer_size=10**5, normalize_obs=False)), 200
    )
    with peer("sbx_sac") as theirs:
        timing.compare(
            "SAC on HalfCheetah-v5", timing.rates({"ours": ours, "SBX": theirs}), "ours", "SBX", 1.3
        )
    _import_order()
