"""The record of each run: one line of JSON in `records/CONFIG.jsonl`."""

from __future__ import annotations

import ast
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from benchmarks.results.goals import GOALS
from benchmarks.runs import ROOT, Run
from jaxrl_gpu import __version__
from jaxrl_gpu.kernels.backends.cpu.native import processor
from jaxrl_gpu.support.files import write_atomic

FOLDER = Path(__file__).with_name("records")


class Record(NamedTuple):
    seed: int
    config: str
    """The config's `digest`."""
    version: str
    """The release of this package that trained it."""
    machine: str
    seconds: float
    steps: list[int]
    scores: list[float]
    """The evaluation score at each of `steps`."""

    @property
    def score(self) -> float:
        return self.scores[-1]


def of(name: str, seed: int, run: Run) -> Record:
    """Builds a run's record. A process pinned to one core reports CPU time, to exclude other load."""
    metric, process = GOALS[name].metric, psutil.Process()
    rows = [row for row in run.rows if metric in row]
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    device = f"{cores} × {processor().cpu}"
    device = device if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    return Record(
        seed=seed,
        config=digest(name),
        version=__version__,
        machine=f"{device}, JAX {importlib.metadata.version('jax')}",
        seconds=round(run.earlier_seconds + (run.processor_seconds if cores == 1 else run.seconds)),
        steps=[row["step"] for row in rows],
        scores=[float(f"{row[metric]:.5g}") for row in rows],
    )


def digest(name: str) -> str:
    """A hash of a config's code and of the configs that it imports, without docstrings or comments."""
    module = ast.parse((ROOT / f"configs/{name}.py").read_bytes())
    parts = []
    for node in ast.walk(module):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("configs."):
            parts.append(digest(str(node.module).removeprefix("configs.")))
    return hashlib.sha256("".join([ast.unparse(module), *parts]).encode()).hexdigest()[:8]


def read(name: str) -> dict[int, Record]:
    """The records that match the config's current code, by seed."""
    path = FOLDER / f"{name}.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else []
    found = [Record(**json.loads(line)) for line in lines]
    return {record.seed: record for record in sorted(found) if record.config == digest(name)}


def add(name: str, record: Record) -> None:
    kept = sorted((read(name) | {record.seed: record}).values())
    FOLDER.mkdir(exist_ok=True)
    lines = (json.dumps(each._asdict(), ensure_ascii=False) + "\n" for each in kept)
    write_atomic(FOLDER / f"{name}.jsonl", "".join(lines))
