"""Proximal policy optimisation (Schulman et al., 2017)."""

import contextlib
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_gpu.agents import parts
from jaxrl_gpu.agents.base import Rollout, Spec
from jaxrl_gpu.agents.parts import distributions
from jaxrl_gpu.agents.parts.masks import MaskMisfit, find_mask, fitting_mask
from jaxrl_gpu.agents.parts.on_policy import OnPolicy
from jaxrl_gpu.agents.parts.optimizers import adapt_to_kl
from jaxrl_gpu.agents.parts.recurrence import Batch, Seen
from jaxrl_gpu.errors import UsageError, check_float
from jaxrl_gpu.networks import Network
from jaxrl_gpu.normalizer import Normalizer, standardize
from jaxrl_gpu.spaces import Box
from jaxrl_gpu.support import trees
from jaxrl_gpu.support.trees import Action, Carry, Key, Metrics, Obs, Params, Tree

_LOG_STD_REACH = 3.0
"""How far an observation can move a log-deviation from the shared one."""


class PPOState(NamedTuple):
    spec: Spec
    params: Params
    opt_state: optax.OptState
    normalizer: Normalizer
    value_normalizer: Normalizer
    rate_factor: Array
    """What the adaptive schedule has multiplied the learning rate by."""
    updates: Array
    obeys_mask: Array | None
    """None without an `action_mask`. False for weights that were trained to ignore it."""


class Unsquashed(NamedTuple):
    """With `squash`, what `act` keeps: tanh rounds to ±1, so the action cannot give the sample back."""

    sample: Action
    log_prob: Array


