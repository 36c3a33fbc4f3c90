"""What the bundled configs learn, from a cold start. Most runs over two minutes get one seed."""

from __future__ import annotations

import itertools
import tempfile
from statistics import median

from benchmarks import runs
from benchmarks.timing import verdict
from jaxrl_gpu.errors import choose

TARGETS = {
    "pendulum_sac": (-170, 60),
    "cartpole_ppo": (495, 300),
    "rocket_landing_ppo": (0.9, 300),
    "halfcheetah_ppo": (5000, 300),
    "humanoid_ppo": (5000, 300),
    "ant_mjx_ppo": (4000, 300),
    "cartpole_swingup_ppo": (800, 300),
    "cheetah_run_ppo": (750, 300),
    "walker_walk_ppo": (950, 300),
    "breakout_minatar_ppo": (20, 300),
    "pup_ppo": (400, 300),
    "ant_sac": (4000, 600),
    "go1_joystick": (28, 600),
    "g1_joystick": (23.4, 3600),
}
"""The last evaluation's return (for the rocket, its share of landings), and the seconds allowed."""


def main(*arguments: str) -> None:
    """The configs' names, or none for all, and then any flags for `train.py`."""
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    flags = arguments[len(names) :]
    for name in [choose("config", name, TARGETS) for name in names] or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            done = [runs.train(folder, name, *flags)]
            if done[0].seconds <= 120 or name in ("ant_sac", "go1_joystick"):
                done += [runs.train(folder, name, "--seed", seed, *flags) for seed in (1, 2)]
        scores = [run.rows[-1].get("eval/metrics/landed", run.final_return) for run in done]
        steps, (target, seconds) = done[0].rows[-1]["step"], TARGETS[name]
        verdict(
            f"{name}, {steps:,} steps [{', '.join(f'{s:.4g}' for s in scores)}]",
            median(scores),
            target,
        )
        verdict("  whole run", median(run.seconds for run in done), seconds, " s", at_most=True)
