"""A trained agent as a function from observations to actions."""

import dataclasses
import itertools
import math
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from jaxrl_gpu.agents.base import Agent, Spec
from jaxrl_gpu.envs import Transition, Vectorize
from jaxrl_gpu.envs.episodes import EnvState
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.primitive import kernels_allowed
from jaxrl_gpu.spaces import Choices
from jaxrl_gpu.support.trees import Action, Carry, Key, Obs, Shapes, Tree, children, where


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Deterministic actions in the environment's own units, for any leading batch shape.

    It is a pytree, so it can be an argument of a jitted function.
    """

    agent: Agent
    state: Any
    spec: Spec

    def __repr__(self) -> str:
        return f"Policy({type(self.agent).__name__}, actions in {self.spec.action_space})"

    def __call__(self, obs: Obs) -> Any:
        """The action for an observation. A recurrent policy needs `step`."""
        if self.agent.initial_carry(1) is not None:
            raise UsageError(
                "This policy is recurrent. Use policy.step(carry, obs), from policy.initial_carry()."
            )
        return self.step(None, obs)[1]

    def initial_carry(self, batch_shape: int | tuple[int, ...] = ()) -> Carry:
        """The recurrent state at the start of an episode. None if the policy has none."""
        shape = np.broadcast_shapes(batch_shape)
        carry = self.agent.initial_carry(math.prod(shape))
        return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), carry)

    def step(self, carry: Carry, obs: Obs) -> tuple[Carry, Action]:
        """Returns `(carry, action)`. A carry with no batch axes is shared by the whole batch."""
        like = own_obs(self.spec)
        try:
            obs = _conform(like, obs)
        except (ValueError, TypeError) as error:
            raise UsageError(f"The observation must be like {like}: {error}") from error
        return _step(self, carry, obs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder that `load_policy`, `init_from` and the commands read as they do a run.

        It replaces a policy that was saved there before, and never a run.
        """
        from jaxrl_gpu.storage.policies import save_policy

        save_policy(self, path)

    def act(
        self, key: Key, carry: Carry, obs: Obs, explore: bool
    ) -> tuple[Carry, Action, Tree | None]:
        """The agent's own `act`, whose actions are not yet in the environment's units."""
        with kernels_allowed(self.spec.fuse):
            return self.agent.act(self.state, key, carry, obs, explore)


class RolloutState(NamedTuple):
    """The state that a rollout carries from step to step."""

    envs: EnvState
    obs: Obs
    carry: Carry


def start_rollout(policy: Policy, envs: Vectorize, key: Key) -> RolloutState:
    state, obs = envs.reset(key)
    return RolloutState(state, obs, policy.initial_carry(envs.num_envs))


def step_rollout(
    policy: Policy, envs: Vectorize, key: Key, now: RolloutState
) -> tuple[RolloutState, Transition]:
    carry, action = policy.step(now.carry, now.obs)
    state, transition = envs.step(key, now.envs, action)
    carry = where(transition.done, policy.initial_carry(envs.num_envs), carry)
    return RolloutState(state, transition.obs, carry), transition


def own_obs(spec: Spec) -> Any:
    """`spec.obs`, with a space in place of each array that the agent sees one-hot."""
    leaves, structure = jax.tree.flatten(spec.obs)
    pairs = itertools.zip_longest(spec.one_hot, leaves)
    return jax.tree.unflatten(structure, [space or leaf for space, leaf in pairs])


def _one_hot(space: Choices, value: Any) -> Obs:
    """Encodes integers. Anything else is one-hot already."""
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    if value.dtype.kind not in "iu":
        return value.astype(np.float32)
    first, end = space.start, space.start + space.nvec
    if isinstance(value, np.ndarray) and np.any((value < first) | (value >= end)):
        raise ValueError(f"{value} is not in {space}")
    return space.one_hot(value)


def _conform(like: object, value: object) -> Obs:
    """`value` in the node types and dtypes of `like`, by its fields' names, with None for any it lacks."""
    if isinstance(like, Choices):
        return _one_hot(like, value)
    if isinstance(like, jax.ShapeDtypeStruct):
        convert = jnp.asarray if isinstance(value, jax.Array) else np.asarray
        return convert(value, like.dtype)
    (wanted, node), (given, _) = children(like), children(value)
    if not given or not set(given) <= set(wanted):
        raise ValueError(f"it has the entries {list(given)}, not {list(wanted)}")
    entries = [_conform(v, given[k]) if k in given else None for k, v in wanted.items()]
    return node.unflatten(entries)


def _completed(policy: Policy, obs: Obs, size: int) -> Obs:
    """Fills in zeros for missing entries that the actor does not read, such as privileged ones."""

    def absent(entry: Obs | None, like: Shapes) -> Obs:
        return jax.tree.map(lambda _: entry is None, like)

    missing = jax.tree.leaves(jax.tree.map(absent, obs, policy.spec.obs, is_leaf=_is_none))
    if not any(missing):
        return obs
    blank, key = policy.spec.blank_obs(size), jax.random.key(0)
    carry = policy.agent.initial_carry(size)

    def act(obs: Obs) -> tuple[Carry, Action]:
        next_carry, action, _ = policy.act(key, carry, obs, False)
        return next_carry, action

    traced = jax.make_jaxpr(act)(blank)
    _, read = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    names = [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(blank)]
    for name in itertools.compress(names, np.logical_and(missing, read)):
        raise UsageError(f"The observation lacks {name}, which the policy reads.")
    return jax.tree.map(lambda a, zeros: zeros if a is None else a, obs, blank, is_leaf=_is_none)


def _is_none(node: object) -> bool:
    return node is None


@jax.jit
def _step(policy: Policy, carry: Carry, obs: Obs) -> tuple[Carry, Action]:
    spec = policy.spec
    given = jax.tree.map(lambda a, s: None if a is None else s, obs, spec.obs, is_leaf=_is_none)
    first, like = jax.tree.leaves(obs)[0], jax.tree.leaves(given)[0]
    batch = first.shape[: max(first.ndim - like.ndim, 0)]
    size = math.prod(batch)

    def rows(value: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        if value.shape != (wanted := batch + like.shape):
            raise UsageError(f"The observation must have shape {wanted}, not {value.shape}.")
        return value.reshape(size, *like.shape)

    def carry_rows(value: jax.Array, like: jax.Array) -> jax.Array:
        return jnp.broadcast_to(value, batch + like.shape).reshape(size, *like.shape)

    carry = jax.tree.map(carry_rows, carry, policy.initial_carry())
    obs = _completed(policy, jax.tree.map(rows, obs, given), size)
    carry, action, _ = policy.act(jax.random.key(0), carry, obs, False)
    action = spec.action_space.from_agent(action)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), (carry, action))
