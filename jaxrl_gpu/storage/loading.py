"""Reads policies and weights from a run directory, also while its run is training."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.agents.parts import ActorCritic
from jaxrl_gpu.config import Config, make_evaluation_task, make_task
from jaxrl_gpu.core.evaluation import as_trained, task_for_policy
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.core.population import checked_member
from jaxrl_gpu.engines import devices
from jaxrl_gpu.envs.host.base import AnyTask
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.storage.checkpoints import snapshot, store
from jaxrl_gpu.storage.checkpoints.store import ONLY_FOR_RESUMING, Checkpoint, Progress
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.storage.format import encoding
from jaxrl_gpu.storage.format.names import BUILT_IN
from jaxrl_gpu.storage.record.run_record import RunRecord, as_damage
from jaxrl_gpu.support.files import AnyPath, absolute
from jaxrl_gpu.support.trees import take

CheckpointName = int | str
_RETRIES = 100


def locate(path: AnyPath, which: CheckpointName = "newest") -> tuple[RunDirectory, CheckpointName]:
    """Accepts the folder of one checkpoint in place of its run directory."""
    path = absolute(path)
    numbered = path.parent.name == "checkpoints" and path.name.isdecimal()
    if numbered and not (path / "config.json").exists():
        return RunDirectory(path.parents[1]), int(path.name)
    return RunDirectory(path), which


def _open(run_dir: Path, which: CheckpointName) -> Checkpoint:
    checkpoints = store.Checkpoints(run_dir)
    if not (steps := checkpoints.steps()):
        raise UsageError(f"{run_dir} has no checkpoint yet.")
    name = choose("checkpoint", which, ["newest", "best", *map(str, steps)])
    if name.isdecimal():
        checkpoint = Checkpoint(checkpoints.path / name)
        checkpoint.verify(ONLY_FOR_RESUMING)
        return checkpoint
    found = checkpoints.best() if name == "best" else checkpoints.newest(ONLY_FOR_RESUMING)
    if found is None:
        raise UsageError(f"No checkpoint in {run_dir} was evaluated, so none is the best.")
    return found


def _shapes(agent: Agent, spec: Spec) -> object:
    return jax.eval_shape(lambda: agent.init(jax.random.key(0), spec)[0])


def _read_weights(
    run_dir: Path, which: CheckpointName, like: Any, size: int
) -> tuple[Progress, object]:
    """The state of `size` members. A live run may prune as this reads."""
    if size > 1:
        like = jax.tree.map(lambda a: jax.ShapeDtypeStruct((size, *a.shape), a.dtype), like)

    def attempt() -> tuple[Progress, object]:
        checkpoint = _open(run_dir, which)
        try:
            return checkpoint.progress, snapshot.read_agent(checkpoint, like, weights_only=True)
        except snapshot.ShapeMismatch as error:
            raise UsageError(
                f"The weights in {checkpoint.path} do not fit: {error}. The agent, its networks, "
                "the shapes of observations and actions, and config.json must be those of that run."
            ) from None

    for _ in range(_RETRIES):
        with contextlib.suppress(store.Pruned):
            return attempt()
    return attempt()


class Members(NamedTuple):
    """All of a run's members at one checkpoint."""

    record: RunRecord
    progress: Progress
    agent: Agent
    weights: object

    def policy(self, member: int) -> Policy:
        members = self.record.members
        state = take(self.weights, member) if len(members) > 1 else self.weights
        agent = self.agent.replace(**members[member].agent_settings)
        return Policy(agent, state, self.record.spec)


def load_members(
    run_dir: AnyPath, which: CheckpointName, trust: bool, agent: Agent | None
) -> Members:
    devices.start()
    directory, which = locate(run_dir, which)
    record = directory.read_record()
    agent = agent or record.acting_agent(trust)
    with as_damage(record.path) if type(agent) in BUILT_IN.values() else contextlib.nullcontext():
        like = _shapes(agent, record.spec)
    progress, weights = _read_weights(directory.path, which, like, len(record.members))
    return Members(record, progress, agent, weights)


