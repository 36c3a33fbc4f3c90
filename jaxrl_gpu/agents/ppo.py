"""Proximal policy optimisation (Schulman et al., 2017)."""

import contextlib
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_gpu import control, trees
from jaxrl_gpu.agents import parts
from jaxrl_gpu.agents.base import Rollout, Spec
from jaxrl_gpu.agents.parts import distributions
from jaxrl_gpu.agents.parts.gradients import gradient
from jaxrl_gpu.agents.parts.masks import MaskMisfit, find_mask, fitting_mask
from jaxrl_gpu.agents.parts.optimizers import adapt_to_kl
from jaxrl_gpu.agents.parts.recurrence import GRU, Batch, Feedforward, Recurrent, Seen
from jaxrl_gpu.agents.parts.returns import next_values
from jaxrl_gpu.errors import UsageError, whole, within
from jaxrl_gpu.kernels.mlp.batches import take_rows
from jaxrl_gpu.networks import MLP, Network
from jaxrl_gpu.normalizer import Normalizer, standardize
from jaxrl_gpu.trees import Action, Carry, Key, Metrics, Obs, Params, Tree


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


class PPO(parts.ActorCritic[PPOState, None]):
    """PPO, for every action space. A variant overrides `advantages` or `loss`."""

    learning_rate: float = 2e-3
    """The optimiser's step size, at the start."""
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
    """The state of a GRU that the actor and the critic read. 0: none."""

    def act(
        self, state: PPOState, key: Key, carry: Carry, obs: Obs, explore: bool
    ) -> tuple[Carry, Action, Array]:
        obs, mask = state.normalizer.normalize(obs), _mask(state, obs)
        carry = self._recurrence(state.spec).step(state.params, carry, obs)
        policy = self.distribution(state.params, state.spec, Seen(obs, carry, mask))
        action = policy.sample(key) if explore else policy.mode()
        return carry, distributions.shaped(state.spec.action_space, action), policy.log_prob(action)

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
        value_loss = parts.squared_error(value, batch.target)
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
        value, next_value = self._values(state, rollout)
        advantage = self.advantages(rollout, value, next_value)
        state, batch = self._batch(state, rollout, advantage, returns=value + advantage)
        rate = self._learning_rate(state)

        def step(state: PPOState, rows: Array) -> tuple[PPOState, Metrics]:
            grads, metrics = self._gradient(state, *take_rows((batch, rollout.carry), rows))
            grads = parts.clip_gradients(grads, self.max_grad_norm)
            optimizer = self.optimizer(rate)
            params, opt_state = parts.descend(optimizer, grads, state.params, state.opt_state)
            return state._replace(params=params, opt_state=opt_state), metrics

        order = parts.minibatches(key, len(batch.valid), self.num_epochs, self.num_minibatches)
        state, metrics = control.scan(step, state, order, unroll=2)
        metrics = trees.reduce_together(jnp.mean, metrics) | {"learning_rate": rate}
        return self._after_update(state, rollout, metrics), None, metrics

    def distribution(
        self, params: Params, spec: Spec, seen: Seen | Batch
    ) -> distributions.Distribution:
        """π(·|obs), over the actions that the mask allows."""
        outputs = cast(Array, self._actor(spec).apply(params["actor"], seen.obs, seen.carry))
        log_std = params.get("log_std")
        return distributions.distribution_over(spec.action_space, outputs, log_std, seen.mask)

    def value(self, state: PPOState, obs: Obs, carry: Carry = None) -> Array:
        """The critic's estimate of the discounted return, in the environment's units.

        `carry` is the one that `act` returned for `obs`.
        """
        value = self._critic(state.params, state.normalizer.normalize(obs), carry)
        return state.value_normalizer.restore(value) / self.reward_scale

    # The steps of `learn`.

    def _values(self, state: PPOState, rollout: Rollout) -> tuple[Array, Array]:
        """V(obs) and V(next_obs), which count as data: no derivative goes through them."""
        agent, state, rollout = jax.lax.stop_gradient((self, state, rollout))
        recurrence, normalize = self._recurrence(state.spec), state.normalizer.normalize
        done = rollout.terminated | rollout.truncated
        carries = recurrence.unroll(state.params, rollout.carry, normalize(rollout.obs), done)

        def value_after(inputs: tuple[Carry, Obs]) -> Array:
            carry, obs = inputs
            return agent.value(state, obs, recurrence.step(state.params, carry, normalize(obs)))

        value = agent.value(state, trees.merge_leading(rollout.obs), trees.merge_leading(carries))
        value = value.reshape(done.shape)
        later = carries, rollout.next_obs
        return value, next_values(value_after, value, later, rollout.truncated)

    def _batch(
        self, state: PPOState, rollout: Rollout, advantage: Array, returns: Array
    ) -> tuple[PPOState, Batch]:
        """The rollout in the networks' units. The critic's follow the returns."""
        valid, axis_name = rollout.valid, state.spec.axis_name
        returns = returns * self.reward_scale
        if self.normalize_values:
            normalizer = state.value_normalizer.update(returns, valid, axis_name)
            state = state._replace(value_normalizer=normalizer)
        steps = Batch(
            obs=trees.masked(valid, state.normalizer.normalize(rollout.obs)),
            action=trees.masked(valid, rollout.action),
            log_prob=trees.masked(valid, cast(Array, rollout.extras)),
            advantage=trees.masked(valid, standardize(advantage, valid, axis_name)),
            target=trees.masked(valid, state.value_normalizer.normalize(returns, clip=jnp.inf)),
            valid=valid,
            done=rollout.terminated | rollout.truncated,
            mask=_mask(state, rollout.obs),
        )
        return state, self._recurrence(state.spec).to_rows(steps)

    def _gradient(self, state: PPOState, rows: Batch, carry: Carry) -> tuple[Params, Metrics]:
        def loss(params: Params, spec: Spec, rows: Batch, carry: Carry) -> tuple[Array, Metrics]:
            batch = self._recurrence(spec).to_steps(params, rows, carry)
            return self.loss(params, state._replace(spec=spec), batch)

        return gradient(loss, state.params, state.spec, rows, carry)

    def _learning_rate(self, state: PPOState) -> Array:
        if self.schedule == "anneal":
            progress = jnp.minimum(state.updates / state.spec.num_updates, 1)
            return self.learning_rate * (1 - progress * (1 - self.final_rate_fraction))
        return self.learning_rate * state.rate_factor

    def _after_update(self, state: PPOState, rollout: Rollout, metrics: Metrics) -> PPOState:
        if self.schedule == "adaptive":
            factor = adapt_to_kl(state.rate_factor, metrics["kl"], self.target_kl)
            state = state._replace(rate_factor=factor)
        # The statistics move last, so that the loss sees observations as the actor saw them.
        if self.normalize_obs:
            normalizer = state.normalizer.update(rollout.obs, rollout.valid, state.spec.axis_name)
            state = state._replace(normalizer=normalizer)
        return state._replace(updates=state.updates + 1)

    # The networks, and the start of a run.

    def _actor(self, spec: Spec) -> Network:
        return self.make_actor(spec, distributions.count_outputs(spec.action_space))

    def _critic(self, params: Params, obs: Obs, carry: Carry) -> Array:
        return cast(Array, self.make_critic().apply(params["critic"], obs, carry))[:, 0]

    def _recurrence(self, spec: Spec) -> Feedforward:
        if not self.gru_size:
            return Feedforward()
        embed = Network(self.seen_by_actor(spec), self.encoder, None, MLP((), self.gru_size))
        return Recurrent(GRU(embed, self.gru_size))

    def initial_carry(self, batch: int) -> Array | None:
        return jnp.zeros((batch, self.gru_size), jnp.float32) if self.gru_size else None

    def init(self, key: Key, spec: Spec) -> tuple[PPOState, None]:
        actor_key, critic_key, gru_key = jax.random.split(key, 3)
        obs, carry = spec.blank_obs(), self.initial_carry(1)
        params: Params = {
            "actor": self._actor(spec).init(actor_key, obs, carry),
            "critic": self.make_critic().init(critic_key, obs, carry),
            **self._recurrence(spec).init(gru_key, obs),
        }
        if continuous := distributions.count_continuous(spec.action_space):
            params["log_std"] = jnp.full(continuous, self.initial_log_std, jnp.float32)
        obeys_mask = None
        with contextlib.suppress(MaskMisfit):  # `check` refuses a mask that does not fit
            obeys_mask = jnp.array(True) if fitting_mask(spec) else None
        state = PPOState(
            spec=spec,
            params=params,
            opt_state=self.optimizer(self.learning_rate).init(params),
            normalizer=self.make_normalizer(spec),
            value_normalizer=Normalizer.create(jnp.zeros((), jnp.float32)),
            rate_factor=jnp.ones((), jnp.float32),
            updates=jnp.zeros((), jnp.int32),
            obeys_mask=obeys_mask,
        )
        return state, None

    def transfer(self, fresh: PPOState, trained: PPOState) -> PPOState:
        return fresh._replace(
            params=trained.params,
            normalizer=trained.normalizer,
            value_normalizer=trained.value_normalizer,
        )

    def transfer_actor(self, fresh: PPOState, trained: PPOState) -> PPOState:
        normalizer = self.actor_statistics(fresh.spec, fresh.normalizer, trained.normalizer)
        params = trained.params | {"critic": fresh.params["critic"]}
        return fresh._replace(params=params, normalizer=normalizer)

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
        rows, what, sizes = spec.num_envs, "num_envs", f"{spec.num_envs}"
        if not whole("gru_size", self.gru_size, 0):  # a GRU's minibatch takes whole sequences
            rows, what = rows * self.rollout_length, "num_envs × rollout_length"
            sizes += f" × {self.rollout_length}"
        if rows % whole("num_minibatches", self.num_minibatches):
            each = " on each device" if spec.num_devices > 1 else ""
            raise UsageError(
                f"num_minibatches ({self.num_minibatches}) must divide {what} ({sizes}{each}). "
                "Change one of them."
            )
        fitting_mask(spec)


def _mask(state: PPOState, obs: Obs) -> Tree | None:
    if (obeys := state.obeys_mask) is None:
        return None
    return jax.tree.map(lambda allowed: (allowed != 0) | ~obeys, find_mask(obs))
