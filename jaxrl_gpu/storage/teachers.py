"""Finds a student's teacher: in its run directory, in a policy, or in the student's own run."""

import os

import jax

from jaxrl_gpu.agents import Agent, Distill, parts
from jaxrl_gpu.agents.distill import Teacher
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.storage import loading
from jaxrl_gpu.storage.format import encoding
from jaxrl_gpu.storage.record.run_record import RunRecord
from jaxrl_gpu.support.files import absolute


def with_teacher(agent: Agent, previous: RunRecord | None) -> Agent:
    """`agent` with its teacher loaded, if it has one. `previous` is the record of a run being restored."""
    if not isinstance(agent, Distill):
        return agent
    teacher = agent.teacher
    if isinstance(teacher, Teacher) and teacher.state is None and previous is None:
        if teacher.source is None:
            raise UsageError("The teacher's weights were never saved. Pass the teacher again.")
        teacher = teacher.source
    if isinstance(teacher, str | os.PathLike):
        source = str(absolute(teacher))
        recorded = previous and previous.config["agent"].get("teacher")
        if recorded and recorded["source"] == source:  # which may be gone by now
            return agent.replace(teacher=encoding.decode(recorded, trust=False))
        return agent.replace(teacher=_recordable(_load(source), source))
    if isinstance(teacher, Policy):
        return agent.replace(teacher=_recordable(teacher, None))
    return agent


def _load(source: str) -> Policy:
    try:
        return loading.load_policy(source)
    except encoding.Unavailable as error:
        raise UsageError(
            f"The teacher in {source} is built from code of its own. If you trust it, write "
            "teacher=jaxrl_gpu.load_policy(DIR, trust=True) in your config."
        ) from error
    except UsageError as error:
        raise UsageError(f"The teacher cannot be loaded. {error}") from error


def _recordable(policy: Policy, source: str | None) -> Teacher:
    """A teacher only acts, so it needs neither its optimiser nor a teacher of its own."""
    agent, state = policy.agent, jax.device_get(policy.state)
    if isinstance(agent, parts.ActorCritic) and hasattr(state, "opt_state"):
        agent = agent.replace(optimizer=parts.adam)
    if isinstance(agent, Distill):
        agent, state = agent.replace(teacher=None), state._replace(teacher=None)
    return Teacher(agent, policy.spec, source, state)
