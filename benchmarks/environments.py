"""Every environment at 1,024 instances, fused and through XLA. It writes docs/environment-table.md."""

from __future__ import annotations

import dataclasses
import gc
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import jaxrl_gpu as jrl
from benchmarks import timing
from benchmarks.runs import ROOT, with_cache
from envs.pup import Pup
from envs.rocket_landing import RocketLanding
from jaxrl_gpu.envs import registry
from jaxrl_gpu.envs.agreement import differences

_SIZE = 1024
_READY = "ready to time"
_EXAMPLES = {"envs/rocket_landing.py": RocketLanding, "envs/pup.py": Pup}
_HEAD = """# Every environment

`python -m benchmarks environments` writes this page. {machine}.

Each row is 1,024 environments under random actions, with observation, reward and resets. The ratio
is to the same step with `fuse=False`, as the median of five interleaved timings. The differences are
those of [`check_fused`](fuse.md#checking-an-environment), over three steps from the same states.
Compiling is the processor time for both kernels, with an empty cache.

| Environment | Fused steps/s | Ratio to XLA | Median difference | Largest | Compiling, s |
|---|--:|--:|--:|--:|--:|
"""


def labels() -> list[str]:
    brax = registry.adapter("brax")
    found = [f"brax/{n} {b}" for b in brax.BACKENDS for n in brax.names() if n != "fast"]
    found += [f"classic/{name}" for name in registry.adapter("classic").names()]
    found += [
        f"playground/{n}"
        for n in registry.adapter("playground").playground.dm_control_suite.ALL_ENVS
    ]
    names = registry.adapter("gymnax").names()
    found += [f"gymnax/{n}" for n in names if not n.endswith("-misc") and "MNIST" not in n]
    return [*found, *_EXAMPLES]


def measure(label: str) -> dict[str, Any]:
    name, _, backend = label.partition(" ")
    try:
        options: dict[str, Any] = {"backend": backend} if backend else {}
        task = jrl.make(_EXAMPLES.get(name, name), **options)
        envs = jrl.Vectorize(dataclasses.replace(task, checked=True), _SIZE)
    except jrl.UsageError as error:
        return {"note": f"Does not run: {str(error).split(' (/')[0]}"}
    started = time.process_time()
    if not envs.fused:
        return {"note": envs.path}
    seconds, key = time.process_time() - started, jax.random.key(0)
    on_xla, on_kernel = (
        jax.jit(jrl.Vectorize(jrl.make(task, fuse=False), _SIZE).step),
        jax.jit(envs.step),
    )
    state, gaps = jax.jit(envs.reset)(key)[0], []
    for step in range(13):
        args = (
            (key := jax.random.fold_in(key, step)),
            state,
            envs.action_space.sample(key, (_SIZE,)),
        )
        state, transition = on_kernel(*args)
        if step >= 10:
            gaps.append(differences(transition[1:6], on_xla(*args)[1][1:6]))
    actions = list(envs.action_space.sample(key, (16, _SIZE)))
    keys = list(jax.random.split(key, 1000))

    def stepping(function: Any) -> timing.Work:
        """Both from Python, so that XLA compiles once. It costs the fastest kernels a little."""
        box = [state, 0]

        def work() -> int:
            box[:] = function(keys[box[1] % 1000], box[0], actions[box[1] % 16])[0], box[1] + 1
            return _SIZE if jax.block_until_ready(box[0]) else 0

        return work

    print(_READY, flush=True)
    sys.stdin.readline()  # the other worker has been paused
    found = timing.rates({"fused": stepping(on_kernel), "XLA": stepping(on_xla)}, 0.1)
    speed, ratio = statistics.median(found["fused"]), timing.ratio(found["fused"], found["XLA"])
    return dict(
        speed=speed, ratio=ratio, median=np.median(gaps), largest=np.max(gaps), seconds=seconds
    )


def _line(label: str, row: dict[str, Any]) -> str:
    if "note" in row:
        return f"| `{label}` | {row['note']} | | | | |\n"
    cells = "{speed:,.0f} | {ratio:.1f} | {median:.0e} | {largest:.0e} | {seconds:.1f}".format(
        **row
    )
    return f"| `{label}` | {cells.replace('0e+00', '0')} |\n"


def _measure_all(every: list[str]) -> dict[str, Any]:
    """Two workers compile side by side. While one is timed, the other is paused."""
    rows, workers, alone = {}, set[Any](), threading.Lock()

    def signal_others(own: Any, number: int) -> None:
        for other in workers - {own}:
            other.send_signal(number)

    def work(group: list[str]) -> None:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "benchmarks.environments", *group]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with alone:
                workers.add(
                    child := subprocess.Popen(command, cwd=ROOT, env=with_cache(cache), **pipes)
                )
            assert child.stdout is not None
            for line in child.stdout:
                if line.strip() == _READY:
                    with alone:
                        signal_others(child, signal.SIGSTOP)
                        print(file=child.stdin, flush=True)
                        line = child.stdout.readline()
                        signal_others(child, signal.SIGCONT)
                label, row = json.loads(line)
                rows[label] = row
                print(_line(label, row), end="", flush=True)
            if child.wait():
                raise SystemExit(f"Measuring one of {group} failed.")

    with ThreadPoolExecutor(2) as pool:  # a few at a time, since a process never frees a kernel
        list(pool.map(work, [every[first : first + 6] for first in range(0, len(every), 6)]))
    return {label: rows[label] for label in every}


def main(*chosen: str) -> None:
    """With arguments, it measures only the labels that contain one of them, and writes no page."""
    rows = _measure_all(
        [label for label in labels() if not chosen or any(c in label for c in chosen)]
    )
    if chosen:
        return
    page = _HEAD.format(machine=timing.machine()) + "".join(map(_line, rows, rows.values()))
    (ROOT / "docs/environment-table.md").write_text(page)

    def ratios(*parts: str) -> list[float]:
        return [r["ratio"] for k, r in rows.items() if "ratio" in r and any(p in k for p in parts)]

    timing.verdict("Least on spring and positional", min(ratios(" spring", " positional")), 40, "×")
    timing.verdict(
        "MJX and Playground, geometric mean",
        statistics.geometric_mean(ratios(" mjx", "playground/")),
        25,
        "×",
    )
    timing.verdict(
        "Generalized, geometric mean", statistics.geometric_mean(ratios(" generalized")), 8, "×"
    )
    timing.verdict("Least of all", min(ratios("")), 1, "×")
    timing.verdict(
        "Longest compilation",
        max(r.get("seconds", 0) for r in rows.values()),
        60,
        " s",
        at_most=True,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000, 20, 20)
    for each in sys.argv[1:]:
        print(json.dumps([each, measure(each)]), flush=True)
