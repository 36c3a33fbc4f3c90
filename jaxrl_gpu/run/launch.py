"""Sets a run up: checks everything, and only then writes, compiles and restores."""

from __future__ import annotations

import contextlib
import json
import warnings
from pathlib import Path
from typing import Any

import jax

from jaxrl_gpu import devices, loop
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.run import loggers, population, saved, settings, snapshot
from jaxrl_gpu.run.checkpoints import Checkpoint, Checkpoints
from jaxrl_gpu.run.collector import Collector
from jaxrl_gpu.run.config import Config, checked
from jaxrl_gpu.run.directory import RunDirectory
from jaxrl_gpu.run.engine import Engine, FusedEngine
from jaxrl_gpu.run.monitor import Monitor
from jaxrl_gpu.run.result import Result, result_of
from jaxrl_gpu.run.session import Callback, Session

_MOST_UPDATES_PER_ROW = 10_000
"""The device sums a row's values in float32, which many more terms would blur."""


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
    config = config.replace(sweep=population.checked_sweep(config.sweep, config.agent))
    loggers.check(config)
    devices.provide(config.num_devices or 1)
    directory = None if config.run_dir is None else RunDirectory(config.run_dir)
    before = directory.read_settings() if directory and resume else None
    own = directory if devices.is_leader() else None
    if own:
        own.check_writable(fresh=not resume)

    task, engine = build(config, before, monitor)
    config, record = engine.config, settings.record(engine.config, engine.spec, config_file)
    if before:
        settings.check_resumable(before, record, config.agent)
        if config_file is None:
            record |= {name: before[name] for name in ("config_file", "project")}
        elif changed := settings.changes(before, record):  # perhaps only a flag was forgotten
            warnings.warn(
                f"The run goes on with other settings: {'; '.join(changed)}.", stacklevel=2
            )

    with contextlib.ExitStack() as stack:
        stack.callback(engine.close)
        stack.enter_context(engine.budget.explaining())
        checkpoints = Checkpoints(directory.path, config.keep_checkpoints) if directory else None
        if own and resume:  # what it holds must not change while it is read
            stack.enter_context(own.locked())
        checkpoint = _newest(checkpoints) if checkpoints and resume else None
        step = _check_budget(config, checkpoint)
        weights = None
        if config.init_from is not None and checkpoint is None:
            weights = saved.weights_for(config, engine.spec)

        log = stack.enter_context(loggers.Log(monitor))
        if own and checkpoints:
            if not resume:
                stack.enter_context(own.locked())
                own.check_fresh()
                own.write_settings(record)
            checkpoints.clear_after(step)
            log.write_to(own, step, config, record)

        monitor.stage("Compiling and checking the environment's kernel")
        path = engine.path
        monitor.stage("Compiling the training step")
        state, totals = engine.start(step), engine.no_totals()
        if checkpoint is not None:
            monitor.stage("Restoring the checkpoint")
            state, totals = snapshot.restore(checkpoint, state, totals, engine.restorable)
            started -= checkpoint.progress["seconds"]
        elif weights is not None:
            state = engine.transfer(state, weights)
        if own:  # only now is it certain that a resumed run accepts them
            own.write_settings(record | {"path": path})

        session = Session(engine, state, totals, step, checkpoints, started, log, callback)
        del state  # the session owns it now
        monitor.begin(config, path, session.step, session.total)
        session.run()
        result = result_of(session, path, directory.path if directory else None)
    if own and config.report:
        from jaxrl_gpu.report import write_final_report

        monitor.stage("Writing the report")
        write_final_report(own.path, result.policy, task)
    return result


def build(config: Config, before: settings.Record | None, monitor: Monitor) -> tuple[Any, Engine]:
    monitor.stage("Building the environment")
    task = settings.make_task(config)
    config, num_updates = _resolved(settings.describe_task(config, task), before)
    monitor.stage("Tracing the environment")
    if isinstance(task, HostTask) or config.env_device is not None:
        return task, Collector(config, task, num_updates)
    used = devices.for_training(config.num_devices, config.num_envs)
    return task, FusedEngine(config, task, num_updates, used)


def _newest(checkpoints: Checkpoints) -> Checkpoint | None:
    """The leader reads every file to choose, and the other processes take its word."""
    found = checkpoints.newest() if devices.is_leader() else None
    if jax.process_count() == 1:
        return found
    name = json.loads(devices.from_leader(json.dumps(found and found.path.name)))
    return name and Checkpoint(checkpoints.path / name)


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
