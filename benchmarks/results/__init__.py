"""The bundled configs' returns. Trains those without a current record, and writes docs/results.md.

    python -m benchmarks results [CONFIG ...] [--seeds N ...] [--page-only] [FLAGS FOR train.py]

After an interrupt, the same command resumes. With flags for `train.py`, results are only printed.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from statistics import median

from benchmarks import runs
from benchmarks.results import page, records
from benchmarks.results.goals import GOALS
from benchmarks.timing import verdict
from jaxrl_gpu import __version__
from jaxrl_gpu.errors import choose

_FIRST_SEED, _SEEDS = 3, 3
"""Lower seeds are reserved for tuning."""


def main(*arguments: str) -> None:
    given = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    parser = argparse.ArgumentParser("python -m benchmarks results", allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--page-only", action="store_true")
    own, flags = parser.parse_known_args(arguments[len(given) :])
    names = [choose("config", name, GOALS) for name in given] or GOALS
    for name in [] if own.page_only else names:
        seeds = own.seeds or _seeds(name)
        done = [_trial(name, seed, flags) if flags else _kept(name, seed) for seed in seeds]
        _judge(name, done)
    if not flags:
        page.write()


def _seeds(name: str) -> list[int]:
    """The recorded seeds, followed by new ones up to three in all."""
    kept = [seed for seed in records.read(name) if seed >= _FIRST_SEED]
    after = max(kept, default=_FIRST_SEED - 1) + 1
    return [*kept, *range(after, after + _SEEDS - len(kept))]


def _trial(name: str, seed: int, flags: list[str]) -> records.Record:
    with tempfile.TemporaryDirectory() as folder:
        return records.of(name, seed, runs.train(folder, name, "--seed", seed, *flags))


def _kept(name: str, seed: int) -> records.Record:
    if (record := records.read(name).get(seed)) is None or record.version != __version__:
        digest = records.digest(name)  # now, since the config may be edited while it trains
        run_dir = runs.ROOT / f"runs/results/{name}-{digest}-{__version__}-{seed}"
        with tempfile.TemporaryDirectory() as folder:
            run = runs.train(folder, name, "--seed", seed, run_dir=run_dir)
        records.add(name, record := records.of(name, seed, run)._replace(config=digest))
        page.write()
    return record


def _judge(name: str, done: list[records.Record]) -> None:
    goal, scores = GOALS[name], [record.score for record in done]
    label = f"{name}, {done[0].steps[-1]:,} steps [{', '.join(f'{s:.4g}' for s in scores)}]"
    verdict(label, goal.over_seeds(scores), goal.score)
    if goal.minutes is not None:
        minutes = median(record.seconds for record in done) / 60
        verdict("  whole run", minutes, goal.minutes, " min", at_most=True)
