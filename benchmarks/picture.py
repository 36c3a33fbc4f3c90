"""Renders the README's Go1 from a go1_joystick run: python -m benchmarks.picture RUN_DIR [SEED]."""

import sys

import jaxrl_gpu as jrl
from benchmarks.runs import ROOT
from jaxrl_gpu.report.video import Video
from jaxrl_gpu.storage import loading


def main(run_dir: str, seed: str = "0") -> None:
    policy, task = jrl.load_policy(run_dir), loading.load_task(run_dir, trust=False)
    video = Video(policy, task, seconds=3, fps=25, seed=int(seed))
    video.view(None, (400, 240))
    video.save(ROOT / "docs/go1.webp")


if __name__ == "__main__":
    main(*sys.argv[1:])
