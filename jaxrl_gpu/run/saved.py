"""Reads policies and weights from a run directory, also while its run is going on."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import jax

from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.run import settings, snapshot
from jaxrl_gpu.run.checkpoints import Checkpoint, Checkpoints, Damaged
from jaxrl_gpu.run.config import absolute
from jaxrl_gpu.run.directory import RunDirectory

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


def _read_state(checkpoint: Checkpoint, agent: Agent, spec: Spec) -> Any:
    like = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec)[0])
    try:
        return snapshot.read(checkpoint, "agent", like)
    except snapshot.Misfit as error:
        raise UsageError(
            f"The weights in {checkpoint.path} do not fit: {error}. The agent, its networks and "
            "the shapes of observations and actions must be those of that run."
        ) from None


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    checkpoint: Which = "newest",
    trust: bool = False,
    agent: Agent | None = None,
) -> Policy:
    """The policy of a run. It builds no environment.

    Args:
        checkpoint: "newest", "best" by evaluation, or a step.
        trust: Import the agent's class if it is not a built-in one, which runs its code.
        agent: The run's agent, in place of the recorded one. For a class that cannot be imported.
    """
    directory, checkpoint = locate(run_dir, checkpoint)
    record = directory.read_settings()
    agent = agent or settings.decode(record, "agent", trust)
    spec = settings.spec_of(record)
    return Policy(
        agent, _read_state(open_checkpoint(directory.path, checkpoint), agent, spec), spec
    )


def load_task(run_dir: str | os.PathLike[str], trust: bool) -> Task:
    """The environment of a run."""
    record = locate(run_dir)[0].read_settings()
    return settings.make_task(settings.config_of(record, trust, agent=None))


def weights_for(run_dir: str | os.PathLike[str], agent: Agent, spec: Spec) -> Any:
    """Another run's agent state, for a new run of `agent` to start from."""
    directory, which = locate(run_dir)
    directory.read_settings()
    return _read_state(open_checkpoint(directory.path, which), agent, spec)
