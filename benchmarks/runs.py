"""Complete runs of `train.py`, each in its own process."""

from __future__ import annotations

import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_gpu.storage.checkpoints.store import Checkpoints
from jaxrl_gpu.storage.directory import RunDirectory

ROOT = Path(__file__).parents[1]


class Run(NamedTuple):
    path: Path
    rows: list[dict[str, Any]]
    seconds: float
    peak_gb: float
    processor_seconds: float
    earlier_seconds: float
    """The seconds that the run had taken before it was resumed."""

    @property
    def final_return(self) -> float:
        return self.rows[-1]["eval/return"]

    def seconds_to(self, target: float) -> float:
        reached = (r["seconds"] for r in self.rows if r.get("eval/return", -math.inf) >= target)
        return next(reached, math.inf)


def peak_gb(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def with_cache(folder: str | Path) -> dict[str, str]:
    """Environment variables that put all of a run's caches in `folder`."""
    others = "JAX_COMPILATION_CACHE_DIR", "CUDA_CACHE_PATH"
    kept = {name: value for name, value in os.environ.items() if name not in others}
    return kept | {"JAXRL_GPU_CACHE": str(folder)}


def train(
    folder: str | Path,
    config: str,
    *flags: object,
    cache: Path | None = None,
    root: Path = ROOT,
    run_dir: Path | None = None,
) -> Run:
    """Runs a config in a new directory under `folder`, or resumes `run_dir`.

    Without a `cache`, the start is cold.
    """
    run_dir = run_dir or Path(tempfile.mkdtemp(dir=folder))
    place = "--resume" if RunDirectory(run_dir).holds_run() else "--run-dir"
    checkpoint = Checkpoints(run_dir).newest()
    command = [sys.executable, "train.py", "--config", config, place, run_dir, *flags]
    environment = with_cache(cache or tempfile.mkdtemp(dir=folder))
    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), cwd=root, env=environment, stdout=subprocess.DEVNULL
    )
    try:
        _, status, usage = os.wait4(process.pid, 0)
    except KeyboardInterrupt:
        process.wait()  # the child got the signal too, and is saving a checkpoint
        raise SystemExit(f"{config} was stopped.") from None
    seconds, process.returncode = time.perf_counter() - started, status
    if status:
        raise SystemExit(f"{config} failed.")
    rows = list(map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines()))
    earlier = checkpoint.progress.seconds if checkpoint else 0
    return Run(run_dir, rows, seconds, peak_gb(usage), usage.ru_utime + usage.ru_stime, earlier)
