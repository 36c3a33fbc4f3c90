"""The speed of 1,024 of each environment, fused and in XLA. Writes docs/environment-table.md."""

from __future__ import annotations

import dataclasses
import functools
import gc
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import jaxrl_gpu as jrl
from benchmarks import timing
from benchmarks.runs import ROOT, with_cache
from envs.pup import Pup
from envs.rocket_landing import RocketLanding
from jaxrl_gpu.envs import Transition, registry
from jaxrl_gpu.kernels.backends.cpu.native import processor
from jaxrl_gpu.kernels.verify.comparison import differences

_SIZE, _SETTLING_STEPS, _PER_PROCESS = 1024, 30, 6
_READY = "ready to time"
_EXAMPLES = {"envs/rocket_landing.py": RocketLanding, "envs/pup.py": Pup}
_PAGE = ROOT / "docs/environment-table.md"
_HEAD = """# Speed of each environment

```sh
python -m benchmarks environments            # writes this page
python -m benchmarks environments brax/ant   # updates only the matching rows
```

Each row is 1,024 environments in a compiled loop, including observation, reward and resets, starting
after 30 random actions. The ratio is to the same loop with `fuse=False`, as the median of five
interleaved timings. The [differences](fuse.md#checking-a-kernel) from XLA cover the observation, reward and
termination flags, over one step of each environment. Compile time is CPU time, with an empty cache.

Each row ran on two cores, and names its CPU and JAX version (gymnax needs JAX below 0.12). These CPUs
differ in speed by up to three times. XLA runs MJX more slowly in JAX 0.10.2 than in 0.12, so those rows
use the newer version. Rows that name no version of this package were measured with 0.1.0.

| Environment | Fused steps/s | Ratio to XLA | Median difference | Largest | Compile time, s | CPU, JAX |
|---|--:|--:|--:|--:|--:|---|
"""


def _names(family: str) -> list[str]:
    if family == "brax":
        brax = registry.adapter(family)
        return [f"{n} {backend}" for backend in brax.BACKENDS for n in brax.names() if n != "fast"]
    names = registry.adapter(family).names()
    return [name for name in names if not name.endswith("-misc") and "MNIST" not in name]


def labels(known: Iterable[str]) -> tuple[list[str], list[str]]:
    """Returns the labels that can be measured here, and the page's, with those of missing extras."""
    measurable, page = [], []
    for family in ("brax", "playground", "classic", "gymnax"):
        try:
            measurable += (found := [f"{family}/{name}" for name in _names(family)])
        except jrl.UsageError:
            found = [label for label in known if label.startswith(f"{family}/")]
        page += found
    return [*measurable, *_EXAMPLES], [*page, *_EXAMPLES]


def _outcome(step: Transition) -> list[jax.Array]:
    return jax.tree.leaves(
        (step.next_obs, step.reward, step.terminated, step.truncated, step.valid)
    )


def _work(loop: Any, state: timing.Stepping) -> timing.Work:
    """Runs enough steps for 50 ms, so that Python's call overhead is negligible."""
    started = time.perf_counter()
    jax.block_until_ready(loop(state, 1))
    steps = int(np.clip(0.05 / (time.perf_counter() - started), 1, 200))
    return lambda: steps * _SIZE * bool(jax.block_until_ready(loop(state, steps)))


