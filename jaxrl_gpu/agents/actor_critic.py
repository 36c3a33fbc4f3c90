"""What PPO and SAC share: the settings of their networks, and their optimiser."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxrl_gpu.agents.base import Agent, Spec
from jaxrl_gpu.errors import UsageError, choose, whole
from jaxrl_gpu.networks import MLP, Activation, Network

# eps_root keeps derivatives through an update finite for weights whose gradient is zero.
ADAM = optax.scale_by_adam(eps_root=1e-16)


def adam_step(params: Any, grads: Any, moments: Any, rate: Any) -> tuple[Any, Any]:
    steps, moments = ADAM.update(grads, moments)
    return jax.tree.map(lambda weight, step: weight - rate * step, params, steps), moments


def clip_norm(grads: Any, limit: Any) -> Any:
    """As optax's `clip_by_global_norm`, with one reduction in place of several for each array."""
    squares = jnp.sum((ravel_pytree(grads)[0] / limit) ** 2)
    return jax.tree.map(lambda grad: grad * jax.lax.rsqrt(jnp.maximum(squares, 1)), grads)


class ActorCritic(Agent):
    hidden_sizes: tuple[int, ...] = (64, 64)
    """The layers of the actor, and of the critic."""
    activation: Activation = "relu"
    """The hidden layers' nonlinearity."""
    bfloat16: bool = False
    """The hidden layers multiply in bfloat16. Weights, outputs and physics stay float32."""
    actor_keys: tuple[str, ...] | None = None
    """The entries of a dict observation that the actor sees. None: all but critic and privileged*."""
    critic_keys: tuple[str, ...] | None = None
    """The entries that the critic sees. None: all."""
    encoder: nn.Module | None = None
    """From observations to features, such as a `ConvEncoder`. Each network has its own copy."""
    actor_network: nn.Module | None = None
    """From features to features, in place of the actor's hidden layers."""
    critic_network: nn.Module | None = None
    """Likewise for the critic."""

    def check(self, spec: Spec) -> None:
        if not isinstance(self.hidden_sizes, tuple):
            raise UsageError(
                f"hidden_sizes must be a tuple such as (64, 64), not {self.hidden_sizes!r}."
            )
        for size in self.hidden_sizes:
            whole("Each of hidden_sizes", size)
        for name in ("actor_keys", "critic_keys"):
            if getattr(self, name) is not None:
                _check_keys(name, getattr(self, name), spec.obs)
        for name in ("encoder", "actor_network", "critic_network"):
            module = getattr(self, name)
            if not isinstance(module, nn.Module | None):
                raise UsageError(f"{name} must be an instance of a flax.linen.Module: {module!r}.")
            try:
                hash(module)
            except TypeError:
                raise UsageError(f"{name} must be hashable. Give it tuples, not lists.") from None

    def _seen_by_actor(self, spec: Spec) -> tuple[str, ...] | None:
        """Playground and Isaac Lab name the entries that a real robot could not measure."""
        if self.actor_keys is not None or not isinstance(spec.obs, Mapping):
            return self.actor_keys
        return (
            tuple(k for k in spec.obs if k != "critic" and not str(k).startswith("privileged"))
            or None
        )

    def _actor_of(self, spec: Spec, size: int) -> Network:
        return self._network(self._seen_by_actor(spec), self.actor_network, size, output_scale=0.01)

    def _critic_of(self, layer_norm: bool = False) -> Network:
        return self._network(self.critic_keys, self.critic_network, 1, layer_norm=layer_norm)

    def _network(self, keys: Any, body: nn.Module | None, size: int, **options: Any) -> Network:
        hidden = self.hidden_sizes if body is None else ()
        head = MLP(hidden, size, self.activation, bfloat16=self.bfloat16, **options)
        return Network(keys, self.encoder, body, head)


def _check_keys(name: str, keys: Any, obs: Any) -> None:
    if not isinstance(obs, Mapping):
        raise UsageError(f"{name} is set, but the observation is not a dict. Leave it at None.")
    if isinstance(keys, str) or not keys:
        raise UsageError(f"{name} must be a tuple of some of {tuple(obs)}, not {keys!r}.")
    for key in keys:
        if key not in obs:
            meant = choose(f"observation key in {name}", key, obs)
            raise UsageError(f"{name} has '{key}', which the observation spells '{meant}'.")
