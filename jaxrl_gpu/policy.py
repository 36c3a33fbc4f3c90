"""A trained agent as a function from observations to actions."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from jaxrl_gpu.agents.base import Agent, Spec
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.trees import children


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

    def __call__(self, obs: Any) -> jax.Array:
        if self.agent.initial_carry(1) is not None:
            raise UsageError(
                "This policy has memory. Use policy.step(carry, obs), from policy.initial_carry()."
            )
        return self.step(None, obs)[1]

    def initial_carry(self, batch_shape: int | tuple[int, ...] = ()) -> Any:
        """The recurrent state at the start of an episode. None if the policy has no memory."""
        shape = np.broadcast_shapes(batch_shape)
        carry = self.agent.initial_carry(math.prod(shape))
        return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), carry)

    def step(self, carry: Any, obs: Any) -> tuple[Any, jax.Array]:
        """Returns `(carry, action)`. A carry with no batch axes is shared by the whole batch."""
        try:
            obs = _conform(self.spec.obs, obs)
        except (ValueError, TypeError) as error:
            raise UsageError(f"The observation must be like {self.spec.obs}: {error}") from error
        return _step(self, carry, obs)


def _conform(like: Any, value: Any) -> Any:
    """`value` in the node types and dtypes of `like`, with None for entries that it lacks.

    A loaded policy knows only the fields' names.
    """
    if isinstance(like, jax.ShapeDtypeStruct):
        convert = jnp.asarray if isinstance(value, jax.Array) else np.asarray
        return convert(value, like.dtype)
    (wanted, node), (given, _) = children(like), children(value)
    if not given or not set(given) <= set(wanted):
        raise ValueError(f"it has the entries {list(given)}, not {list(wanted)}")
    return node.unflatten(
        [_conform(v, given[k]) if k in given else None for k, v in wanted.items()]
    )


def _completed(policy: Policy, obs: Any, size: int) -> Any:
    """Zeros for the missing entries, if the actor does not read them: a robot has no privileged ones."""
    missing = jax.tree.leaves(
        jax.tree.map(
            lambda a, like: jax.tree.map(lambda _: a is None, like),
            obs,
            policy.spec.obs,
            is_leaf=_is_none,
        )
    )
    if not any(missing):
        return obs
    blank, key = policy.spec.blank_obs(size), jax.random.key(0)
    carry = policy.agent.initial_carry(size)
    traced = jax.make_jaxpr(lambda obs: policy.agent.act(policy.state, key, carry, obs, False)[:2])(
        blank
    )
    read = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))[1]
    for (path, _), lacking, needed in zip(
        jax.tree.leaves_with_path(blank), missing, read, strict=True
    ):
        if lacking and needed:
            raise UsageError(
                f"The observation lacks {jax.tree_util.keystr(path)}, which the policy reads."
            )
    return jax.tree.map(lambda a, zeros: zeros if a is None else a, obs, blank, is_leaf=_is_none)


def _is_none(node: Any) -> bool:
    return node is None


@jax.jit
def _step(policy: Policy, carry: Any, obs: Any) -> tuple[Any, jax.Array]:
    spec = policy.spec
    given = jax.tree.map(
        lambda a, like: None if a is None else like, obs, spec.obs, is_leaf=_is_none
    )
    first, like = jax.tree.leaves(obs)[0], jax.tree.leaves(given)[0]
    batch = first.shape[: max(first.ndim - like.ndim, 0)]
    size = math.prod(batch)

    def rows(value: jax.Array, like: Any) -> jax.Array:
        if value.shape != batch + like.shape:
            raise UsageError(
                f"The policy takes observations of shape (..., *{like.shape}), not {value.shape}."
            )
        return value.reshape(size, *like.shape)

    def carry_rows(value: jax.Array, like: jax.Array) -> jax.Array:
        return jnp.broadcast_to(value, batch + like.shape).reshape(size, *like.shape)

    carry = jax.tree.map(carry_rows, carry, policy.initial_carry())
    obs = _completed(policy, jax.tree.map(rows, obs, given), size)
    carry, action, _ = policy.agent.act(policy.state, jax.random.key(0), carry, obs, False)
    action = spec.action_space.from_agent(action)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), (carry, action))
