"""Turns the sums that the device keeps into rows of `metrics.jsonl`."""

import math

import jax
import numpy as np

from jaxrl_gpu.agents.base import ACTIVE
from jaxrl_gpu.core.evaluation import Evaluation
from jaxrl_gpu.core.loop import Totals
from jaxrl_gpu.core.population import MetricsRow
from jaxrl_gpu.envs.adjustable import Values


def training_row(totals: Totals) -> MetricsRow:
    totals = jax.device_get(totals)
    episodes, updates = int(totals.episodes), int(totals.updates)
    row: MetricsRow = {"train/episodes": episodes, "train/diverged": int(totals.diverged)}
    if episodes:
        row |= {f"train/{name}": float(total) / episodes for name, total in totals.episode.items()}
    learner = dict(totals.learner)
    if active := float(learner.pop(ACTIVE, updates)):
        row |= {f"learn/{name}": float(total) / active for name, total in learner.items()}
    return _finite(row)


def values_row(values: Values) -> MetricsRow:
    """An array has a column for each element."""
    row: MetricsRow = {}
    for name, value in values.items():
        for index, number in np.ndenumerate(value):
            row["/".join(["env", name, *map(str, index)])] = float(str(number))  # 0.1 stays 0.1
    return _finite(row)


def evaluation_row(evaluation: Evaluation) -> MetricsRow:
    """An episode that diverged counts too, or a policy would gain by breaking the physics."""
    columns = {"return": evaluation.returns, "length": evaluation.lengths}
    columns |= {f"metrics/{name}": values for name, values in evaluation.metrics.items()}
    row: MetricsRow = {"eval/diverged": int((~np.asarray(evaluation.valid)).sum())}
    row |= {f"eval/{name}": float(np.asarray(v, float).mean()) for name, v in columns.items()}
    row["eval/return_std"] = float(np.asarray(evaluation.returns, float).std())
    return _finite(row)


def _finite(row: MetricsRow) -> MetricsRow:
    """Drops non-finite values, which JSON cannot hold."""
    return {name: value for name, value in row.items() if math.isfinite(value)}
