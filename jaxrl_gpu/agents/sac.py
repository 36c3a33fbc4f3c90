"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.agents.base import ACTIVE, Rollout, Spec
from jaxrl_gpu.agents.parts import Gaussian, OffPolicy, OffPolicyState, squared_error, td_target
from jaxrl_gpu.errors import check_float
from jaxrl_gpu.replay import Replay, Sample
from jaxrl_gpu.support.trees import Key, Loss, Metrics, Obs, Params

_MIN_LOG_STD, _MAX_LOG_STD = -5.0, 2.0
MEAN_ENTROPY = "critics_entropy_statistics"  # the entry of `params` that `center_entropy` subtracts


class SAC(OffPolicy):
    """SAC, for bounded continuous actions. A variant overrides `critic_loss` or `actor_loss`."""

    initial_alpha: float = 1.0
    """Initial entropy temperature α."""
    target_entropy: float = -1.0
    """Target entropy of the temperature's tuning, per action dimension."""
    center_entropy: bool = True
    """Centre the critics' entropy bonus, which otherwise rewards avoiding goals that end episodes."""

    outputs_per_action = 2  # a mean and a log-std

    def critic_loss(self, params: Params, state: OffPolicyState, batch: Sample, key: Key) -> Loss:
        """(Q(s, a) - y)², where y = r + γ·(min Q_target(s', a') - α·log π(a'|s')) and a' ~ π.

        With `center_entropy`, the previous batch's mean entropy is subtracted from -log π.
        """
        next_action, log_prob = self.sample(params, state.spec, batch.next_obs, key)
        next_q = self.apply_critics(state.targets, batch.next_obs, next_action).min(0)
        bonus = -log_prob - cast(Array, state.params.get(MEAN_ENTROPY, 0))
        target = td_target(batch, next_q + temperature(state) * bonus)

        q = self.apply_critics(params, batch.obs, batch.action)
        mean = state.spec.masked_mean(batch.valid)
        loss = mean(squared_error(q, target).mean(0))
        metrics = {"critic_loss": loss, "q": mean(q.mean(0)), "entropy": -mean(log_prob)}
        if self.center_entropy:
            metrics[MEAN_ENTROPY] = state.spec.mean(metrics["entropy"])
        return loss, metrics

    def actor_loss(self, params: Params, state: OffPolicyState, batch: Sample, key: Key) -> Loss:
        """α·log π(a|s) - min Q(s, a) with a ~ π, plus the temperature's log α·(entropy - target)."""
        action, log_prob = self.sample(params, state.spec, batch.obs, key)
        return self._actor_loss_of(params, state, batch, action, log_prob), {}

    def _actor_loss_of(
        self, params: Params, state: OffPolicyState, batch: Sample, action: Array, log_prob: Array
    ) -> Array:
        q = self.apply_critics(params, batch.obs, action).min(0)
        mean = state.spec.masked_mean(batch.valid)
        policy_loss = mean(temperature(state) * log_prob - q)

        entropy = jax.lax.stop_gradient(-mean(log_prob))
        excess = entropy - self.target_entropy * action.shape[1]  # which lowers the temperature
        return policy_loss + cast(Array, params["log_alpha"]) * excess

    def distribution(self, params: Params, spec: Spec, obs: Obs) -> Gaussian:
        """π(·|obs) before tanh, for normalised observations."""
        return self._gaussian(self.apply_actor(params, spec, obs))

    def _gaussian(self, outputs: Array) -> Gaussian:
        mean, raw = jnp.split(outputs, 2, axis=1)
        fraction = jax.nn.sigmoid(raw + 0.9)  # the offset starts the std near 1
        return Gaussian(mean, _MIN_LOG_STD + (_MAX_LOG_STD - _MIN_LOG_STD) * fraction)

    def sample(self, params: Params, spec: Spec, obs: Obs, key: Key) -> tuple[Array, Array]:
        """Actions, and their log-probabilities."""
        return self.distribution(params, spec, obs).squashed_sample(key)

    def action(self, params: Params, spec: Spec, obs: Obs, key: Key | None) -> Array:
        policy = self.distribution(params, spec, obs)
        return jnp.tanh(policy.mode() if key is None else policy.sample(key))

    def learn(
        self, state: OffPolicyState, memory: Replay, key: Key, rollout: Rollout
    ) -> tuple[OffPolicyState, Replay, Metrics]:
        state, memory, metrics = super().learn(state, memory, key, rollout)
        return state, memory, metrics | {"alpha": metrics[ACTIVE] * temperature(state)}

    def init_params(self, key: Key, spec: Spec) -> Params:
        log_alpha = jnp.log(jnp.asarray(self.initial_alpha, jnp.float32))
        params = super().init_params(key, spec) | {"log_alpha": log_alpha}
        if self.center_entropy:
            params[MEAN_ENTROPY] = jnp.zeros((), jnp.float32)
        return params

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_float("initial_alpha", self.initial_alpha, 0, above=True)
        check_float("target_entropy", self.target_entropy, -100, math.log(2))


def temperature(state: OffPolicyState) -> Array:
    """α. Read from the state, it is a constant to both losses."""
    return jnp.exp(cast(Array, state.params["log_alpha"]))
