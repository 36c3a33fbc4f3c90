"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_gpu.agents.actor_critic import ADAM, ActorCritic, adam_step, clip_norm
from jaxrl_gpu.agents.base import Metrics, Rollout, Spec
from jaxrl_gpu.agents.returns import gae, next_values
from jaxrl_gpu.agents.shuffle import permutation
from jaxrl_gpu.distributions import Categorical, Gaussian
from jaxrl_gpu.errors import UsageError, whole, within
from jaxrl_gpu.networks import MLP, Memory, Network
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.spaces import Box
from jaxrl_gpu.trees import merge_leading, reduce_together, swap_leading, take, where

Array = jax.Array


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
    done: Array


class PPO(ActorCritic):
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
    gru_size: int = 0
    """The state of a GRU that gives the actor and the critic memory. 0: none."""

    def check(self, spec: Spec) -> None:
        super().check(spec)
        whole("num_epochs", self.num_epochs)
        for name in ("gamma", "gae_lambda", "final_rate_fraction"):
            within(name, getattr(self, name), 0, 1)
        for name in ("learning_rate", "entropy_bonus", "value_weight"):
            within(name, getattr(self, name), 0)
        for name in ("target_kl", "clip", "max_grad_norm", "reward_scale"):
            within(name, getattr(self, name), 0, above=True)
        within("initial_log_std", self.initial_log_std, -20, 20)
        recurrent = whole("gru_size", self.gru_size, 0)
        # A recurrent minibatch takes whole sequences.
        factors = {"num_envs": spec.num_envs} | (
            {} if recurrent else {"rollout_length": self.rollout_length}
        )
        if math.prod(factors.values()) % whole("num_minibatches", self.num_minibatches):
            each = " on each device" if spec.num_devices > 1 else ""
            raise UsageError(
                f"num_minibatches ({self.num_minibatches}) must divide {' × '.join(factors)} "
                f"({' × '.join(map(str, factors.values()))}{each}). Change one of them."
            )

    def initial_carry(self, batch: int) -> Array | None:
        return jnp.zeros((batch, self.gru_size), jnp.float32) if self.gru_size else None

    def init(self, key: Array, spec: Spec) -> tuple[PPOState, None]:
        keys, obs, carry = jax.random.split(key, 3), spec.blank_obs(), self.initial_carry(1)
        params: dict[str, Any] = {
            "actor": self._actor(spec).init(keys[0], obs, carry),
            "critic": self._critic_of().init(keys[1], obs, carry),
        }
        if self.gru_size:
            params["memory"] = self._memory(spec).init(keys[2], carry, obs)
        if isinstance(spec.action_space, Box):
            params["log_std"] = jnp.full(spec.action_space.size, self.initial_log_std, jnp.float32)
        state = PPOState(
            spec,
            params,
            ADAM.init(params),
            Normalizer.create(spec.obs),
            Normalizer.create(jnp.zeros((), jnp.float32)),
            rate_factor=jnp.ones((), jnp.float32),
            updates=jnp.zeros((), jnp.int32),
        )
        return state, None

    def transfer(self, fresh: PPOState, trained: PPOState) -> PPOState:
        return trained._replace(
            adam=fresh.adam, rate_factor=fresh.rate_factor, updates=fresh.updates
        )

    def act(
        self, state: PPOState, key: Array, carry: Any, obs: Any, explore: bool
    ) -> tuple[Any, Array, Array]:
        obs = state.normalizer.normalize(obs)
        carry = self._remember(state.spec, state.params, carry, obs)
        policy = self._policy(state.spec, state.params, carry, obs)
        action = policy.sample(key) if explore else policy.mode()
        return carry, action.reshape(-1, *state.spec.action_space.shape), policy.log_prob(action)

    def value(self, state: PPOState, obs: Any, carry: Any = None) -> Array:
        """The critic's estimate of the discounted return, in the environment's units.

        `carry` is the one that `act` returned for `obs`.
        """
        value = self._value(state.params, carry, state.normalizer.normalize(obs))
        return state.value_normalizer.restore(value) / self.reward_scale

    def learn(
        self, state: PPOState, memory: None, key: Array, rollout: Rollout
    ) -> tuple[PPOState, None, Metrics]:
        (state, batch), carry = self._prepare(state, rollout), rollout.carry

        def descend(state: PPOState, rows: Array) -> tuple[PPOState, Metrics]:
            gradient, minibatch = jax.grad(self._loss, has_aux=True), take((batch, carry), rows)
            grads, metrics = state.spec.mean(gradient(state.params, state.spec, *minibatch))
            grads, rate = clip_norm(grads, self.max_grad_norm), self._rate(state)
            params, adam = adam_step(state.params, grads, state.adam, rate)
            return state._replace(params=params, adam=adam), metrics | {"learning_rate": rate}

        size = len(batch.valid)
        order = jax.vmap(lambda key: permutation(key, size))(jax.random.split(key, self.num_epochs))
        state, metrics = jax.lax.scan(
            descend, state, order.reshape(-1, size // self.num_minibatches)
        )
        metrics = reduce_together(jnp.mean, metrics)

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
        """Adds advantages and the critic's targets. A row is a step, or with memory a sequence."""
        valid, axis_name = rollout.valid, state.spec.axis_name
        done = rollout.terminated | rollout.truncated
        agent, fixed, seen = jax.lax.stop_gradient((self, state, rollout))
        carries = self._recall(
            fixed.spec, fixed.params, seen.carry, fixed.normalizer.normalize(seen.obs), done
        )

        def value_after(before: tuple[Any, Any]) -> Array:
            carry = self._remember(
                fixed.spec, fixed.params, before[0], fixed.normalizer.normalize(before[1])
            )
            return agent.value(fixed, before[1], carry)

        value = agent.value(fixed, *merge_leading((seen.obs, carries))).reshape(valid.shape)
        next_value = next_values(value_after, value, (carries, seen.next_obs), rollout.truncated)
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
            done,
        )
        # Masking the loss is not enough: a NaN in a masked row would still reach the gradient.
        batch = where(valid, batch, jax.tree.map(jnp.zeros_like, batch))._replace(done=done)
        return state, swap_leading(batch) if self.gru_size else merge_leading(batch)

    def _loss(
        self, params: dict[str, Any], spec: Spec, batch: Batch, carry: Any = None
    ) -> tuple[Array, Metrics]:
        """-min(ρ·A, clip(ρ, 1 ± ε)·A) + the critic's error - the entropy bonus, where ρ = π / π_old."""
        if self.gru_size:
            batch = swap_leading(batch)
            batch, carry = merge_leading(
                (batch, self._recall(spec, params, carry, batch.obs, batch.done))
            )
        mean = spec.masked_mean(batch.valid)
        policy = self._policy(spec, params, carry, batch.obs)
        # The limit is far outside the clip range. It only keeps exp finite.
        log_ratio = jnp.minimum(policy.log_prob(batch.action) - batch.log_prob, 20)
        ratio = jnp.exp(log_ratio)
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        rows = {
            "policy_loss": -jnp.minimum(ratio * batch.advantage, clipped * batch.advantage),
            "value_loss": (self._value(params, carry, batch.obs) - batch.target) ** 2,
            "entropy": policy.entropy(),
            "kl": ratio - 1 - log_ratio,
            "clip_fraction": ratio != clipped,
        }
        loss = rows["policy_loss"] + self.value_weight * rows["value_loss"]
        return mean(loss - self.entropy_bonus * rows["entropy"]), reduce_together(mean, rows)

    def _rate(self, state: PPOState) -> Array:
        if self.schedule == "anneal":
            progress = jnp.minimum(state.updates / state.spec.num_updates, 1)
            return self.learning_rate * (1 - progress * (1 - self.final_rate_fraction))
        return self.learning_rate * state.rate_factor

    def _actor(self, spec: Spec) -> Network:
        space = spec.action_space
        return self._actor_of(spec, space.size if isinstance(space, Box) else space.n)

    def _policy(
        self, spec: Spec, params: dict[str, Any], carry: Any, obs: Any
    ) -> Gaussian | Categorical:
        output: Any = self._actor(spec).apply(params["actor"], obs, carry)
        return Gaussian(output, params["log_std"]) if "log_std" in params else Categorical(output)

    def _value(self, params: dict[str, Any], carry: Any, obs: Any) -> Array:
        output: Any = self._critic_of().apply(params["critic"], obs, carry)
        return output[:, 0]

    def _memory(self, spec: Spec) -> Memory:
        return Memory(
            Network(self._seen_by_actor(spec), self.encoder, None, MLP((), self.gru_size)),
            self.gru_size,
        )

    def _remember(self, spec: Spec, params: dict[str, Any], carry: Any, obs: Any) -> Any:
        """The carry after one more observation."""
        return self._memory(spec).apply(params["memory"], carry, obs) if self.gru_size else None

    def _recall(self, spec: Spec, params: dict[str, Any], carry: Any, obs: Any, done: Array) -> Any:
        """The carry after each step of `[time, env]` sequences."""
        return (
            self._memory(spec).apply(params["memory"], carry, obs, done) if self.gru_size else None
        )
