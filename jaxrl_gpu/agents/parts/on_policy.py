"""What agents without replay share: epochs of minibatches over each rollout, and an optional GRU."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_gpu.agents.base import Rollout, Spec
from jaxrl_gpu.agents.parts.actor_critic import ActorCritic
from jaxrl_gpu.agents.parts.gradients import gradient
from jaxrl_gpu.agents.parts.masks import MaskMisfit, find_mask, fitting_mask
from jaxrl_gpu.agents.parts.optimizers import clip_gradients, descend
from jaxrl_gpu.agents.parts.recurrence import GRU, Batch, Feedforward, Recurrent, Seen
from jaxrl_gpu.agents.parts.returns import next_values
from jaxrl_gpu.agents.parts.shuffle import minibatches
from jaxrl_gpu.errors import UsageError, check_float, check_int
from jaxrl_gpu.kernels.ops.networks.batches import take_rows
from jaxrl_gpu.networks import MLP, Network
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.spaces import ACTION_MASK, without_privileged
from jaxrl_gpu.support import control, trees
from jaxrl_gpu.support.trees import Carry, Key, Metrics, Obs, Params, Tree


class OnPolicyState(NamedTuple):
    spec: Spec
    params: Params
    opt_state: optax.OptState
    normalizer: Normalizer
    updates: Array


class _HasItsFields(Protocol):
    """An `OnPolicyState`, or an agent's own with more."""

    @property
    def spec(self) -> Spec: ...
    @property
    def params(self) -> Params: ...
    @property
    def opt_state(self) -> optax.OptState: ...
    @property
    def normalizer(self) -> Normalizer: ...
    @property
    def updates(self) -> Array: ...
    @property
    def _replace(self) -> Callable[..., Self]: ...


State = TypeVar("State", bound=_HasItsFields)


