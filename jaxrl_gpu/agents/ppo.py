"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl_gpu.agents.base import Agent, Metrics, Rollout, Spec
from jaxrl_gpu.agents.returns import gae, next_values
from jaxrl_gpu.agents.shuffle import permutation
from jaxrl_gpu.distributions import Categorical, Gaussian
from jaxrl_gpu.errors import UsageError, whole, within
from jaxrl_gpu.networks import MLP, Activation, check_network_settings, select
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.spaces import Box
from jaxrl_gpu.trees import merge_leading, take, where

Array = jax.Array

# eps_root keeps derivatives through an update finite for weights whose gradient is zero.
_ADAM = optax.scale_by_adam(eps_root=1e-16)


class PPOState(NamedTuple):
    spec: Spec
    params: dict[str, Any]
    adam: Any
    normalizer: Normalizer
    value_normalizer: Normalizer
    rate_factor: Array
    """What the adaptive schedule has multiplied the learning rate by."""
    updates: Array


class Batch(NamedTuple):
    """What the loss reads. `obs` is normalised, and `target` is in the critic's units."""

    obs: Any
    action: Array
    log_prob: Array
    advantage: Array
    target: Array
    valid: Array


class PPO(Agent):
    """PPO, for continuous and discrete actions."""

    learning_rate: float = 2e-3
    """Adam's step size, at the start."""
    schedule: Literal["constant", "anneal", "adaptive"] = "anneal"
    """anneal: fall linearly over the run. adaptive: keep each update's KL near target_kl."""
    final_rate_fraction: float = 0.05
    """The share of the learning rate that annealing ends at."""
    target_kl: float = 0.01
    """The adaptive schedule's aim."""
    gamma: float = 0.98
    """The discount."""
    gae_lambda: float = 0.95
    """GAE's balance between bias (0) and variance (1)."""
    rollout_length: int = 16
    """Steps of every environment per update."""
    num_epochs: int = 2
    """Passes over each rollout."""
    num_minibatches: int = 8
    """Gradient steps per pass. It must divide num_envs × rollout_length."""
    clip: float = 0.2
    """How far the probability ratio may move from 1."""
    entropy_bonus: float = 0.0
    """The weight of the policy's entropy in the objective."""
    value_weight: float = 0.5
    """The weight of the critic's squared error in the loss."""
    max_grad_norm: float = 1.0
    """Gradients with a larger norm are scaled down to it."""
    reward_scale: float = 1.0
    """Rewards are multiplied by this. It matters most with normalize_values off."""
    normalize_obs: bool = True
    """Standardise observations by their running statistics."""
    normalize_values: bool = True
    """The critic predicts returns standardised by their running statistics."""
    initial_log_std: float = -0.7
    """The first log-deviation of continuous actions, which span [-1, 1]."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """The layers of the actor, and of the critic."""
    activation: Activation = "relu"
    """The hidden layers' nonlinearity."""
    actor_keys: tuple[str, ...] | None = None
    """The entries of a dict observation that the actor sees. None: all."""
    critic_keys: tuple[str, ...] | None = None
    """The entries that the critic sees. None: all."""

    def check(self, spec: Spec) -> None:
        check_network_settings(self, spec.obs)
        whole("num_epochs", self.num_epochs)
        for name in ("gamma", "gae_lambda", "final_rate_fraction"):
            within(name, getattr(self, name), 0, 1)
        for name in ("learning_rate", "entropy_bonus", "value_weight"):
            within(name, getattr(self, name), 0)
        for name in ("target_kl", "clip", "max_grad_norm", "reward_scale"):
            within(name, getattr(self, name), 0, above=True)
        within("initial_log_std", self.initial_log_std, -20, 20)
        rows = spec.num_envs * self.rollout_length
        if rows % whole("num_minibatches", self.num_minibatches):
            raise UsageError(
                f"num_minibatches ({self.num_minibatches}) must divide num_envs × rollout_length "
                f"({spec.num_envs} × {self.rollout_length} = {rows}). Change one of the three."
            )

    def init(self, key: Array, spec: Spec) -> tuple[PPOState, None]:
        actor_key, critic_key = jax.random.split(key)
        obs = spec.blank_obs()
        params: dict[str, Any] = {
            "actor": self._actor(spec).init(actor_key, select(obs, self.actor_keys)),
            "critic": self._critic().init(critic_key, select(obs, self.critic_keys)),
        }
        if isinstance(spec.action_space, Box):
            params["log_std"] = jnp.full(spec.action_space.size, self.initial_log_std, jnp.float32)
        state = PPOState(
            spec,
            params,
            _ADAM.init(params),
            Normalizer.create(spec.obs),
            Normalizer.create(jnp.zeros((), jnp.float32)),
            rate_factor=jnp.ones((), jnp.float32),
            updates=jnp.zeros((), jnp.int32),
        )
        return state, None

    def act(
        self, state: PPOState, key: Array, carry: None, obs: Any, explore: bool
    ) -> tuple[None, Array, Array]:
        policy = self._policy(state.spec, state.params, state.normalizer.normalize(obs))
        action = policy.sample(key) if explore else policy.mode()
        return None, action.reshape(-1, *state.spec.action_space.shape), policy.log_prob(action)

    def value(self, state: PPOState, obs: Any) -> Array:
        """The critic's estimate of the discounted return, in the environment's units."""
        value = self._value(state.params, state.normalizer.normalize(obs))
        return state.value_normalizer.restore(value) / self.reward_scale

    def learn(
        self, state: PPOState, memory: None, key: Array, rollout: Rollout
    ) -> tuple[PPOState, None, Metrics]:
        state, batch = self._prepare(state, rollout)

        def descend(state: PPOState, rows: Array) -> tuple[PPOState, Metrics]:
            gradient = jax.grad(self._loss, has_aux=True)
            grads, metrics = state.spec.mean(gradient(state.params, state.spec, take(batch, rows)))
            grads, _ = optax.clip_by_global_norm(self.max_grad_norm).update(
                grads, optax.EmptyState()
            )
            steps, adam = _ADAM.update(grads, state.adam)
            rate = self._rate(state)
            params = jax.tree.map(lambda weight, step: weight - rate * step, state.params, steps)
            return state._replace(params=params, adam=adam), metrics | {"learning_rate": rate}

        size = rollout.valid.size
        order = jax.vmap(lambda key: permutation(key, size))(jax.random.split(key, self.num_epochs))
        state, metrics = jax.lax.scan(
            descend, state, order.reshape(-1, size // self.num_minibatches)
        )
        metrics = jax.tree.map(jnp.mean, metrics)

        if self.schedule == "adaptive":
            error = metrics["kl"] / self.target_kl
            change = jnp.where(error > 2, 1 / 1.5, jnp.where(error < 0.5, 1.5, 1))
            state = state._replace(rate_factor=jnp.clip(state.rate_factor * change, 0.01, 10))
        # The statistics move last, so that the loss sees observations as the actor saw them.
        if self.normalize_obs:
            normalizer = state.normalizer.update(rollout.obs, rollout.valid, state.spec.axis_name)
            state = state._replace(normalizer=normalizer)
        return state._replace(updates=state.updates + 1), None, metrics

    def _prepare(self, state: PPOState, rollout: Rollout) -> tuple[PPOState, Batch]:
        """Turns a rollout into a flat batch with advantages and the critic's targets."""
        valid, axis_name = rollout.valid, state.spec.axis_name
        critic = functools.partial(PPO.value, *jax.lax.stop_gradient((self, state)))
        obs, next_obs = jax.lax.stop_gradient((rollout.obs, rollout.next_obs))
        value = critic(merge_leading(obs)).reshape(valid.shape)
        next_value = next_values(critic, value, next_obs, rollout.truncated)
        endings = rollout.terminated, rollout.truncated, valid
        advantage = gae(rollout.reward, value, next_value, *endings, self.gamma, self.gae_lambda)
        target = (value + advantage) * self.reward_scale
        if self.normalize_values:
            normalizer = state.value_normalizer.update(target, valid, axis_name)
            state = state._replace(value_normalizer=normalizer)
        batch = Batch(
            state.normalizer.normalize(rollout.obs),
            rollout.action,
            rollout.extras,
            Normalizer.create(value[0, 0]).update(advantage, valid, axis_name).normalize(advantage),
            state.value_normalizer.normalize(target, clip=jnp.inf),
            valid,
        )
        # Masking the loss is not enough: a NaN in a masked row would still reach the gradient.
        return state, merge_leading(where(valid, batch, jax.tree.map(jnp.zeros_like, batch)))

    def _loss(self, params: dict[str, Any], spec: Spec, batch: Batch) -> tuple[Array, Metrics]:
        """-min(ρ·A, clip(ρ, 1 ± ε)·A) + the critic's error - the entropy bonus, where ρ = π / π_old."""
        rows = jnp.maximum(spec.mean(batch.valid.sum(dtype=jnp.float32)), 1e-3)

        def mean(values: Array) -> Array:
            return jnp.where(batch.valid, values, 0).sum() / rows

        policy = self._policy(spec, params, batch.obs)
        # The limit is far outside the clip range. It only keeps exp finite.
        log_ratio = jnp.minimum(policy.log_prob(batch.action) - batch.log_prob, 20)
        ratio = jnp.exp(log_ratio)
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        policy_loss = -mean(jnp.minimum(ratio * batch.advantage, clipped * batch.advantage))
        value_loss = mean((self._value(params, batch.obs) - batch.target) ** 2)
        entropy = mean(policy.entropy())
        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": mean(ratio - 1 - log_ratio),
            "clip_fraction": mean(ratio != clipped),
        }
        return policy_loss + self.value_weight * value_loss - self.entropy_bonus * entropy, metrics

    def _rate(self, state: PPOState) -> Array:
        if self.schedule == "anneal":
            progress = jnp.minimum(state.updates / state.spec.num_updates, 1)
            return self.learning_rate * (1 - progress * (1 - self.final_rate_fraction))
        return self.learning_rate * state.rate_factor

    def _actor(self, spec: Spec) -> MLP:
        space = spec.action_space
        size = space.size if isinstance(space, Box) else space.n
        return MLP(self.hidden_sizes, size, self.activation, output_scale=0.01)

    def _critic(self) -> MLP:
        return MLP(self.hidden_sizes, 1, self.activation)

    def _policy(self, spec: Spec, params: dict[str, Any], obs: Any) -> Gaussian | Categorical:
        output: Any = self._actor(spec).apply(params["actor"], select(obs, self.actor_keys))
        return Gaussian(output, params["log_std"]) if "log_std" in params else Categorical(output)

    def _value(self, params: dict[str, Any], obs: Any) -> Array:
        output: Any = self._critic().apply(params["critic"], select(obs, self.critic_keys))
        return output[:, 0]
