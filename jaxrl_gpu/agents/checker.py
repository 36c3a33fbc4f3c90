"""Rehearses a user's own agent on shapes alone, to find the line at which it goes wrong."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.agents.base import Agent, Rollout, Spec
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.switch import kernels_allowed
from jaxrl_gpu.spaces import shapes_in
from jaxrl_gpu.support import diagnostics
from jaxrl_gpu.support.trees import Action, Carry, Tree

_METHODS = {
    "init": ("key spec", "state memory"),
    "act": ("state key carry obs explore", "carry action extras"),
    "learn": ("state memory key rollout", "state memory metrics"),
}
"""What each takes, and what it returns."""


def check_agent(agent: Agent, spec: Spec, in_one_program: bool) -> None:
    """Calls `init`, `act` and `learn` as training will, with the agent's floats traced.

    Args:
        in_one_program: Then what is carried from step to step must keep its shapes and dtypes.
    """

    def run(agent: Agent, device: jax.Array | None = None) -> None:
        _Rehearsal(agent, spec, in_one_program).run()

    with kernels_allowed(False):
        if spec.axis_name is None:
            jax.eval_shape(run, agent)
        else:  # so that the agent may combine over that axis
            devices = np.arange(spec.num_devices)
            jax.eval_shape(jax.vmap(run, (None, 0), axis_name=spec.axis_name), agent, devices)


@dataclasses.dataclass(frozen=True)
class _Rehearsal:
    agent: Agent
    spec: Spec
    in_one_program: bool

    def run(self) -> None:
        key, obs = jax.random.key(0), self.spec.blank_obs(self.spec.num_envs)
        state, memory = self._call("init", key, self.spec)
        carry = self.agent.exploring_carry(self.spec)
        _, action, extras = self._call("act", state, key, carry, obs, True)
        self._check_action(action)

        rollout = self._rollout(action, extras, carry)
        learned, remembered, metrics = self._call("learn", state, memory, key, rollout)
        self._check_unchanged("state", state, learned)
        self._check_unchanged("memory", memory, remembered)
        if not hasattr(metrics, "items"):
            raise self._wrong(
                "learn", f"returns the metrics {metrics!r}", "Write a dict, such as {}."
            )
        for name, value in metrics.items():
            if jnp.size(value) != 1:
                fault = f"returns a metric '{name}' of shape {jnp.shape(value)}"
                raise self._wrong("learn", fault, "Write one number, such as its .mean().")

    def _call(self, name: str, *args: object) -> tuple:
        owner, method = type(self.agent).__name__, getattr(self.agent, name)
        arguments, results = (words.split() for words in _METHODS[name])
        diagnostics.require_arguments(owner, method, arguments)
        with diagnostics.explained(f"{owner}.{name}"):
            result = method(*args)
        if not isinstance(result, tuple | list) or len(result) != len(results):
            mend = f"Write return {', '.join(results)}, with None for what it does not use."
            raise self._wrong(name, f"must return {len(results)} values", mend)
        for what, part in zip(results, result, strict=True):
            diagnostics.require_arrays(f"{owner}.{name}'s {what}", part, method)
        return tuple(result)

    def _check_action(self, action: Action) -> None:
        wanted = _shapes(shapes_in(self.spec.action_space, self.spec.num_envs))
        try:
            fits = _shapes(self.spec.action_space.from_agent(action)) == wanted
        except (TypeError, ValueError):
            fits = False
        if not fits:
            mend = f"Write one for each environment, of shape {wanted}."
            raise self._wrong("act", f"returns actions of shape {_shapes(action)}", mend)

    def _rollout(self, action: Action, extras: Tree | None, carry: Carry) -> Rollout:
        def over_time(leaf: jax.Array) -> jax.Array:
            return jnp.broadcast_to(leaf, (self.agent.rollout_length, *jnp.shape(leaf)))

        obs, flag = self.spec.blank_obs(self.spec.num_envs), jnp.zeros(self.spec.num_envs, bool)
        row = Rollout(obs, action, flag.astype(jnp.float32), obs, flag, flag, flag, extras)
        return jax.tree.map(over_time, row)._replace(carry=carry)

    def _check_unchanged(self, what: str, before: Tree, after: Tree) -> None:
        arrays = jax.tree.map(jnp.asarray, (before, after))
        if self.in_one_program and (found := diagnostics.difference(*arrays)):
            name, then, now = found
            fault = f"returns {what}{name} as {now}, which init made {then}"
            raise self._wrong("learn", fault, "Give both the same structure, shapes and dtypes.")

    def _wrong(self, name: str, fault: str, mend: str) -> UsageError:
        method: Callable[..., object] = getattr(self.agent, name)
        subject = f"{type(self.agent).__name__}.{name}"
        return UsageError(f"{subject} {fault}{diagnostics.returned_at(method)}. {mend}")


def _shapes(tree: object) -> object:
    return jax.tree.map(jnp.shape, tree)
