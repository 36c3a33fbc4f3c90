"""Renders the README's Go1 from a go1_joystick run: python -m benchmarks.picture RUN_DIR [SEED]."""

import sys

import jaxrl_gpu as jrl
from benchmarks.runs import ROOT
from jaxrl_gpu.report.video import Film
from jaxrl_gpu.storage import loading


def main(run_dir: str, seed: str = "0") -> None:
    policy, task = jrl.load_policy(run_dir), loading.load_task(run_dir, trust=False)
    film = Film(policy, task, seconds=3, fps=25, seed=int(seed))
    film.view(None, (400, 240))
    film.write(ROOT / "docs/go1.webp")


if __name__ == "__main__":
    main(*sys.argv[1:])
