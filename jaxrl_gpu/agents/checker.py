"""Traces a user's agent on shapes alone, to report a mistake before anything is compiled."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.agents.base import Agent, Rollout, Spec
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.primitive import kernels_allowed
from jaxrl_gpu.spaces import shapes_in
from jaxrl_gpu.support import diagnostics
from jaxrl_gpu.support.trees import Action

_RESULTS = {"init": "state memory", "act": "carry action extras", "learn": "state memory metrics"}


def check_agent(agent: Agent, spec: Spec, in_one_program: bool) -> None:
    """Calls `init`, `act` and `learn` as training will. In one program, the state must keep its shapes."""

    def run(agent: Agent, device: jax.Array | None = None) -> None:
        _check_methods(agent, spec, in_one_program)

    with kernels_allowed(False):
        if spec.axis_name is None:
            jax.eval_shape(run, agent)
        else:  # so that the agent may reduce over that axis
            devices = np.arange(spec.num_devices)
            jax.eval_shape(jax.vmap(run, (None, 0), axis_name=spec.axis_name), agent, devices)


def _check_methods(agent: Agent, spec: Spec, in_one_program: bool) -> None:
    key, obs, carry = jax.random.key(0), spec.blank_obs(spec.num_envs), agent.exploring_carry(spec)
    call = functools.partial(_call, agent)
    state, memory = call("init", key=key, spec=spec)
    _, action, extras = call("act", state=state, key=key, carry=carry, obs=obs, explore=True)
    _check_action(agent, spec, action)

    flags: Any = dict.fromkeys(("terminated", "truncated", "valid"), jnp.zeros(spec.num_envs, bool))
    reward, length = jnp.zeros(spec.num_envs, jnp.float32), agent.rollout_length
    step = Rollout(obs=obs, action=action, reward=reward, next_obs=obs, extras=extras, **flags)
    steps = jax.tree.map(lambda a: jnp.broadcast_to(a, (length, *jnp.shape(a))), step)
    rollout = steps._replace(carry=carry)
    *learned, metrics = call("learn", state=state, memory=memory, key=key, rollout=rollout)

    for what, given, returned in zip(("state", "memory"), (state, memory), learned, strict=True):
        before, after = jax.tree.map(jnp.asarray, (given, returned))
        if in_one_program and (difference := diagnostics.difference(before, after)):
            name, old, new = difference
            fault = f"returns {what}{name} as {new}, which init made {old}"
            raise _error(agent, "learn", fault, "Give both the same structure, shapes and dtypes.")
    if not hasattr(metrics, "items"):
        raise _error(agent, "learn", f"returns the metrics {metrics!r}", "Write a dict of them.")
    for name, value in metrics.items():
        if jnp.size(value) != 1:
            fault = f"returns a metric '{name}' of shape {jnp.shape(value)}"
            raise _error(agent, "learn", fault, "Write one number, such as its .mean().")


def _call(agent: Agent, name: str, **arguments: object) -> Any:
    """Calls a method by position, as training does, and checks its signature and results."""
    owner, method, wanted = type(agent).__name__, getattr(agent, name), _RESULTS[name].split()
    diagnostics.require_arguments(owner, method, list(arguments))
    with diagnostics.explained(f"{owner}.{name}"):
        results = method(*arguments.values())
    if not isinstance(results, tuple | list) or len(results) != len(wanted):
        fix = f"Write return {', '.join(wanted)}, with None for what it does not use."
        raise _error(agent, name, f"must return {len(wanted)} values", fix)
    for what, result in zip(wanted, results, strict=True):
        diagnostics.require_arrays(f"{owner}.{name}'s {what}", result, method)
    return results


def _check_action(agent: Agent, spec: Spec, action: Action) -> None:
    wanted = jax.tree.map(jnp.shape, shapes_in(spec.action_space, spec.num_envs))
    try:
        fits = jax.tree.map(jnp.shape, spec.action_space.from_agent(action)) == wanted
    except (TypeError, ValueError):
        fits = False
    if not fits:
        fault = f"returns actions of shape {jax.tree.map(jnp.shape, action)}"
        raise _error(agent, "act", fault, f"Write one for each environment, of shape {wanted}.")


def _error(agent: Agent, method: str, fault: str, fix: str) -> UsageError:
    place = diagnostics.defined_at(getattr(agent, method))
    return UsageError(f"{type(agent).__name__}.{method} {fault}{place}. {fix}")
