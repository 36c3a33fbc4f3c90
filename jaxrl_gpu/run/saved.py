"""Reads policies and weights from a run directory, also while its run is going on."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import jax

from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.errors import UsageError, choose, whole
from jaxrl_gpu.files import absolute
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.run import records, settings, snapshot
from jaxrl_gpu.run.checkpoints import Checkpoint, Checkpoints, Damaged
from jaxrl_gpu.run.config import Config
from jaxrl_gpu.run.directory import RunDirectory
from jaxrl_gpu.trees import take

Which = int | str

_NOT_NEEDED = ("memory", "episodes")


def locate(path: str | os.PathLike[str], which: Which = "newest") -> tuple[RunDirectory, Which]:
    """Accepts the folder of one checkpoint in place of its run directory."""
    path = absolute(path)
    if (
        path.parent.name == "checkpoints"
        and path.name.isdecimal()
        and not (path / "config.json").exists()
    ):
        return RunDirectory(path.parents[1]), int(path.name)
    return RunDirectory(path), which


def open_checkpoint(run_dir: Path, which: Which) -> Checkpoint:
    checkpoints = Checkpoints(run_dir)
    if not checkpoints.steps():
        raise UsageError(f"{run_dir} has no checkpoint yet.")
    name = choose("checkpoint", which, ["newest", "best", *map(str, checkpoints.steps())])
    try:
        if name == "newest":
            checkpoint = checkpoints.newest(_NOT_NEEDED)
        else:
            checkpoint = (
                checkpoints.best() if name == "best" else Checkpoint(checkpoints.path / name)
            )
        if checkpoint is None:
            raise UsageError(f"No checkpoint in {run_dir} was evaluated, so none is the best.")
        checkpoint.verify(_NOT_NEEDED)
    except Damaged as error:
        raise UsageError(f"The checkpoint '{name}' in {run_dir} is damaged: {error}.") from None
    return checkpoint


def _read_state(checkpoint: Checkpoint, agent: Agent, spec: Spec, member: int, size: int) -> Any:
    """The state of one of `size` members."""
    like = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec)[0])
    try:
        if size == 1:
            return snapshot.read(checkpoint, "agent", like)
        like = jax.tree.map(lambda a: jax.ShapeDtypeStruct((size, *a.shape), a.dtype), like)
        return take(snapshot.read(checkpoint, "agent", like), member)
    except snapshot.Misfit as error:
        raise UsageError(
            f"The weights in {checkpoint.path} do not fit: {error}. The agent, its networks and "
            "the shapes of observations and actions must be those of that run."
        ) from None


def _choose_member(checkpoint: Checkpoint, size: int, member: int | None) -> int:
    if member is None:
        return checkpoint.progress["best_member"]
    if whole("member", member, 0) >= size:
        raise UsageError(f"member is {member}, but the run's members are 0 to {size - 1}.")
    if member in checkpoint.progress["diverged"]:
        raise UsageError(f"The weights of member {member} became NaN or infinite. Choose another.")
    return int(member)


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    checkpoint: Which = "newest",
    member: int | None = None,
    trust: bool = False,
    agent: Agent | None = None,
) -> Policy:
    """The policy of a run. It builds no environment.

    Args:
        checkpoint: "newest", "best" by evaluation, or a step.
        member: Which of a population. By default, the one with the best last evaluation.
        trust: Import the agent's class if it is not a built-in one, which runs its code.
        agent: The run's agent, in place of the recorded one. For a class that cannot be imported.
    """
    directory, checkpoint = locate(run_dir, checkpoint)
    record = directory.read_settings()
    agent = agent or settings.decode(record, "agent", trust)
    spec, members = settings.spec_of(record), settings.members_of(record)
    found = open_checkpoint(directory.path, checkpoint)
    member = _choose_member(found, len(members), member)
    state = _read_state(found, agent, spec, member, len(members))
    return Policy(agent.replace(**members[member].settings), state, spec)


def load_task(run_dir: str | os.PathLike[str], trust: bool) -> Task | HostTask:
    """The environment of a run."""
    record = locate(run_dir)[0].read_settings()
    return settings.make_task(settings.config_of(record, trust, agent=None))


def weights_for(config: Config, spec: Spec) -> Any:
    """The agent's state in the run that `init_from` names."""
    directory, which = locate(config.init_from or "")
    record = directory.read_settings()
    for name in ("activation", "actor_keys", "critic_keys"):  # these change no shape
        now = records.encode(getattr(config.agent, name, None))
        if (before := record["config"]["agent"].get(name, now)) != now:
            raise UsageError(
                f"The weights in {directory.path} are for agent.{name} {before!r}, not {now!r}."
            )
    if swept := [name for name in config.sweep if name.startswith("initial_")]:
        raise UsageError(
            f"init_from replaces {swept[0]} with the trained value, so it cannot be swept."
        )
    size, found = len(settings.members_of(record)), open_checkpoint(directory.path, which)
    return _read_state(found, config.agent, spec, _choose_member(found, size, None), size)