class PPO(OnPolicy[PPOState]):
    """PPO, for every action space. A variant overrides `advantages` or `loss`."""

    schedule: Literal["constant", "anneal", "adaptive"] = "anneal"
    """anneal: fall linearly over the run. adaptive: keep each update's KL near target_kl."""
    target_kl: float = 0.01
    """The adaptive schedule's aim."""
    gamma: float = 0.98
    """The discount."""
    gae_lambda: float = 0.95
    """GAE's balance between bias (0) and variance (1)."""
    clip: float = 0.2
    """How far the probability ratio may move from 1."""
    entropy_bonus: float = 0.0
    """The weight of the policy's entropy in the objective."""
    value_weight: float = 0.5
    """The weight of the critic's squared error in the loss."""
    value_clip: float | None = None
    """How far an update may move the critic's output before that stops paying. None: any way."""
    reward_scale: float = 1.0
    """Rewards are multiplied by this. It matters most with normalize_values off."""
    normalize_values: bool = True
    """The critic predicts returns standardised by their running statistics."""
    initial_log_std: float = -0.7
    """The first log-deviation of continuous actions, which span [-1, 1]."""
    state_dependent_std: bool = False
    """The actor also says, for each observation, how far to explore."""
    squash: bool = False
    """Continuous actions pass through tanh, and are not clipped to their bounds."""

    def act(
        self, state: PPOState, key: Key, carry: Carry, obs: Obs, explore: bool
    ) -> tuple[Carry, Action, Array | Unsquashed]:
        space, seen = state.spec.action_space, self._see(state, carry, obs)
        policy = self.distribution(state.params, state.spec, seen)
        sample = policy.sample(key) if explore else policy.mode()
        action, log_prob = distributions.shaped(space, sample), policy.log_prob(sample)
        if self.squash:
            return seen.carry, distributions.squashed(space, action), Unsquashed(action, log_prob)
        return seen.carry, action, log_prob

    def advantages(self, rollout: Rollout, value: Array, next_value: Array) -> Array:
        """How much better each action did than the critic expected. All are `[time, env]`.

        The values are those of `rollout.obs` and `rollout.next_obs`, in the reward's units. The
        critic then learns `value + advantage`.
        """
        return parts.gae(rollout, value, next_value, self.gamma, self.gae_lambda)

    def loss(self, params: Params, state: PPOState, batch: Batch) -> tuple[Array, Metrics]:
        """The clipped surrogate + the critic's error - the entropy bonus, and what to log."""
        policy = self.distribution(params, state.spec, batch)
        value = self._critic(params, batch.obs, batch.carry)
        # The limit is far outside the clip range. It only keeps exp finite.
        log_ratio = jnp.minimum(policy.log_prob(batch.action) - batch.log_prob, 20)
        ratio = jnp.exp(log_ratio)

        policy_loss = parts.clipped_surrogate(ratio, batch.advantage, self.clip)
        if self.value_clip is None:
            value_loss = parts.squared_error(value, batch.target)
        else:
            value_loss = parts.clipped_error(value, batch.value, batch.target, self.value_clip)
        entropy = policy.entropy()
        loss = policy_loss + self.value_weight * value_loss - self.entropy_bonus * entropy

        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": parts.approximate_kl(log_ratio),
            "clip_fraction": jnp.abs(ratio - 1) > self.clip,
        }
        mean = state.spec.masked_mean(batch.valid)
        return mean(loss), trees.reduce_together(mean, metrics)

    def learn(
        self, state: PPOState, memory: None, key: Key, rollout: Rollout
    ) -> tuple[PPOState, None, Metrics]:
        state = self._with_first_baseline(state, rollout)
        value, next_value = self._values(state, rollout, type(self).value)
        advantage = self.advantages(rollout, value, next_value)
        before = None if self.value_clip is None else self._in_critics_units(state, value)
        returns = value + advantage
        state = self._following_returns(state, returns, rollout.valid)
        sample, log_prob = rollout.action, rollout.extras
        if isinstance(rollout.extras, Unsquashed):
            sample, log_prob = rollout.extras
        state, metrics = self._fit(
            state,
            key,
            rollout,
            action=sample,
            log_prob=log_prob,
            advantage=standardize(advantage, rollout.valid, state.spec.axis_name),
            target=self._in_critics_units(state, returns),
            value=before,
        )
        if self.schedule == "adaptive":
            factor = adapt_to_kl(state.rate_factor, metrics["kl"], self.target_kl)
            state = state._replace(rate_factor=factor)
        return state, None, metrics

    def distribution(
        self, params: Params, spec: Spec, seen: Seen | Batch
    ) -> distributions.Distribution:
        """π(·|obs), over the actions that the mask allows. With `squash`, samples precede tanh."""
        outputs = cast(Array, self._actor(spec).apply(params["actor"], seen.obs, seen.carry))
        space, log_std = spec.action_space, cast(Array, params.get("log_std"))
        if self.state_dependent_std and log_std is not None:
            outputs, offset = jnp.split(outputs, [distributions.count_outputs(space)], axis=1)
            log_std += _LOG_STD_REACH * jnp.tanh(offset / _LOG_STD_REACH)
        gaussian = distributions.Squashed if self.squash else distributions.Gaussian
        return distributions.distribution_over(space, outputs, log_std, seen.mask, gaussian)

    def value(self, state: PPOState, obs: Obs, carry: Carry = None) -> Array:
        """The critic's estimate of the discounted return, in the environment's units.

        `carry` is the one that `act` returned for `obs`.
        """
        value = self._critic(state.params, state.normalizer.normalize(obs), carry)
        return state.value_normalizer.restore(value) / self.reward_scale

    # The steps of `learn`.

    def _with_first_baseline(self, state: PPOState, rollout: Rollout) -> PPOState:
        """A new critic says that rewards and terminations go on at the first rollout's rates.

        While every step pays the same, that is exact. So the advantages are 0, and the policy keeps
        its entropy until there is something to learn.
        """
        if not self.normalize_values:
            return state
        spec, normalizer = state.spec, state.value_normalizer
        rates = map(spec.masked_mean(rollout.valid), (rollout.reward, rollout.terminated))
        reward, ending = spec.mean(tuple(rates))
        discount = jax.lax.stop_gradient(self.gamma) * (1 - ending)
        horizon = jnp.where(discount < 1, 1 / jnp.maximum(1 - discount, 1e-6), 0)
        value = self.reward_scale * reward * horizon
        mean = jnp.where(normalizer.count == 0, value, cast(Array, normalizer.mean))
        return state._replace(value_normalizer=normalizer._replace(mean=mean))

    def _following_returns(self, state: PPOState, returns: Array, valid: Array) -> PPOState:
        if not self.normalize_values:
            return state
        scaled, axis_name = returns * self.reward_scale, state.spec.axis_name
        normalizer = state.value_normalizer.update(scaled, valid, axis_name)
        return state._replace(value_normalizer=normalizer)

    def _in_critics_units(self, state: PPOState, returns: Array) -> Array:
        return state.value_normalizer.normalize(returns * self.reward_scale, clip=jnp.inf)

    def _learning_rate(self, state: PPOState) -> Array:
        if self.schedule == "anneal":
            return super()._learning_rate(state)
        return self.learning_rate * state.rate_factor

    def _mask(self, state: PPOState, obs: Obs) -> Tree | None:
        if (obeys := state.obeys_mask) is None:
            return None
        return jax.tree.map(lambda allowed: (allowed != 0) | ~obeys, find_mask(obs))

    # The networks, and the start of a run.

    def _actor(self, spec: Spec) -> Network:
        space = spec.action_space
        deviations = distributions.count_continuous(space) if self.state_dependent_std else 0
        return self.make_actor(spec, distributions.count_outputs(space) + deviations)

    def _critic(self, params: Params, obs: Obs, carry: Carry) -> Array:
        return cast(Array, self.make_critic().apply(params["critic"], obs, carry))[:, 0]

    def init(self, key: Key, spec: Spec) -> tuple[PPOState, None]:
        actor_key, critic_key, gru_key = jax.random.split(key, 3)
        obs, carry = spec.blank_obs(), self.initial_carry(1)
        params: Params = {
            "actor": self._actor(spec).init(actor_key, obs, carry),
            "critic": self.make_critic().init(critic_key, obs, carry),
        }
        if continuous := distributions.count_continuous(spec.action_space):
            params["log_std"] = jnp.full(continuous, self.initial_log_std, jnp.float32)
        obeys_mask = None
        with contextlib.suppress(MaskMisfit):  # `check` refuses a mask that does not fit
            obeys_mask = jnp.array(True) if fitting_mask(spec) else None
        state = PPOState(
            **self._first_state(gru_key, spec, params)._asdict(),
            value_normalizer=Normalizer.create(jnp.zeros((), jnp.float32)),
            rate_factor=jnp.ones((), jnp.float32),
            obeys_mask=obeys_mask,
        )
        return state, None

    def transfer(self, fresh: PPOState, trained: PPOState) -> PPOState:
        return super().transfer(fresh, trained)._replace(value_normalizer=trained.value_normalizer)

    def transfer_actor(self, fresh: PPOState, trained: PPOState) -> PPOState:
        normalizer = self.actor_statistics(fresh.spec, fresh.normalizer, trained.normalizer)
        params = trained.params | {"critic": fresh.params["critic"]}
        return fresh._replace(params=params, normalizer=normalizer)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        for name in ("gamma", "gae_lambda"):
            check_float(name, getattr(self, name), 0, 1)
        for name in ("entropy_bonus", "value_weight"):
            check_float(name, getattr(self, name), 0)
        for name in ("target_kl", "clip", "reward_scale"):
            check_float(name, getattr(self, name), 0, above=True)
        if self.value_clip is not None:
            check_float("value_clip", self.value_clip, 0, above=True)
        check_float("initial_log_std", self.initial_log_std, -20, 20)
        for part in jax.tree.leaves(spec.action_space.parts):
            if self.squash and isinstance(part, Box) and not part.bounded:
                raise UsageError(f"squash needs finite bounds on actions, not {part}. Set some.")
