"""`resolve`: from a config to a frozen run with nothing left undecided."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxrl_gpu.agents import Agent, Spec, parts
from jaxrl_gpu.config import Config, checked, make_evaluation_task, make_task
from jaxrl_gpu.core import loop, population
from jaxrl_gpu.core.curriculum import check_curriculum
from jaxrl_gpu.core.evaluation import as_trained, task_for_policy
from jaxrl_gpu.engines import devices, programs
from jaxrl_gpu.engines.base import Announce, Engine, Plan, diagnosing_agent, naming_action_space
from jaxrl_gpu.engines.budget import MemoryBudget
from jaxrl_gpu.engines.compiled import CompiledEngine
from jaxrl_gpu.engines.environments import Envs, for_episodes, vectorize
from jaxrl_gpu.engines.host import HostEngine, check_host_settings
from jaxrl_gpu.envs.adjustable import never_read
from jaxrl_gpu.envs.episodes import Episodes
from jaxrl_gpu.envs.host.base import AnyTask, HostTask
from jaxrl_gpu.envs.registry import recipe
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.storage import loading
from jaxrl_gpu.storage.checkpoints.store import Checkpoints
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.storage.record.run_record import RunRecord
from jaxrl_gpu.storage.record.settings import check_resumable, merge
from jaxrl_gpu.storage.teachers import with_teacher
from jaxrl_gpu.support import diagnostics
from jaxrl_gpu.training import loggers

_MAX_UPDATES_PER_ROW = 10_000
"""The device sums a row's metrics in float32, which loses precision over many more terms."""


@dataclass(frozen=True, kw_only=True)
class Run(Plan):
    """A run that is ready to train: its engine's plan, where it starts from, and where it is saved."""

    engine_type: type[Engine]
    """The kind of training loop."""
    initial_weights: object | None
    """The agent's state in `init_from`, unless a checkpoint supersedes it."""
    directory: RunDirectory | None
    record: RunRecord
    """What `config.json` will hold."""
    previous: RunRecord | None
    """The record so far, if the run is resumed."""
    is_own: bool
    """The user chose all the code that `record` names, so a later resume may import it."""


