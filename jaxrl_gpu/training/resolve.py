"""Checks and builds all that a run needs. It compiles nothing and writes nothing."""

import dataclasses
import functools
import warnings
from typing import NamedTuple

import jax

from jaxrl_gpu.agents import Agent, Spec, parts
from jaxrl_gpu.config import Config, checked, evaluates_apart, make_evaluation_task, make_task
from jaxrl_gpu.core import loop, population
from jaxrl_gpu.core.curriculum import check_curriculum
from jaxrl_gpu.core.evaluation import as_trained
from jaxrl_gpu.engines import devices
from jaxrl_gpu.engines.base import Engine
from jaxrl_gpu.engines.compiled import CompiledEngine
from jaxrl_gpu.engines.host import HostEngine
from jaxrl_gpu.envs.adjustable import never_read, values_of
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.episodes import Episodes
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.envs.registry import recipe
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.storage import loading
from jaxrl_gpu.storage.checkpoints.store import Checkpoints
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.storage.record import resuming, trust
from jaxrl_gpu.storage.record.run_record import RunRecord
from jaxrl_gpu.training import loggers
from jaxrl_gpu.training.progress import Monitor
from jaxrl_gpu.training.request import Request
from jaxrl_gpu.training.teaching import with_teacher

_MOST_UPDATES_PER_ROW = 10_000
"""The device sums a row's values in float32, which many more terms would blur."""


class Launch(NamedTuple):
    """A run that is ready to train.

    Attributes:
        before: The settings that it had, if it is resumed.
        is_own: All code that its settings name was chosen by the user, and not by a foreign record.
    """

    engine: Engine
    settings: RunRecord
    directory: RunDirectory | None
    before: RunRecord | None
    is_own: bool


def launch(request: Request, monitor: Monitor) -> Launch:
    config = checked(request.config)
    loop.check_settings(config.agent)
    loggers.check(config)
    devices.provide(config.num_devices or 1)
    devices.start()
    with devices.failing_together():
        return _prepare(request._replace(config=config), monitor)


def _prepare(request: Request, monitor: Monitor) -> Launch:
    config, config_file, is_own = request.config, request.config_file, True
    directory = None if config.run_dir is None else RunDirectory(config.run_dir)
    before = directory.read_record() if directory and request.resume else None
    if before:
        before.require_run()
    if directory and devices.is_leader():
        directory.check_writable(fresh=not request.resume)

    saved_once = directory and before and Checkpoints(directory.path).steps()
    config = config.replace(agent=with_teacher(config.agent, before if saved_once else None))
    task, engine = build(config, before, monitor)
    settings = RunRecord.of(engine.config, engine.spec, task, config_file)
    settings.record |= request.overrides._asdict()
    if config.eval_env is not None:
        settings.note_evaluation(engine.eval_task)
    if directory and before:
        resuming.check_resumable(before, settings, config.agent)
        settings.keep_commits(before)
        if changed := "; ".join(resuming.changes_to("environment", before.record, settings.record)):
            warnings.warn(f"The run goes on in a changed environment: {changed}.", stacklevel=2)
        if config_file is None:
            settings.keep_source(before)
            is_own = trust.is_own(directory.path, before.naming_code)
    return Launch(engine, settings, directory, before, is_own)


def build(
    config: Config, before: RunRecord | None, monitor: Monitor
) -> tuple[Task | HostTask, Engine]:
    monitor.stage("Building the environment")
    task, trained = loading.task_again(config, before) if before else make_task(config), before
    if before is None and config.init_from is not None:
        trained = loading.locate(config.init_from)[0].read_record()
        task = as_trained(trained.spec, task)
    config, num_updates = _resolved(_describing(config, task), before)
    config = _with_actor_keys(_with_stagger(config, task), task, trained)
    values = values_of(task.env) if isinstance(task, Task) else {}
    config = config.replace(sweep=population.checked_sweep(config.sweep, config.agent, values))
    config, eval_task = _with_evaluation(config, task)
    if trained is not None and eval_task is not task:
        eval_task = as_trained(trained.spec, eval_task)
    monitor.stage("Tracing the environment")
    _check_adjustments(config, task)
    engine: Engine
    if isinstance(task, HostTask) or config.env_device is not None:
        engine = HostEngine(config, task, eval_task, num_updates)
    else:
        engine = CompiledEngine(config, task, eval_task, num_updates)
    _warn_of_older_inputs(config.agent, engine.spec, task)
    return task, engine


