"""`ant_ppo.py` from process start, for seeds 0 to 2, with cold caches and with warm ones."""

from __future__ import annotations

import tempfile
from pathlib import Path
from statistics import median

import jaxrl_gpu as jrl
from benchmarks import runs, stock_brax
from benchmarks.timing import verdict


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = [], []
        for seed in range(3):
            # A row for every update shows when the first one ended.
            flags, cache = ("--seed", seed, "--log-every", 1), Path(folder, f"cache{seed}")
            cold.append(runs.train(folder, "ant_ppo", *flags, cache=cache))
            warm.append(runs.train(folder, "ant_ppo", *flags, cache=cache))
        for name, group, first, reached in (("cold", cold, 20, 35), ("warm", warm, 8, 25)):
            seconds = median(run.rows[0]["seconds"] for run in group)
            verdict(f"Start to first update, {name}", seconds, first, " s", at_most=True)
            seconds = median(run.seconds_to(6000) for run in group)
            verdict(f"Start to a return of 6,000, {name}", seconds, reached, " s", at_most=True)
        returns = [round(run.final_return) for run in cold]
        verdict(f"Final return {returns}", median(returns), 6500)
        verdict("Whole run, cold", median(run.seconds for run in cold), 90, " s", at_most=True)
        verdict("Peak memory", max(run.peak_gb for run in cold), 1, " GB", at_most=True)
        stock = stock_brax.mean_return(jrl.load_policy(cold[0].path))
        gap = 100 * abs(stock / returns[0] - 1)
        verdict(f"Seed 0 in stock Brax scores {stock:,.0f}, a gap of", gap, 10, "%", at_most=True)