class OnPolicy(ActorCritic[State, None]):
    """A subclass writes `loss`. Its `learn` labels the rollout's steps, and hands them to `_fit`."""

    learning_rate: float = 2e-3
    """The optimiser's step size, at the start."""
    final_rate_fraction: float = 0.05
    """The share of the learning rate that annealing ends at."""
    rollout_length: int = 16
    """Steps of every environment per update."""
    num_epochs: int = 2
    """Passes over each rollout."""
    num_minibatches: int = 8
    """Gradient steps per pass. It must divide num_envs × rollout_length."""
    max_grad_norm: float = 1.0
    """Gradients with a larger norm are scaled down to it."""
    normalize_obs: bool = True
    """Standardise observations by their running statistics."""
    gru_size: int = 0
    """The state of a GRU that the networks read. 0: none."""

    @abc.abstractmethod
    def loss(self, params: Params, state: State, batch: Batch) -> tuple[Array, Metrics]:
        """What all of `params` minimise over a minibatch, and what to log."""

    def _see(self, state: State, carry: Carry, obs: Obs) -> Seen:
        """The networks' inputs, from the environment's `obs` and the `carry` before it."""
        normalised = state.normalizer.normalize(obs)
        carry = self._recurrence(state.spec).step(state.params, carry, normalised)
        return Seen(normalised, carry, self._mask(state, obs))

    def _mask(self, state: State, obs: Obs) -> Tree | None:
        return find_mask(obs) if fitting_mask(state.spec) else None

    def _values(
        self, state: State, rollout: Rollout, value_of: Callable[[Self, State, Obs, Carry], Array]
    ) -> tuple[Array, Array]:
        """V(obs) and V(next_obs), which count as data: no derivative goes through them."""
        agent, state, rollout = jax.lax.stop_gradient((self, state, rollout))
        recurrence, normalize = self._recurrence(state.spec), state.normalizer.normalize
        done = rollout.terminated | rollout.truncated
        carries = recurrence.unroll(state.params, rollout.carry, normalize(rollout.obs), done)

        def value_after(inputs: tuple[Carry, Obs]) -> Array:
            carry, obs = inputs
            return value_of(agent, state, obs, recurrence.step(state.params, carry, normalize(obs)))

        value = value_of(agent, state, *trees.merge_leading((rollout.obs, carries)))
        value = value.reshape(done.shape)
        later = carries, rollout.next_obs
        return value, next_values(value_after, value, later, rollout.truncated)

    def _fit(
        self, state: State, key: Key, rollout: Rollout, **labels: Any
    ) -> tuple[State, Metrics]:
        """One update. `labels` are `[time, env]` fields of the `Batch` that `loss` reads."""
        recurrence, rate = self._recurrence(state.spec), self._learning_rate(state)
        labels = {"obs": state.normalizer.normalize(rollout.obs), "action": rollout.action} | labels
        steps = Batch(
            **trees.masked(rollout.valid, labels),
            valid=rollout.valid,
            done=rollout.terminated | rollout.truncated,
            mask=self._mask(state, rollout.obs),
        )
        batch = recurrence.to_rows(steps)

        def step(state: State, rows: Array) -> tuple[State, Metrics]:
            grads, metrics = self._gradient(state, *take_rows((batch, rollout.carry), rows))
            grads = clip_gradients(grads, self.max_grad_norm)
            params, opt_state = descend(self.optimizer(rate), grads, state.params, state.opt_state)
            return state._replace(params=params, opt_state=opt_state), metrics

        order = minibatches(key, len(batch.valid), self.num_epochs, self.num_minibatches)
        state, metrics = control.scan(step, state, order, unroll=2)
        metrics = trees.reduce_together(jnp.mean, metrics) | {"learning_rate": rate}
        # The statistics move last, so that the loss sees observations as the actor saw them.
        if self.normalize_obs:
            normalizer = state.normalizer.update(rollout.obs, rollout.valid, state.spec.axis_name)
            state = state._replace(normalizer=normalizer)
        return state._replace(updates=state.updates + 1), metrics

    def _gradient(self, state: State, rows: Batch, carry: Carry) -> tuple[Params, Metrics]:
        def loss(params: Params, spec: Spec, rows: Batch, carry: Carry) -> tuple[Array, Metrics]:
            batch = self._recurrence(spec).to_steps(params, rows, carry)
            return self.loss(params, state._replace(spec=spec), batch)

        return gradient(loss, state.params, state.spec, rows, carry)

    def _progress(self, state: State) -> Array:
        return jnp.minimum(state.updates / state.spec.num_updates, 1)

    def _learning_rate(self, state: State) -> Array:
        return self.learning_rate * (1 - self._progress(state) * (1 - self.final_rate_fraction))

    def _recurrence(self, spec: Spec) -> Feedforward:
        if not self.gru_size:
            return Feedforward()
        embed = Network(self.actor_view(spec), self.encoder, None, MLP((), self.gru_size))
        return Recurrent(GRU(embed, self.gru_size))

    def initial_carry(self, batch: int) -> Array | None:
        return jnp.zeros((batch, self.gru_size), jnp.float32) if self.gru_size else None

    def _first_state(self, gru_key: Key, spec: Spec, params: Params) -> OnPolicyState:
        """With the GRU's weights added to `params`."""
        params = params | self._recurrence(spec).init(gru_key, spec.blank_obs())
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
        if not check_int("gru_size", self.gru_size, 0):  # a GRU's minibatch takes whole sequences
            rows, what = rows * self.rollout_length, "num_envs × rollout_length"
            sizes += f" × {self.rollout_length}"
        if rows % check_int("num_minibatches", self.num_minibatches):
            each = " on each device" if spec.num_devices > 1 else ""
            raise UsageError(
                f"num_minibatches ({self.num_minibatches}) must divide {what} ({sizes}{each}). "
                "Change one of them."
            )
        readable = without_privileged(spec.obs), self.actor_view(spec).of(spec.obs)
        if fitting_mask(spec) and find_mask(readable) is None:
            raise MaskMisfit(
                f"The observation's {ACTION_MASK} is inside a privileged entry, which no actor "
                "reads. Move it out."
            )