def resolve(
    config: Config | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    resume: bool = False,
    trust: bool = False,
    config_file: Path | None = None,
    announce: Announce = lambda text: None,
) -> Run:
    """Checks the settings, builds the environments and fills in every default.

    Nothing is compiled or written, so bad input fails here, early and with nothing lost.

    Args:
        config: A config, or some of its settings by name.
        overrides: Settings from flags or keyword arguments, which take precedence.
        resume: Continue the run in `run_dir`, whose record supplies what is not given.
        trust: Let that record import code from outside the user's project.
        config_file: The file that defined `config`.
    """
    given, overrides = vars(config) if isinstance(config, Config) else config, overrides or {}
    run_dir = overrides.get("run_dir", given.get("run_dir"))
    directory = None if run_dir is None else RunDirectory(run_dir)
    previous = directory.read_run_record() if directory and resume else None
    merged, overridden = merge(given, overrides, previous, trust)
    config = checked(merged.replace(run_dir=run_dir))
    loop.check_settings(config.agent)
    loggers.check(config)
    devices.start(config.num_devices or 1)

    with devices.failing_together():
        if directory and devices.is_leader():
            directory.check_writable(fresh=not resume)
        has_checkpoint = bool(directory and resume and Checkpoints(directory.path).steps())
        agent = with_teacher(config.agent, previous if has_checkpoint else None)

        announce("Building the environment")
        task, trained = _make_task(config, previous)
        config = _with_defaults(config.replace(agent=agent), task, previous, trained)
        config, eval_task = _make_evaluation_task(config, task)

        announce("Tracing the environment")
        engine: type[Engine] = CompiledEngine
        if task.on_host or config.env_device is not None:
            engine = HostEngine
            check_host_settings(config, task, eval_task)
            used = jax.local_devices()[:1]
        else:
            used = devices.for_training(config.num_devices, config.num_envs)
        envs = vectorize(task, config.num_envs // len(used))
        spec = programs.spec_on(envs, _num_updates(config), num_devices=len(used))
        eval_task = task_for_policy(spec, eval_task)

        for_episodes(eval_task, config.eval_episodes)  # which refuses what it cannot apply
        sweep = population.checked_sweep(config.sweep, config.agent, envs.values)
        config = config.replace(sweep=sweep)
        members = population.members_of(config.seed, config.num_seeds, sweep)
        _check_adjustable_values(config, envs)
        budget = _check_agent(config, spec, members, engine)
        _warn_of_older_inputs(config.agent, spec, task)

        record = RunRecord.of(config, spec, config_file, task, eval_task).with_entries(**overridden)
        is_own = previous is None or config_file is not None or previous.is_own()
        if previous:
            check_resumable(previous, record, config.agent)
            record = record.continuing(previous)
        starts_from_weights = config.init_from is not None and not has_checkpoint
        weights = loading.weights_for(config, spec) if starts_from_weights else None

    # As a new function, or a cached program would keep what it closed over in an earlier run.
    curriculum = config.curriculum and functools.partial(config.curriculum)
    return Run(
        config=config.replace(curriculum=curriculum),
        task=task,
        eval_task=eval_task,
        members=members,
        devices=used,
        spec=spec,
        engine_type=engine,
        budget=budget,
        initial_weights=weights,
        directory=directory,
        record=record,
        previous=previous,
        is_own=is_own,
    )


def _make_task(config: Config, previous: RunRecord | None) -> tuple[AnyTask, RunRecord | None]:
    """The task, and the record of the run whose weights it starts from, if any."""
    if previous is not None:
        return loading.remake_task(config, previous), previous
    task = make_task(config)
    if config.init_from is None:
        return task, None
    trained = loading.locate(config.init_from)[0].read_record()
    return as_trained(trained.spec, task), trained


def _with_defaults(
    config: Config, task: AnyTask, previous: RunRecord | None, trained: RunRecord | None
) -> Config:
    """Fills in the defaults, and spells the environment as the data that builds it again."""
    source, options = recipe(task)
    config = config.replace(
        env=source,
        env_options=options,
        episode_length=task.episode_length,
        action_repeat=task.action_repeat,
        fuse=task.fuse,
        num_envs=config.num_envs or task.num_envs or task.default_num_envs,
        agent=_with_actor_keys(config.agent, task, trained),
    )
    defaults = previous.config if previous else _default_intervals(config)
    defaults = defaults | {"stagger": _needs_stagger(config.agent, task)}
    if task.num_envs and config.eval_env is None:  # the user's one batch is needed for training
        defaults["eval_every"] = 0
    unset = [k for k in ("log_every", "eval_every", "stagger") if getattr(config, k) is None]
    return config.replace(**{name: defaults[name] for name in unset})


def _num_updates(config: Config) -> int:
    updates = -(-config.total_steps // config.steps_per_update)
    if updates >= 2**31:
        raise UsageError(
            f"total_steps ({config.total_steps:,}) takes {updates:,} updates, and 2**31 - 1 is the "
            "most. Lower it, or raise num_envs or rollout_length."
        )
    return updates


def _default_intervals(config: Config) -> dict[str, Any]:
    """About 100 rows of metrics, and an evaluation in every tenth."""
    updates = _num_updates(config)
    updates_per_row = min(math.ceil(updates / 100), _MAX_UPDATES_PER_ROW)
    rows_per_evaluation = max(updates // updates_per_row // 10, 1)
    log_every = updates_per_row * config.steps_per_update
    return {"log_every": log_every, "eval_every": rows_per_evaluation * log_every}


def _needs_stagger(agent: Agent, task: AnyTask) -> bool:
    """Synchronised episodes that outlast a rollout would fill it with one phase. A replay buffer has all."""
    outlasts_rollout = (task.time_limit or 0) > agent.rollout_length * task.action_repeat
    return outlasts_rollout and task.can_stagger and not agent.off_policy


def _with_actor_keys(agent: Agent, task: AnyTask, trained: RunRecord | None) -> Agent:
    """Adopts the simulator's own `actor_keys`, unless the weights were trained on other entries."""
    read_all = trained is not None and trained.config["agent"].get("actor_keys") is None
    if task.actor_keys is None or read_all:
        return agent
    return agent.with_default_actor_keys(task.actor_keys)


def _make_evaluation_task(config: Config, task: AnyTask) -> tuple[Config, AnyTask]:
    """The task to evaluate on, and `config` with it spelled as the data that builds it again."""
    if config.eval_env is None and not config.eval_env_options:
        return config, task
    try:
        eval_task = make_evaluation_task(config)
    except UsageError as error:
        raise UsageError(f"The environment for evaluation cannot be built. {error}") from error
    if isinstance(config.eval_env, AnyTask):
        source, options = recipe(eval_task)
        options |= {"episode_length": eval_task.episode_length}
        config = config.replace(eval_env=source, eval_env_options=options)
    return config, eval_task


def _check_adjustable_values(config: Config, envs: Envs) -> None:
    """Checks that the curriculum can be traced, and that what it or a sweep changes is read."""
    state = loop.init_curriculum(envs.values)
    if config.curriculum is not None:
        check_curriculum(config.curriculum, state)
    if state is None:
        return
    traced = Episodes.of(envs.env).traced  # type: ignore[arg-type]
    if swept := [name for name in traced.unread if population.OF_ENV + name in config.sweep]:
        raise UsageError(f"{envs.env.name} {never_read(swept)}")
    if config.curriculum is not None:
        scalar = state.progress
        sums = dict.fromkeys([*(traced.outcome.metrics or ()), "return", "length"], scalar)
        update = functools.partial(state.update, config.curriculum, num_envs=config.num_envs)
        jax.eval_shape(update, progress=scalar, sums=sums, count=scalar)
        if traced.unread:
            warnings.warn(f"{envs.env.name} {never_read(traced.unread)}", stacklevel=2)


def _check_agent(
    config: Config, spec: Spec, members: list[population.Member], engine: type[Engine]
) -> MemoryBudget:
    """Checks the hyperparameters at each point of the sweep, and that the run fits in memory."""
    with naming_action_space(config.agent, spec):
        for member in members[:: config.num_seeds]:
            config.agent.replace(**member.agent_settings).check(spec)
    saves_replay = config.save_replay and config.run_dir is not None
    with (
        diagnosing_agent(config.agent, spec, engine.in_one_program),
        diagnostics.explained("The agent's network"),
    ):
        budget = MemoryBudget(config.agent, spec, members=len(members), saves_replay=saves_replay)
    budget.check()
    return budget


def _warn_of_older_inputs(agent: Agent, spec: Spec, task: AnyTask) -> None:
    """Weights of formats 1 and 2 must act as they did, so they keep the inputs that they had."""
    if not spec.older_inputs:
        return
    if isinstance(task, HostTask) and task.bare is not None:
        warnings.warn(
            f"These weights were trained to ignore the action mask of {task.name}, and still do. "
            "An agent that is trained from scratch would obey it.",
            stacklevel=2,
        )
    if isinstance(agent, parts.ActorCritic):
        public = agent.actor_inputs(dataclasses.replace(spec, older_inputs=False))
        if read := [name for name in agent.actor_inputs(spec) if name not in public]:
            warnings.warn(
                f"These weights were trained to read the privileged {', '.join(read)}, and still "
                "do. An actor that is trained from scratch would not.",
                stacklevel=2,
            )
