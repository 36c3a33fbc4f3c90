"""This checkout against an earlier commit, interleaved: PPO's throughput and start-up times.

With name filters after the commit, it times the stepping of the matching environments instead.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks import environments, runs, timing
from benchmarks.peers import served
from jaxrl_gpu.envs import registry
from jaxrl_gpu.envs.adapters.menagerie import Menagerie

_SERVER = """
import contextlib, dataclasses, os, pathlib, sys, warnings
warnings.filterwarnings("error", ".*runs through XLA")  # as a commit older than its JAX may
os.chdir(sys.argv[1])
with contextlib.redirect_stdout(sys.stderr):
    from benchmarks import timing
    from jaxrl_gpu import Config, make
    from jaxrl_gpu.agents import PPO
    {}
for _ in sys.stdin:
    print(work(), flush=True)
"""
_STEPPING = """
    import jax, jaxrl_gpu
    envs, key = jaxrl_gpu.Vectorize({task}, 1024), jax.random.key(0)
    actions = envs.action_space.sample(key, (16, 1024))
    step = lambda now, key: envs.step(key, now[0], actions[jax.random.randint(key, (), 0, 16)])
    start = jax.jit(lambda: step(envs.reset(key), key))()
    work = timing.rollout(step, start, 1024, {steps})
"""
"""The same loop for both commits: around a small environment, the loop is much of the time."""
_GO1 = "playground/Go1JoystickFlatTerrain"
_SPEEDS = {
    "PPO on Ant": ("env='brax/ant', env_options={'backend': 'spring'}", 1.4),
    "PPO on Pendulum": ("env='classic/Pendulum-v1'", 1.25),
}


def _interleaved(earlier: Path, code: str, seconds: float) -> dict[str, list[float]]:
    """Times the `work` that `code` defines, in both commits."""
    command = [sys.executable, "-W", "ignore", "-c", _SERVER.format(code)]
    with served([*command, str(runs.ROOT)]) as now, served([*command, str(earlier)]) as then:
        return timing.rates({"now": now, "earlier": then}, seconds, rounds=9)


def _speeds(earlier: Path) -> None:
    for label, (settings, target) in _SPEEDS.items():
        code = f"work = timing.running(Config(agent=PPO(), num_envs=1024, {settings}), 10)"
        timing.compare(label, _interleaved(earlier, code, 1), "now", "earlier", target)


def _stepping(earlier: Path, label: str, rate: float) -> None:
    name, _, backend = label.partition(" ")
    options, steps = {"backend": backend} if backend else {}, max(1, round(rate / 1024 / 20))
    task = f"dataclasses.replace(make({name!r}, **{options}), checked=True)"
    code = _STEPPING.format(task=task, steps=steps)
    if label == _GO1:  # which an earlier commit would download
        adapter = registry.adapter("playground")
        folder = (Menagerie(adapter.mjx_env.MENAGERIE_PATH) / "unitree_go1").parent
        setting = f"mjx_env.MENAGERIE_PATH = pathlib.Path({str(folder)!r})"
        code = f"from mujoco_playground._src import mjx_env; {setting}{code}"
    try:
        found = _interleaved(earlier, code, 0.1)
    except (BrokenPipeError, ValueError):  # its process has ended, and printed why
        print(f"{label}: one of the two commits has no kernel for it", flush=True)
        return
    timing.compare(label, found, "now", "earlier", 1.3 if label == _GO1 else 0.9)


def _starts(earlier: Path, folder: Path) -> None:
    def pairs(config: str, *flags: object) -> list[list[runs.Run]]:
        """Runs both commits on three seeds. A second call with the same config finds the caches warm."""
        return [
            [
                runs.train(
                    folder,
                    config,
                    *("--seed", seed, "--log-every", 1, *flags),
                    cache=folder / f"{config}-{seed}-{root.name}",
                    root=root,
                )
                for root in (runs.ROOT, earlier)
            ]
            for seed in range(3)
        ]

    def report(
        label: str, found: list[list[runs.Run]], seconds: Callable[[runs.Run], float], target: float
    ) -> None:
        times = [(seconds(now), seconds(then)) for now, then in found]
        listed = ", ".join(f"{now:.1f} s of {then:.1f}" for now, then in times)
        ratio = median(now / then for now, then in times)
        timing.verdict(f"{label} [{listed}]", ratio, target, "×", at_most=True)

    def to_first_update(run: runs.Run) -> float:
        return run.rows[0]["seconds"]

    report("The Ant to 6,000, cold", pairs("ant_ppo"), lambda run: run.seconds_to(6000), 0.65)
    report("The Ant's first update, warm", pairs("ant_ppo"), to_first_update, 0.6)
    report("The pup's, cold", pairs("pup_ppo", "--total-steps", 1), to_first_update, 0.5)


def main(commit: str = "b48e1c6", *parts: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        earlier = Path(folder, "earlier")
        subprocess.run(["git", "clone", "-qn", runs.ROOT, earlier], check=True)
        subprocess.run(["git", "checkout", "-q", commit], cwd=earlier, check=True)
        if not parts:
            _speeds(earlier)
            _starts(earlier, Path(folder))
        for label, cells in environments.written_rows().items():
            if len(cells) > 1 and any(part in label for part in parts):
                _stepping(earlier, label, float(cells[0].replace(",", "")))
