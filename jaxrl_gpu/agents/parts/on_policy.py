"""The base of on-policy agents: epochs of minibatches over each rollout, and an optional GRU."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_gpu.agents.base import Rollout, Spec
from jaxrl_gpu.agents.parts.actor_critic import ActorCritic
from jaxrl_gpu.agents.parts.distributions import MaskMismatch, find_mask, has_mask
from jaxrl_gpu.agents.parts.gradients import clip_gradients, descend, gradient, minibatches
from jaxrl_gpu.agents.parts.returns import next_values
from jaxrl_gpu.errors import UsageError, check_float, check_int
from jaxrl_gpu.kernels.ops.networks.batches import take_rows
from jaxrl_gpu.networks import GRU, MLP, Network
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.spaces import ACTION_MASK, without_privileged
from jaxrl_gpu.support import control, trees
from jaxrl_gpu.support.trees import Action, Carry, Key, Loss, Metrics, Obs, Params, Tree

State = TypeVar("State", bound=Any)
"""A `NamedTuple` with at least the fields of `OnPolicyState`."""
_UNUSED = cast(Array, None)


class OnPolicyState(NamedTuple):
    spec: Spec
    params: Params
    opt_state: optax.OptState
    normalizer: Normalizer
    updates: Array


class PolicyInput(NamedTuple):
    """The fields of a `Batch` that a policy reads."""

    obs: Obs
    carry: Carry
    mask: Tree | None


class Batch(NamedTuple):
    """A minibatch for an on-policy loss. Fields that an agent does not use are None."""

    obs: Obs
    """Normalised observations."""
    action: Action
    valid: Array
    done: Array
    log_prob: Array = _UNUSED
    """The action's log-probability under the policy that took it."""
    advantage: Array = _UNUSED
    """Standardised over the rollout."""
    target: Array = _UNUSED
    """The critic's regression target, in the critic's units."""
    value: Array = _UNUSED
    """The critic's output before this update."""
    carry: Carry = None
    """The GRU's state after `obs`."""
    mask: Tree | None = None
    """The observation's `action_mask`, unnormalised."""


