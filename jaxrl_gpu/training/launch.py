"""Checks and builds all that a run needs. It compiles nothing and writes nothing."""

import warnings
from pathlib import Path
from typing import NamedTuple

import jax

from jaxrl_gpu import devices, loop, population
from jaxrl_gpu.config import Config, checked, evaluates_apart, make_evaluation_task, make_task
from jaxrl_gpu.curriculum import checked_course
from jaxrl_gpu.engines.base import Engine
from jaxrl_gpu.engines.collector import Collector
from jaxrl_gpu.engines.fused import FusedEngine
from jaxrl_gpu.envs.adjustable import never_read, values_of
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.episodes import Episodes
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.envs.purity import impurities
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.storage import resuming, saved
from jaxrl_gpu.storage.checkpoints import Checkpoints
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.storage.settings import Settings
from jaxrl_gpu.training import loggers
from jaxrl_gpu.training.monitor import Monitor
from jaxrl_gpu.training.teaching import with_teacher

_MOST_UPDATES_PER_ROW = 10_000
"""The device sums a row's values in float32, which many more terms would blur."""


class Launch(NamedTuple):
    engine: Engine
    settings: Settings
    directory: RunDirectory | None
    resume: bool


def launch(config: Config, resume: bool, monitor: Monitor, config_file: Path | None) -> Launch:
    config = checked(config)
    loop.check_settings(config.agent)
    loggers.check(config)
    devices.provide(config.num_devices or 1)
    devices.start()
    with devices.failing_together():
        return _prepare(config, resume, monitor, config_file)


def _prepare(config: Config, resume: bool, monitor: Monitor, config_file: Path | None) -> Launch:
    directory = None if config.run_dir is None else RunDirectory(config.run_dir)
    before = directory.read_settings() if directory and resume else None
    if before:
        before.require_run()
    if directory and devices.is_leader():
        directory.check_writable(fresh=not resume)

    saved_once = directory and before and Checkpoints(directory.path).steps()
    config = config.replace(agent=with_teacher(config.agent, before if saved_once else None))
    task, engine = build(config, before, monitor)
    settings = Settings.of(engine.config, engine.spec, task, config_file)
    if before:
        resuming.check_resumable(before, settings, config.agent)
        settings.keep_commits(before)
        if changed := "; ".join(resuming.changed_environment(before, settings)):
            warnings.warn(f"The run goes on in a changed environment: {changed}.", stacklevel=2)
        if config_file is None:
            settings.keep_source(before)
        elif changed := "; ".join(resuming.changed_settings(before, settings)):  # a flag forgotten?
            warnings.warn(f"The run goes on with other settings: {changed}.", stacklevel=2)
    return Launch(engine, settings, directory, resume)


def build(
    config: Config, before: Settings | None, monitor: Monitor
) -> tuple[Task | HostTask, Engine]:
    monitor.stage("Building the environment")
    task = saved.task_again(config, before) if before else make_task(config)
    config, num_updates = _resolved(_describing(config, task), before)
    config = _hiding_teacher(config, task, before)
    values = values_of(task.env) if isinstance(task, Task) else {}
    config = config.replace(sweep=population.checked_sweep(config.sweep, config.agent, values))
    config, eval_task = _with_evaluation(config, task)
    monitor.stage("Tracing the environment")
    _check_adjustments(config, task)
    for complaint in impurities(task.env) if isinstance(task, Task) else ():
        warnings.warn(f"{task.name} {complaint}", stacklevel=2)
    if isinstance(task, HostTask) or config.env_device is not None:
        return task, Collector(config, task, eval_task, num_updates)
    return task, FusedEngine(config, task, eval_task, num_updates)


def _with_evaluation(config: Config, task: Task | HostTask) -> tuple[Config, Task | HostTask]:
    """The task to evaluate on, and `config` with it spelled as the data that builds it again."""
    if not evaluates_apart(config):
        return config, task
    try:
        other = make_evaluation_task(config)
    except UsageError as error:
        raise UsageError(f"The environment for evaluation cannot be built. {error}") from error
    if isinstance(config.eval_env, Task | HostTask):
        limit = {"episode_length": other.episode_length}
        config = config.replace(eval_env=other.source, eval_env_options={**other.options, **limit})
    return config, other


def _check_adjustments(config: Config, task: Task | HostTask) -> None:
    """That a curriculum works, and that what it or a sweep changes is read."""
    unread = Episodes.of(task).traced.unread if isinstance(task, Task) else []
    if swept := [name for name in unread if f"env.{name}" in config.sweep]:
        raise UsageError(f"{task.name} {never_read(swept)}")
    if config.curriculum is not None:
        course = loop.first_course(task) if isinstance(task, Task) else None
        course = checked_course(config.curriculum, course)
        # A mistake in it then shows before anything is compiled or written.
        jax.eval_shape(lambda now: now.following(config.curriculum, now.count), course)
        if unread:
            warnings.warn(f"{task.name} {never_read(unread)}", stacklevel=2)


def _describing(config: Config, task: Task | HostTask) -> Config:
    """`config` with the environment spelled as the data that builds it again."""
    built = task.num_envs if isinstance(task, HostTask) else None
    only_one = built and config.eval_env is None
    return config.replace(
        num_envs=config.num_envs or built or (8 if isinstance(task, HostTask) else 1024),
        eval_every=0 if only_one and config.eval_every is None else config.eval_every,
        env=task.source,
        env_options=dict(task.options),
        episode_length=task.episode_length,
        action_repeat=task.action_repeat,
        fuse=task.fuse,
    )


def _hiding_teacher(config: Config, task: Task | HostTask, before: Settings | None) -> Config:
    """Records the simulator's own `actor_keys`, unless the run has weights that read other ones."""
    keys = task.actor_keys if isinstance(task, HostTask) else None
    if keys is None or getattr(config.agent, "actor_keys", ()) is not None:
        return config
    if before is None and config.init_from is not None:
        directory, _ = saved.locate(config.init_from)
        before = directory.read_settings()
    if before is not None and before.config["agent"].get("actor_keys") is None:
        return config
    return config.replace(agent=config.agent.replace(actor_keys=keys))


def _resolved(config: Config, before: Settings | None) -> tuple[Config, int]:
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
    log_every = per_row * per_update
    usual = {"log_every": log_every, "eval_every": rows_per_evaluation * log_every}
    defaults = before.config if before else usual
    unset = [name for name in usual if getattr(config, name) is None]
    return config.replace(**{name: defaults[name] for name in unset}), updates