def load_policy(
    run_dir: AnyPath,
    *,
    checkpoint: CheckpointName = "newest",
    member: int | None = None,
    trust: bool = False,
    agent: Agent | None = None,
) -> Policy:
    """The policy of a run, or one that `Policy.save` wrote. It builds no environment.

    Args:
        run_dir: The run directory.
        checkpoint: "newest", "best" by evaluation, or a step.
        member: The index of a member of a population. By default, the one with the best last evaluation.
        trust: Import the agent's class if it is not a built-in one, which runs its code.
        agent: The run's agent, in place of a recorded class that cannot be imported.
    """
    loaded = load_members(run_dir, checkpoint, trust, agent)
    if member is None:
        return loaded.policy(loaded.progress.best_member)
    size = len(loaded.record.members)
    return loaded.policy(checked_member(member, size, loaded.progress.failed))


def load_task(
    run_dir: AnyPath,
    trust: bool,
    env: str | None = None,
    options: Mapping[str, object] | None = None,
) -> AnyTask:
    """The environment that a run is evaluated on, or else `env`, with further `options`."""
    record = locate(run_dir)[0].read_record()
    given: dict[str, Any] = {"agent": None, "curriculum": None}
    if env is not None:
        given |= {"eval_env": env, "eval_env_options": {}}
    if env is not None or record.config["eval_env"] is not None:  # the training one is not needed
        given |= {"env": None, "env_options": {}}
    config = record.to_config(trust, **given)
    config = config.replace(eval_env_options={**config.eval_env_options, **(options or {})})
    task = remake_task(config, record, make_evaluation_task)
    try:
        return task_for_policy(record.spec, task)
    except UsageError as error:
        raise UsageError(f"{error} See {record.path}.") from error


def remake_task(
    config: Config, trained: RunRecord, make: Callable[[Config], AnyTask] = make_task
) -> AnyTask:
    """The environment of `config`, as the weights of the run `trained` expect it."""
    try:
        task = make(config)
    except UsageError as error:
        raise UsageError(f"The environment of {trained.path} cannot be built. {error}") from error
    return as_trained(trained.spec, task)


def weights_for(config: Config, spec: Spec) -> object:
    """The agent's state in the run that `init_from` names."""
    directory, which = locate(config.init_from or "")
    record = directory.read_record()
    agent, size = config.agent, len(record.members)
    place = f"this run, which starts from {directory.path},"
    record.spec.check_actions(spec.action_space, spec.actuators, place)
    if config.init_actor_only:
        agent, spec = _with_its_own_critic(agent, spec, record), record.spec
    for name in agent.fixed_by_weights:
        now = encoding.encode(getattr(agent, name))
        if (before := record.config["agent"].get(name, now)) != now:
            raise UsageError(f"{directory.path} has agent.{name} {before!r}, not {now!r}.")
    if swept := [name for name in config.sweep if name.startswith("initial_")]:
        raise UsageError(f"{swept[0]} is loaded from init_from, so it cannot be swept.")
    progress, weights = _read_weights(directory.path, which, _shapes(agent, spec), size)
    return take(weights, progress.best_member) if size > 1 else weights


def _with_its_own_critic(agent: Agent, spec: Spec, record: RunRecord) -> Agent:
    """`agent` with the critic of the run that `record` describes, so that its weights fit."""
    if not isinstance(agent, ActorCritic) or type(agent).transfer_actor is Agent.transfer_actor:
        raise UsageError(f"init_actor_only needs {type(agent).__name__}.transfer_actor.")
    recorded, critic = record.config["agent"], {}
    for name in ("critic_keys", "critic_hidden_sizes", "critic_network"):
        now = getattr(agent, name)
        unchanged = recorded.get(name) == encoding.encode(now)
        critic[name] = now if unchanged else encoding.decode(recorded.get(name), trust=False)
    if agent.actor_keys is not None and recorded.get("actor_keys") is None:
        critic["actor_keys"] = None  # which may stand for the same entries
    trained = agent.replace(**critic)
    then, here = trained.actor_inputs(record.spec), agent.actor_inputs(spec)
    if then != here:
        raise UsageError(
            f"The actor of {record.path} reads {then}. Here it would read {here}. Give it the "
            "same, with actor_keys if need be."
        )
    return trained
