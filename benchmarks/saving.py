"""The cost of checkpoints at the default interval, for ant_sac with a full buffer of a million."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

import jax

from benchmarks import timing
from jaxrl_gpu.storage import config_files
from jaxrl_gpu.storage.checkpoints import snapshot
from jaxrl_gpu.storage.checkpoints.store import Checkpoints, Progress
from jaxrl_gpu.training.session import SAVE_SECONDS, SAVE_SHARE


def main() -> None:
    engine = timing.engine_of(config_files.load_config("ant_sac"))
    state, totals, seconds = engine.start(0), engine.zero_totals(), []
    # Orbax would skip writing blocks of zeros.
    state = state._replace(memory=jax.tree.map(lambda a: a + 1 if a.ndim > 1 else a, state.memory))
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        for step in range(timing.ROUNDS):
            progress = Progress(step, seconds=0, score=None, best_member=0, failed=[])
            checkpoints.save(snapshot.items(state, totals, True, True), progress)
            started = time.perf_counter()
            checkpoints.wait()
            seconds.append(max(checkpoints.seconds, time.perf_counter() - started))
    each = statistics.median(seconds)
    share = 100 * each / max(SAVE_SECONDS, each / SAVE_SHARE)
    timing.verdict(
        f"A save takes {each:.2f} s. If training stood still for it all",
        share,
        3,
        "%",
        at_most=True,
    )