class OnPolicy(ActorCritic[State, None]):
    """A subclass writes `loss`, and a `learn` that computes targets and calls `_train_epochs`."""

    learning_rate: float = 2e-3
    """Initial learning rate."""
    final_rate_fraction: float = 0.05
    """Final learning rate of the linear decay, as a fraction of the initial one."""
    rollout_length: int = 16
    """Steps of each environment per update (the horizon)."""
    num_epochs: int = 2
    """Epochs over each rollout."""
    num_minibatches: int = 8
    """Minibatches per epoch. Must divide num_envs × rollout_length."""
    max_grad_norm: float = 1.0
    """Gradients are clipped to this global norm."""
    normalize_obs: bool = True
    """Normalise observations by their running mean and standard deviation."""
    gru_size: int = 0
    """Hidden size of a GRU that the networks read, for a recurrent policy. 0 disables it."""

    @abc.abstractmethod
    def loss(self, params: Params, state: State, batch: Batch) -> Loss:
        """The loss of all `params` on a minibatch, and metrics to log."""

    def _policy_input(self, state: State, carry: Carry, obs: Obs) -> PolicyInput:
        """The networks' inputs, from the environment's `obs` and the `carry` before it."""
        normalized = state.normalizer.normalize(obs)
        carry = self._apply_gru(state.params, state.spec, carry, normalized)
        return PolicyInput(obs=normalized, carry=carry, mask=self._mask(state, obs))

    def _mask(self, state: State, obs: Obs) -> Tree | None:
        return find_mask(obs) if has_mask(state.spec) else None

    def _values(
        self, state: State, rollout: Rollout, value_of: Callable[[Self, State, Obs, Carry], Array]
    ) -> tuple[Array, Array]:
        """V(obs) and V(next_obs) as `[time, env]`, with gradients stopped."""
        agent, state, rollout = jax.lax.stop_gradient((self, state, rollout))
        params, spec, normalize = state.params, state.spec, state.normalizer.normalize
        done = rollout.terminated | rollout.truncated
        carries = self._apply_gru(params, spec, rollout.carry, normalize(rollout.obs), done)

        def next_value(inputs: tuple[Carry, Obs]) -> Array:
            carry, obs = inputs
            return value_of(agent, state, obs, self._apply_gru(params, spec, carry, normalize(obs)))

        obs, carry = trees.merge_leading((rollout.obs, carries))
        value = value_of(agent, state, obs, carry).reshape(done.shape)
        return value, next_values(next_value, value, (carries, rollout.next_obs), rollout.truncated)

    def _train_epochs(
        self, state: State, key: Key, rollout: Rollout, **fields: Any
    ) -> tuple[State, Metrics]:
        """Minimises `loss` over the rollout. `fields` are `[time, env]` fields of its `Batch`."""
        rate = self._learning_rate(state)
        fields = {"obs": state.normalizer.normalize(rollout.obs), "action": rollout.action} | fields
        steps = Batch(
            **trees.masked(rollout.valid, fields),
            valid=rollout.valid,
            done=rollout.terminated | rollout.truncated,
            mask=self._mask(state, rollout.obs),
        )
        if self.gru_size:  # a row is one environment's sequence, for backpropagation through time
            batch = trees.swap_leading(steps)._replace(carry=rollout.carry)
        else:
            batch = trees.merge_leading(steps)

        def step(state: State, rows: Array) -> tuple[State, Metrics]:
            def loss(params: Params, spec: Spec, minibatch: Batch) -> Loss:
                if self.gru_size:
                    minibatch = self._unroll(params, spec, minibatch)
                return self.loss(params, state._replace(spec=spec), minibatch)

            grads, metrics = gradient(loss, state.params, state.spec, take_rows(batch, rows))
            grads = clip_gradients(grads, self.max_grad_norm)
            params, opt_state = descend(self.optimizer(rate), grads, state.params, state.opt_state)
            return state._replace(params=params, opt_state=opt_state), metrics

        order = minibatches(key, len(batch.valid), self.num_epochs, self.num_minibatches)
        state, metrics = control.scan(step, state, order, unroll=2)
        metrics = trees.reduce_together(jnp.mean, metrics) | {"learning_rate": rate}
        # The normaliser is updated last, so that the loss sees observations as the actor saw them.
        if self.normalize_obs:
            normalizer = state.normalizer.update(rollout.obs, rollout.valid, state.spec.axis_name)
            state = state._replace(normalizer=normalizer)
        return state._replace(updates=state.updates + 1), metrics

    def _learning_rate(self, state: State) -> Array:
        final = self.learning_rate * self.final_rate_fraction
        schedule = optax.linear_schedule(self.learning_rate, final, state.spec.num_updates)
        return jnp.asarray(schedule(state.updates))

    def _gru(self, spec: Spec) -> GRU:
        embed = Network(self.actor_view(spec), self.encoder, body=None, head=MLP((), self.gru_size))
        return GRU(embed, self.gru_size)

    def _apply_gru(
        self, params: Params, spec: Spec, carry: Carry, obs: Obs, done: Array | None = None
    ) -> Any:
        return self._gru(spec).apply(params["gru"], carry, obs, done) if self.gru_size else None

    def _unroll(self, params: Params, spec: Spec, sequences: Batch) -> Batch:
        """`[env, time]` sequences with their first carries, as single steps with their own."""
        steps = trees.swap_leading(sequences._replace(carry=None))
        carries = self._apply_gru(params, spec, sequences.carry, steps.obs, steps.done)
        return trees.merge_leading(steps._replace(carry=carries))

    def initial_carry(self, batch: int) -> Array | None:
        return jnp.zeros((batch, self.gru_size), jnp.float32) if self.gru_size else None

    def _initial_state(self, gru_key: Key, spec: Spec, params: Params) -> OnPolicyState:
        """The state for the networks' initial `params`, to which it adds the GRU's."""
        if self.gru_size:
            weights = self._gru(spec).init(gru_key, self.initial_carry(1), spec.blank_obs())
            params = params | {"gru": weights}
        opt_state = self.optimizer(self.learning_rate).init(params)
        updates = jnp.zeros((), jnp.int32)
        return OnPolicyState(spec, params, opt_state, self.make_normalizer(spec), updates)

    def transfer(self, fresh: State, trained: State) -> State:
        return fresh._replace(params=trained.params, normalizer=trained.normalizer)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_int("num_epochs", self.num_epochs)
        check_float("final_rate_fraction", self.final_rate_fraction, 0, 1)
        check_float("learning_rate", self.learning_rate, 0)
        check_float("max_grad_norm", self.max_grad_norm, 0, above=True)
        rows, what, sizes = spec.num_envs, "num_envs", f"{spec.num_envs}"
        if not check_int("gru_size", self.gru_size, 0):  # a GRU's minibatch takes entire sequences
            rows, what = rows * self.rollout_length, "num_envs × rollout_length"
            sizes += f" × {self.rollout_length}"
        if rows % check_int("num_minibatches", self.num_minibatches):
            each = " on each device" if spec.num_devices > 1 else ""
            raise UsageError(
                f"num_minibatches ({self.num_minibatches}) must divide {what} ({sizes}{each}). "
                "Change one of them."
            )
        readable = without_privileged(spec.obs), self.actor_view(spec).of(spec.obs)
        if has_mask(spec) and find_mask(readable) is None:
            raise MaskMismatch(
                f"The observation's {ACTION_MASK} is inside a privileged entry, which no actor "
                "reads. Move it out."
            )
