"""The base of off-policy actor-critics: warm-up, replay, twin critics and target networks."""

import abc
import functools
import math
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_gpu.agents.base import ACTIVE, Rollout, Spec
from jaxrl_gpu.agents.parts.actor_critic import ActorCritic
from jaxrl_gpu.agents.parts.gradients import descend
from jaxrl_gpu.errors import UsageError, check_divides, check_float, check_int
from jaxrl_gpu.networks import Network
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.replay import Replay, Sample
from jaxrl_gpu.spaces import Box
from jaxrl_gpu.support import control, trees
from jaxrl_gpu.support.trees import Carry, Key, Loss, Metrics, Obs, Params, T, Tree


class OffPolicyState(NamedTuple):
    spec: Spec
    params: Params
    """Weights of "actor", "critics" (two, stacked) and anything else that the actor's loss trains.

    Entries named `*_statistics` get no gradient. A loss sets one by returning it as a metric.
    """
    opt_state: dict[str, optax.OptState]
    targets: Params
    """Target networks: moving averages of some of `params`."""
    normalizer: Normalizer
    gradient_steps: Array


_Update = tuple[OffPolicyState, Metrics]
_LossFunction = Callable[[Params, OffPolicyState, Sample, Key], Loss]


class OffPolicy(ActorCritic[OffPolicyState, Replay]):
    """A subclass writes `action`, `critic_loss` and `actor_loss`.

    All three see normalised observations. A batch's rewards are multiplied by `reward_scale`.
    """

    learning_rate: float = 3e-4
    """Initial learning rate of all networks."""
    final_rate_fraction: float = 1.0
    """Final learning rate of the cosine decay, as a fraction of the initial one."""
    gamma: float = 0.99
    """Discount factor."""
    tau: float = 0.005
    """Polyak averaging coefficient of the target networks."""
    rollout_length: int = 1
    """Steps of each environment between two rounds of gradient steps."""
    updates_per_step: int | float = 1
    """Gradient steps per step of the vectorised environment. 0.25 needs a rollout_length of 4."""
    batch_size: int = 256
    """Transitions per gradient step, over all devices."""
    buffer_size: int = 1_000_000
    """Capacity of the replay buffer in transitions, over all devices."""
    warmup_steps: int = 5_000
    """Steps of uniformly random actions, over all environments, before learning starts."""
    n_steps: int = 1
    """Length of the n-step returns in the critics' targets."""
    actor_every: int = 1
    """Policy delay: gradient steps of the critics per gradient step of the actor."""
    reward_scale: float = 1.0
    """Multiplier of rewards."""
    normalize_obs: bool = True
    """Normalise observations by their running mean and standard deviation."""
    layer_norm: bool = False
    """LayerNorm in the critics' hidden layers."""
    hidden_sizes: tuple[int, ...] = (256, 256)

    off_policy = True
    outputs_per_action: ClassVar[int] = 1
    """The actor's outputs for each dimension of the action."""
    with_targets: ClassVar[tuple[str, ...]] = ("critics",)
    """The entries of `params` that have a target network."""
    delays_targets: ClassVar[bool] = False
    """Update the target networks only together with the actor, as TD3 does."""

    @abc.abstractmethod
    def action(self, params: Params, spec: Spec, obs: Obs, key: Key | None) -> Array:
        """`[row, size]` actions in [-1, 1]. With a key, they explore."""

    @abc.abstractmethod
    def critic_loss(self, params: Params, state: OffPolicyState, batch: Sample, key: Key) -> Loss:
        """The loss of `params["critics"]`, and metrics to log."""

    @abc.abstractmethod
    def actor_loss(self, params: Params, state: OffPolicyState, batch: Sample, key: Key) -> Loss:
        """The loss of the other entries of `params`, and metrics to log."""

    def apply_actor(self, params: Params, spec: Spec, obs: Obs) -> Array:
        """The actor's raw outputs. `params` may also be the targets."""
        return cast(Array, self._actor(spec).apply(params["actor"], obs))

    def apply_critics(self, params: Params, obs: Obs, action: Array) -> Array:
        """Both critics' values, as `[2, row]`. `params` may also be the targets."""
        each = jax.vmap(self.make_critic(self.layer_norm).apply, (0, None, None))
        return cast(Array, each(params["critics"], obs, action))[..., 0]

    def act(
        self, state: OffPolicyState, key: Key, carry: Carry, obs: Obs, explore: bool
    ) -> tuple[Carry, Array, None]:
        obs = state.normalizer.normalize(obs)
        if explore:
            carry, action = self._explore(state.params, state.spec, obs, key, carry)
            uniform = jax.random.uniform(key, action.shape, action.dtype, -1, 1)
            action = jnp.where(state.gradient_steps == 0, uniform, action)
        else:
            carry, action = None, self.action(state.params, state.spec, obs, None)
        return carry, action.reshape(-1, *action_box(state.spec).shape), None

    def _explore(
        self, params: Params, spec: Spec, obs: Obs, key: Key, carry: Carry
    ) -> tuple[Carry, Array]:
        return None, self.action(params, spec, obs, key)

    def learn(
        self, state: OffPolicyState, memory: Replay, key: Key, rollout: Rollout
    ) -> tuple[OffPolicyState, Replay, Metrics]:
        spec, memory = state.spec, memory.add(rollout)
        if self.normalize_obs:
            normalizer = state.normalizer.update(rollout.obs, rollout.valid, spec.axis_name)
            state = state._replace(normalizer=normalizer)
        warmup = min(-(-self.warmup_steps // (spec.num_envs * spec.num_devices)), 2**31 - 1)
        ready = memory.steps >= warmup

        @jax.jit  # so that it is traced once
        def train(state: OffPolicyState, ready: Array) -> _Update:
            state, metrics = self._train(state, memory, key, ready)
            metrics[ACTIVE] = jnp.float32(1)
            return state, trees.where(ready, metrics, trees.zeros_like(metrics))

        def wait(state: OffPolicyState, ready: Array) -> _Update:
            _, metrics = train.eval_shape(state, ready)
            return state, trees.zeros_like(metrics)

        state, metrics = control.by_platform(
            gpu=lambda: train(state, ready),
            other=lambda: jax.lax.cond(ready, train, wait, state, jnp.bool_(True)),
        )
        return state, memory, metrics

    def _train(self, state: OffPolicyState, memory: Replay, key: Key, ready: Array) -> _Update:
        """One rollout's gradient steps. Unless `ready`, each is computed and discarded."""
        size = self.batch_size // state.spec.num_devices

        def update(state: OffPolicyState, key: Key, with_actor: bool | None) -> _Update:
            key, sample_key = jax.random.split(key)
            batch = memory.sample(sample_key, size, self.gamma, self.n_steps)
            learned, metrics = self._update(state, key, batch, with_actor)
            return trees.where(ready, learned, state), metrics

        def one_round(state: OffPolicyState, keys: Key) -> _Update:
            """One step with the actor, and `actor_every - 1` steps without."""
            state, first = update(state, keys[0], with_actor=True)
            state, rest = jax.lax.scan(functools.partial(update, with_actor=False), state, keys[1:])
            return state, jax.tree.map(jnp.append, first, rest)

        # If the actor's steps are known at trace time, a GPU need not compute and discard the others.
        keys = jax.random.split(key, self._updates)
        if self.actor_every == 1:
            state, metrics = control.scan(functools.partial(update, with_actor=True), state, keys)
        elif self._updates % self.actor_every == 0:
            state, metrics = control.scan(one_round, state, keys.reshape(-1, self.actor_every))
        else:
            state, metrics = control.scan(functools.partial(update, with_actor=None), state, keys)
        return state, trees.reduce_together(jnp.mean, metrics)

    def _update(
        self, state: OffPolicyState, key: Key, batch: Sample, with_actor: bool | None
    ) -> _Update:
        """A step of the critics, and one of the actor if `with_actor`. None: if one is due."""
        critic_key, actor_key = jax.random.split(key)
        batch = batch._replace(
            obs=state.normalizer.normalize(batch.obs),
            next_obs=state.normalizer.normalize(batch.next_obs),
            reward=self._reward_factor(state) * batch.reward,
        )
        state, metrics = self._descend(self.critic_loss, ["critics"], state, batch, critic_key)
        state = state if self.delays_targets else self._update_targets(state)

        def update_actor(before: _Update) -> _Update:
            state, _ = before
            names = _trainable(state.params).keys() - {"critics"}
            state, actor_metrics = self._descend(self.actor_loss, names, state, batch, actor_key)
            # The other steps count as 0, so this makes the mean over steps one over the actor's steps.
            scaled = {name: self.actor_every * value for name, value in actor_metrics.items()}
            return self._update_targets(state) if self.delays_targets else state, scaled

        _, shapes = jax.eval_shape(self.actor_loss, state.params, state, batch, actor_key)
        due = state.gradient_steps % self.actor_every == 0 if with_actor is None else with_actor
        zeros = trees.zeros_like(_trainable(shapes))
        state, actor_metrics = control.when(due, update_actor, (state, zeros))
        return state._replace(gradient_steps=state.gradient_steps + 1), metrics | actor_metrics

    def _descend(
        self,
        loss: _LossFunction,
        names: Iterable[str],
        state: OffPolicyState,
        batch: Sample,
        key: Key,
    ) -> _Update:
        """One gradient step of the entries `names` of `params`."""
        own = {name: state.params[name] for name in names}
        grad_fn = jax.grad(lambda own: loss(state.params | own, state, batch, key), has_aux=True)
        grads, metrics = grad_fn(own)
        optimizer = self.optimizer(self._learning_rate(state))
        statistics = {name: metrics.pop(name) for name in metrics.keys() - _trainable(metrics)}
        params, opt_state = state.params | statistics, dict(state.opt_state)
        for name, grad in state.spec.mean(control.together(grads)).items():
            weights, opt_state[name] = descend(optimizer, grad, params[name], opt_state[name])
            params[name] = self._project(name, weights)
        return state._replace(params=params, opt_state=opt_state), metrics

    def _project(self, name: str, weights: Tree) -> Tree:
        """Projects an entry of `params` back onto its constraint after a gradient step."""
        return weights

    def _learning_rate(self, state: OffPolicyState) -> Array | float:
        if not isinstance(self.final_rate_fraction, Array) and self.final_rate_fraction == 1:
            return self.learning_rate  # a plain number for `optimizer`, and no work on a GPU
        steps = state.spec.num_updates * self._updates
        decay = optax.cosine_decay_schedule(self.learning_rate, steps, self.final_rate_fraction)
        return jnp.asarray(decay(state.gradient_steps))

    def _reward_factor(self, state: OffPolicyState) -> Array | float:
        """The multiplier from the environment's rewards to the critics'."""
        return self.reward_scale

    def _update_targets(self, state: OffPolicyState) -> OffPolicyState:
        learned = {name: state.params[name] for name in state.targets}
        targets = optax.incremental_update(learned, state.targets, self.tau)
        return state._replace(targets=cast(Params, targets))

    @property
    def _updates(self) -> int:
        return round(self.updates_per_step * self.rollout_length)

    def _actor(self, spec: Spec) -> Network:
        return self.make_actor(spec, self.outputs_per_action * action_box(spec).size)

    def init_params(self, key: Key, spec: Spec) -> Params:
        """The initial weights. A subclass may add entries, which then learn from `actor_loss`."""
        keys, obs = jax.random.split(key, 3), spec.blank_obs()
        action = jnp.zeros((1, *action_box(spec).shape), jnp.float32)
        each = jax.vmap(self.make_critic(self.layer_norm).init, (0, None, None))
        actor = self._actor(spec).init(keys[0], obs)
        return {"actor": actor, "critics": each(keys[1:], obs, action)}

    def init(self, key: Key, spec: Spec) -> tuple[OffPolicyState, Replay]:
        params, optimizer = self.init_params(key, spec), self.optimizer(self.learning_rate)
        state = OffPolicyState(
            spec=spec,
            params=params,
            opt_state={name: optimizer.init(part) for name, part in _trainable(params).items()},
            targets={name: jax.tree.map(jnp.copy, params[name]) for name in self.with_targets},
            normalizer=self.make_normalizer(spec),
            gradient_steps=jnp.zeros((), jnp.uint32),
        )
        capacity = -(-self.buffer_size // spec.num_devices)
        return state, Replay.create(spec.obs, spec.action_space, capacity, spec.num_envs)

    def transfer(self, fresh: OffPolicyState, trained: OffPolicyState) -> OffPolicyState:
        # The schedule restarts. A count of 0 would make the warm-up's actions random.
        steps = jnp.minimum(trained.gradient_steps, 1)
        return trained._replace(opt_state=fresh.opt_state, gradient_steps=steps)

    def transfer_actor(self, fresh: OffPolicyState, trained: OffPolicyState) -> OffPolicyState:
        normalizer = self.actor_statistics(fresh.spec, fresh.normalizer, trained.normalizer)
        critics = {name: part for name, part in fresh.params.items() if name.startswith("critics")}
        params = trained.params | critics
        targets = {name: jax.tree.map(jnp.copy, params[name]) for name in fresh.targets}
        return fresh._replace(params=params, targets=targets, normalizer=normalizer)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        space, agent = spec.action_space, type(self).__name__
        if not isinstance(space, Box):
            raise UsageError(f"{agent} needs continuous actions in one Box, not {space}. Use PPO.")
        if not space.bounded:
            raise UsageError(
                f"{agent} needs finite bounds on actions, not {space}. Set some: for a batched "
                "simulator, in its single_action_space."
            )
        for name in ("n_steps", "actor_every", "batch_size", "buffer_size"):
            check_int(name, getattr(self, name))
        check_int("warmup_steps", self.warmup_steps, 0)
        for name in ("gamma", "tau", "final_rate_fraction"):
            check_float(name, getattr(self, name), 0, 1)
        check_float("learning_rate", self.learning_rate, 0)
        check_float("reward_scale", self.reward_scale, 0, above=True)
        check_float("updates_per_step", self.updates_per_step, 0, 100_000, above=True)
        if not math.isclose(self.updates_per_step * self.rollout_length, self._updates):
            raise UsageError(
                f"updates_per_step × rollout_length ({self.updates_per_step} × "
                f"{self.rollout_length}) must be an integer. Change one of the two."
            )
        check_divides("num_devices", spec.num_devices, "batch_size", self.batch_size)
        if self.buffer_size < (envs := spec.num_envs * spec.num_devices):
            raise UsageError(f"buffer_size ({self.buffer_size}) must be at least num_envs, {envs}.")


def _trainable(entries: dict[str, T]) -> dict[str, T]:
    return {name: entry for name, entry in entries.items() if not name.endswith("_statistics")}


def action_box(spec: Spec) -> Box:
    return cast(Box, spec.action_space)  # `check` refuses any other