def _warn_of_older_inputs(agent: Agent, spec: Spec, task: Task | HostTask) -> None:
    """Weights of formats 1 and 2 must act as they did, so they go on reading what they learned by."""
    if spec.older_inputs and isinstance(task, HostTask) and task.bare is not None:
        warnings.warn(
            f"These weights were trained to ignore the action mask of {task.name}, and still do. "
            "An agent that is trained afresh would obey it.",
            stacklevel=2,
        )
    if spec.older_inputs and isinstance(agent, parts.ActorCritic):
        public = agent.actor_inputs(dataclasses.replace(spec, older_inputs=False))
        if read := [name for name in agent.actor_inputs(spec) if name not in public]:
            warnings.warn(
                f"These weights were trained to read the privileged {', '.join(read)}, and still "
                "do. An actor that is trained afresh would not.",
                stacklevel=2,
            )


def _with_evaluation(config: Config, task: Task | HostTask) -> tuple[Config, Task | HostTask]:
    """The task to evaluate on, and `config` with it spelled as the data that builds it again."""
    if not evaluates_apart(config):
        return config, task
    try:
        other = make_evaluation_task(config)
    except UsageError as error:
        raise UsageError(f"The environment for evaluation cannot be built. {error}") from error
    if isinstance(config.eval_env, Task | HostTask):
        source, options = recipe(other)
        options |= {"episode_length": other.episode_length}
        config = config.replace(eval_env=source, eval_env_options=options)
    return config, other


def _check_adjustments(config: Config, task: Task | HostTask) -> None:
    """That a curriculum works, and that what it or a sweep changes is read."""
    unread = Episodes.of(task).traced.unread if isinstance(task, Task) else []
    if swept := [name for name in unread if f"env.{name}" in config.sweep]:
        raise UsageError(f"{task.name} {never_read(swept)}")
    if config.curriculum is not None:
        curriculum_state = loop.init_curriculum(task) if isinstance(task, Task) else None
        curriculum_state = check_curriculum(config.curriculum, curriculum_state)
        assert isinstance(task, Task)
        # A mistake in it then shows before anything is compiled or written.
        metrics = Episodes.of(task).traced.outcome.metrics or ()
        sums = dict.fromkeys([*metrics, "return", "length"], curriculum_state.progress)
        follow = functools.partial(
            curriculum_state.update, config.curriculum, num_envs=config.num_envs
        )
        jax.eval_shape(follow, curriculum_state.progress, sums, curriculum_state.progress)
        if unread:
            warnings.warn(f"{task.name} {never_read(unread)}", stacklevel=2)


def _describing(config: Config, task: Task | HostTask) -> Config:
    """`config` with the environment spelled as the data that builds it again."""
    built = task.num_envs if isinstance(task, HostTask) else None
    only_one = built and config.eval_env is None
    source, options = recipe(task)
    return config.replace(
        num_envs=config.num_envs or built or (8 if isinstance(task, HostTask) else 1024),
        eval_every=0 if only_one and config.eval_every is None else config.eval_every,
        env=source,
        env_options=options,
        episode_length=task.episode_length,
        action_repeat=task.action_repeat,
        fuse=task.fuse,
    )


def _with_stagger(config: Config, task: Task | HostTask) -> Config:
    """Episodes that begin together and outlast a rollout would show it one phase of the task alone.

    A replay buffer holds every phase anyway.
    """
    if config.stagger is not None:
        return config
    limit = task.time_limit if isinstance(task, HostTask) else task.episode_length
    outlasts = (limit or 0) > config.agent.rollout_length * task.action_repeat
    possible = isinstance(task, Task) or task.can_stagger
    return config.replace(
        stagger=outlasts and possible and not isinstance(config.agent, parts.OffPolicy)
    )


def _with_actor_keys(config: Config, task: Task | HostTask, trained: RunRecord | None) -> Config:
    """Records the simulator's own `actor_keys`, unless the run has weights that read other ones."""
    keys = task.actor_keys if isinstance(task, HostTask) else None
    if keys is None or getattr(config.agent, "actor_keys", ()) is not None:
        return config
    if trained is not None and trained.config["agent"].get("actor_keys") is None:
        return config
    return config.replace(agent=config.agent.replace(actor_keys=keys))


def _resolved(config: Config, before: RunRecord | None) -> tuple[Config, int]:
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