def measure(label: str) -> list[str]:
    """Measures one environment, and returns the cells of its row."""
    name, _, backend = label.partition(" ")
    try:
        options: dict[str, Any] = {"backend": backend} if backend else {}
        task = jrl.make(_EXAMPLES.get(name, name), **options)
        envs = jrl.Vectorize(dataclasses.replace(task, checked=True), _SIZE)
    except jrl.UsageError as error:
        return [f"Does not run: {str(error).split(' (/')[0]}"]
    started = time.process_time()
    if not envs.is_fused():
        return [envs.describe_stepping()]
    seconds = time.process_time() - started
    unfused = jrl.Vectorize(jrl.make(task, fuse=False), _SIZE)
    fused, xla = (jax.jit(functools.partial(timing.random_steps, e)) for e in (envs, unfused))
    state = fused(timing.start_stepping(envs), _SETTLING_STEPS)
    ours, theirs = (_outcome(loop(state, 1).transition) for loop in (fused, xla))
    gaps = differences(ours, theirs, 0, _SIZE)

    print(_READY, flush=True)
    sys.stdin.readline()  # the other worker has been paused
    found = timing.rates({"fused": _work(fused, state), "XLA": _work(xla, state)}, 0.1, warm_ups=0)
    return [
        f"{statistics.median(found['fused']):,.0f}",
        f"{timing.ratio(found['fused'], found['XLA']):.1f}",
        *(f"{gap:.0e}" if gap else "0" for gap in (np.median(gaps), gaps.max())),
        f"{seconds:.1f}",
        f"{processor().cpu}, {jax.__version__}; version {jrl.__version__}",
    ]


def _cells(line: str) -> tuple[str, list[str]]:
    label, *cells = (cell.strip() for cell in line.split("|")[1:-1])
    return label.strip("`"), [cell for cell in cells if cell]


def _line(label: str, cells: list[str]) -> str:
    return f"| `{label}` | {' | '.join(cells)} |{' |' * (6 - len(cells))}\n"


class _Workers:
    """Processes that compile in parallel. While one is timed, the others are paused."""

    def __init__(self) -> None:
        self._children, self._alone = set[Any](), threading.Lock()

    def lines(self, group: list[str]) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "benchmarks.environments", *group]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with self._alone:
                child = subprocess.Popen(command, cwd=ROOT, env=with_cache(cache), **pipes)
                self._children.add(child)
            assert child.stdout is not None
            for line in child.stdout:
                if line.strip() == _READY:
                    with self._alone:
                        self._signal_others(child, signal.SIGSTOP)
                        print(file=child.stdin, flush=True)
                        line = child.stdout.readline()
                        self._signal_others(child, signal.SIGCONT)
                if line.startswith("|"):
                    yield line
            if child.wait():
                raise SystemExit(f"Measuring one of {group} failed.")

    def _signal_others(self, own: Any, number: int) -> None:
        for other in self._children - {own}:
            other.send_signal(number)


def _judge(rows: dict[str, list[str]]) -> None:
    def column(index: int, *parts: str) -> list[float]:
        fused = {label: cells for label, cells in rows.items() if len(cells) > 1}
        return [float(cells[index]) for k, cells in fused.items() if any(p in k for p in parts)]

    mean, verdict = statistics.geometric_mean, timing.verdict
    verdict("Minimum on spring and positional", min(column(1, " spring", " positional")), 40, "×")
    verdict("MJX and Playground, geometric mean", mean(column(1, " mjx", "playground/")), 25, "×")
    verdict("Generalized, geometric mean", mean(column(1, " generalized")), 8, "×")
    verdict("Minimum of all", min(column(1, "")), 1, "×")
    verdict("Longest compilation", max(column(4, "")), 60, " s", at_most=True)


def written_rows() -> dict[str, list[str]]:
    lines = _PAGE.read_text().splitlines() if _PAGE.exists() else []
    return dict(_cells(line) for line in lines if line.startswith("| `"))


def main(*parts: str) -> None:
    rows = written_rows()
    (measurable, every), workers, writing = labels(rows), _Workers(), threading.Lock()
    chosen = [label for label in measurable if not parts or any(part in label for part in parts)]

    def work(group: list[str]) -> None:
        for line in workers.lines(group):
            with writing:
                print(line, end="", flush=True)
                rows.update([_cells(line)])
                table = "".join(_line(label, rows[label]) for label in every if label in rows)
                _PAGE.write_text(_HEAD + table)

    # Few environments per process, since a process never frees a kernel.
    groups = [chosen[k : k + _PER_PROCESS] for k in range(0, len(chosen), _PER_PROCESS)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, groups))
    if set(every) <= set(rows):
        _judge(rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000, 20, 20)
    for each in sys.argv[1:]:
        print(_line(each, measure(each)), end="", flush=True)
