"""Sets a run up: checks everything, and only then writes, compiles and restores."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxrl_gpu import loop
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.run import loggers, saved, settings, snapshot
from jaxrl_gpu.run.checkpoints import Checkpoint, Checkpoints
from jaxrl_gpu.run.config import Config, checked
from jaxrl_gpu.run.directory import Row, RunDirectory
from jaxrl_gpu.run.engine import Engine
from jaxrl_gpu.run.monitor import Monitor
from jaxrl_gpu.run.session import Callback, Session

_MOST_UPDATES_PER_ROW = 10_000
"""The device sums a row's values in float32, which many more terms would blur."""


@dataclass(frozen=True, repr=False)
class Result:
    """What `train` returns.

    Attributes:
        history: The rows of `metrics.jsonl`, those from before a resume included.
        steps: The steps really taken.
        path: How the environments were stepped: as a kernel or through XLA, and why.
    """

    policy: Policy
    history: list[Row]
    steps: int
    run_dir: Path | None
    path: str

    def __repr__(self) -> str:
        return f"Result({self.policy}, {self.steps:,} steps, {self.path}, run_dir={self.run_dir})"


def launch(
    config: Config,
    started: float,
    resume: bool = False,
    callback: Callback | None = None,
    monitor: Monitor | None = None,
    config_file: Path | None = None,
) -> Result:
    """Trains. `started` is the reading of `time.monotonic` from which seconds count."""
    config, monitor = checked(config), monitor or Monitor()
    loop.check_settings(config.agent)
    directory = None if config.run_dir is None else RunDirectory(config.run_dir)
    before = directory.read_settings() if directory and resume else None
    if directory:
        directory.check_writable(fresh=not resume)

    monitor.stage("Building the environment")
    task = settings.make_task(config)
    config, num_updates = _resolved(settings.describe_task(config, task), before)
    monitor.stage("Tracing the environment")
    engine = Engine(config, task, num_updates)
    record = settings.record(config, engine.spec, config_file)
    if before:
        settings.check_resumable(before, record, config.agent)
        if config_file is None:
            record |= {name: before[name] for name in ("config_file", "project")}

    with contextlib.ExitStack() as stack:
        checkpoints = Checkpoints(directory.path, config.keep_checkpoints) if directory else None
        if directory and resume:  # what it holds must not change while it is read
            stack.enter_context(directory.locked())
        checkpoint = checkpoints.newest() if checkpoints and resume else None
        step = _check_budget(config, checkpoint)
        weights = None
        if config.init_from is not None and checkpoint is None:
            weights = saved.weights_for(config.init_from, config.agent, engine.spec)

        history: list[Row] = []
        sinks: list[Callable[[Row], Any]] = [history.append, monitor.log]
        if directory and checkpoints:
            if not resume:
                stack.enter_context(directory.locked())
                directory.check_fresh()
            directory.write_settings(record)
            checkpoints.clear_after(step)
            history += directory.keep_rows(step)
            board = loggers.Guarded(
                "TensorBoard", functools.partial(loggers.TensorBoard, directory.path, step)
            )
            stack.callback(board.close)
            sinks += [lambda row: directory.append_rows([row]), board.log]

        monitor.stage("Compiling the environment's kernel")
        path = engine.path
        if directory:
            directory.write_settings(record | {"path": path})
        monitor.stage("Compiling the training step")
        state, totals = engine.start(), engine.no_totals()
        if checkpoint is not None:
            monitor.stage("Restoring the checkpoint")
            state, totals = snapshot.restore(checkpoint, state, totals)
            started -= checkpoint.progress["seconds"]
        elif weights is not None:
            agent = config.agent.transfer(state.agent, weights)
            state = state._replace(agent=jax.device_put(agent, may_alias=False))

        session = Session(
            config, engine, state, totals, checkpoints, started, sinks, monitor, callback
        )
        del state  # the session owns it now
        monitor.begin(config, path, session.step, session.total)
        session.run()
    run_dir = directory.path if directory else None
    return Result(engine.policy(session.state), history, session.step, run_dir, path)


def _resolved(config: Config, before: settings.Record | None) -> tuple[Config, int]:
    """`config` with its intervals decided, and the number of updates that its budget buys."""
    per_update = config.num_envs * config.agent.rollout_length
    updates = -(-config.total_steps // per_update)
    if updates >= 2**31:
        raise UsageError(
            f"total_steps ({config.total_steps:,}) takes {updates:,} updates, and 2**31 - 1 is the "
            "most. Lower it, or raise num_envs or rollout_length."
        )
    per_row = min(-(-updates // 100), _MOST_UPDATES_PER_ROW)
    rows_per_evaluation = max(updates // per_row // 10, 1)
    defaults = (
        before["config"]
        if before
        else {
            "log_every": per_row * per_update,
            "eval_every": rows_per_evaluation * per_row * per_update,
        }
    )
    unset = [name for name in ("log_every", "eval_every") if getattr(config, name) is None]
    return config.replace(**{name: defaults[name] for name in unset}), updates


def _check_budget(config: Config, checkpoint: Checkpoint | None) -> int:
    """The step that the run starts from."""
    step = checkpoint.progress["step"] if checkpoint else 0
    if config.total_steps <= step - config.num_envs * config.agent.rollout_length:
        raise UsageError(
            f"total_steps is {config.total_steps:,}, but the run has already taken {step:,} steps. "
            "It counts from the start of the run, so raise it."
        )
    return step
