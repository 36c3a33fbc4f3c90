"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl_gpu.agents.actor_critic import ADAM, ActorCritic, adam_step
from jaxrl_gpu.agents.base import Metrics, Rollout, Spec
from jaxrl_gpu.distributions import Gaussian
from jaxrl_gpu.errors import UsageError, whole, within
from jaxrl_gpu.networks import Network
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.replay import Replay, Sample
from jaxrl_gpu.spaces import Box

Array = jax.Array

_LOG_STD_LOW, _LOG_STD_HIGH = -5.0, 2.0


class SACState(NamedTuple):
    spec: Spec
    params: dict[str, Any]
    """Of "actor", "critics" (two, along a first axis) and "log_alpha"."""
    adam: dict[str, Any]
    targets: Any
    normalizer: Normalizer
    gradient_steps: Array


class SAC(ActorCritic):
    """SAC, for bounded continuous actions."""

    learning_rate: float = 3e-4
    """Adam's step size for the actor, the critics and the temperature."""
    gamma: float = 0.99
    """The discount."""
    tau: float = 0.005
    """How far the target critics move towards the critics in each update."""
    rollout_length: int = 1
    """Steps of every environment between two rounds of updates."""
    updates_per_step: int | float = 1
    """Gradient steps per step of the whole batch of environments. 0.25 needs a rollout_length of 4."""
    batch_size: int = 256
    """Transitions per gradient step, over all devices."""
    buffer_size: int = 1_000_000
    """Transitions kept, over all devices."""
    warmup_steps: int = 5_000
    """Steps of uniformly random actions, over all environments, before learning starts."""
    n_steps: int = 1
    """The critics' targets sum up to this many rewards."""
    actor_every: int = 1
    """The actor and the temperature learn in one of this many gradient steps."""
    initial_alpha: float = 1.0
    """The first temperature: the weight of entropy beside the reward."""
    target_entropy: float = -1.0
    """What the temperature steers the policy's entropy to, per dimension of the action."""
    reward_scale: float = 1.0
    """Rewards are multiplied by this."""
    normalize_obs: bool = True
    """Standardise observations by their running statistics."""
    layer_norm: bool = False
    """LayerNorm in the critics' hidden layers."""
    hidden_sizes: tuple[int, ...] = (256, 256)
    """The layers of the actor, and of each critic."""

    def check(self, spec: Spec) -> None:
        super().check(spec)
        space = spec.action_space
        if not isinstance(space, Box):
            raise UsageError(f"SAC needs continuous actions, not {space}. Use PPO.")
        if not space.bounded:
            raise UsageError(f"SAC needs finite bounds on actions, not {space}. Set some.")
        for name in ("n_steps", "actor_every", "batch_size", "buffer_size"):
            whole(name, getattr(self, name))
        whole("warmup_steps", self.warmup_steps, 0)
        for name in ("gamma", "tau"):
            within(name, getattr(self, name), 0, 1)
        within("learning_rate", self.learning_rate, 0)
        within("target_entropy", self.target_entropy, -100, math.log(2))
        for name in ("initial_alpha", "reward_scale", "updates_per_step"):
            within(name, getattr(self, name), 0, above=True)
        if not math.isclose(self.updates_per_step * self.rollout_length, self._updates):
            raise UsageError(
                f"updates_per_step × rollout_length ({self.updates_per_step} × "
                f"{self.rollout_length}) must be a whole number. Change one of the two."
            )
        if self.batch_size % spec.num_devices:
            raise UsageError(
                f"num_devices ({spec.num_devices}) must divide batch_size ({self.batch_size})."
            )
        if self.buffer_size < (envs := spec.num_envs * spec.num_devices):
            raise UsageError(
                f"buffer_size ({self.buffer_size}) must be at least num_envs ({envs})."
            )

    def init(self, key: Array, spec: Spec) -> tuple[SACState, Replay]:
        keys, obs = jax.random.split(key, 3), spec.blank_obs()
        action = jnp.zeros((1, math.prod(spec.action_space.shape)), jnp.float32)
        params = {
            "actor": self._actor(spec).init(keys[0], obs),
            "critics": jax.vmap(lambda key: self._critic().init(key, obs, action))(keys[1:]),
            "log_alpha": jnp.log(jnp.asarray(self.initial_alpha, jnp.float32)),
        }
        state = SACState(
            spec,
            params,
            {name: ADAM.init(part) for name, part in params.items()},
            jax.tree.map(jnp.copy, params["critics"]),
            Normalizer.create(spec.obs),
            gradient_steps=jnp.zeros((), jnp.uint32),
        )
        capacity = -(-self.buffer_size // spec.num_devices)
        return state, Replay.create(spec.obs, spec.action_space, capacity, spec.num_envs)

    def transfer(self, fresh: SACState, trained: SACState) -> SACState:
        return trained._replace(adam=fresh.adam)

    def act(
        self, state: SACState, key: Array, carry: None, obs: Any, explore: bool
    ) -> tuple[None, Array, None]:
        policy = self._policy(state.spec, state.params["actor"], state.normalizer.normalize(obs))
        action = jnp.tanh(policy.sample(key) if explore else policy.mode())
        if explore:
            uniform = jax.random.uniform(key, action.shape, action.dtype, -1, 1)
            action = jnp.where(state.gradient_steps == 0, uniform, action)
        return None, action.reshape(-1, *state.spec.action_space.shape), None

    def q_values(self, state: SACState, obs: Any, action: Array) -> Array:
        """Both critics' soft values `[2, env]` of actions in [-1, 1], in the environment's units."""
        obs = state.normalizer.normalize(obs)
        return self._q(state.params["critics"], obs, action) / self.reward_scale

    def learn(
        self, state: SACState, memory: Replay, key: Array, rollout: Rollout
    ) -> tuple[SACState, Replay, Metrics]:
        spec, memory = state.spec, memory.add(rollout)
        if self.normalize_obs:
            normalizer = state.normalizer.update(rollout.obs, rollout.valid, spec.axis_name)
            state = state._replace(normalizer=normalizer)

        def update(state: SACState, key: Array) -> tuple[SACState, Metrics]:
            key, sample_key = jax.random.split(key)
            size = self.batch_size // spec.num_devices
            return self._update(
                state, key, memory.sample(sample_key, size, self.gamma, self.n_steps)
            )

        def train(state: SACState) -> tuple[SACState, Metrics]:
            state, metrics = jax.lax.scan(update, state, jax.random.split(key, self._updates))
            more = {
                "alpha": jnp.exp(state.params["log_alpha"]),
                "active": jnp.ones((), jnp.float32),
            }
            return state, jax.tree.map(jnp.mean, metrics) | more

        def wait(state: SACState) -> tuple[SACState, Metrics]:
            names = "critic_loss", "q", "entropy", "alpha", "active"
            return state, dict.fromkeys(names, jnp.zeros((), jnp.float32))

        warmup = min(-(-self.warmup_steps // (spec.num_envs * spec.num_devices)), 2**31 - 1)
        state, metrics = jax.lax.cond(memory.steps >= warmup, train, wait, state)
        return state, memory, metrics

    def _update(self, state: SACState, key: Array, batch: Sample) -> tuple[SACState, Metrics]:
        """One gradient step of the critics, and if it is their turn, of the actor and temperature."""
        spec, (critic_key, actor_key) = state.spec, jax.random.split(key)
        obs, next_obs = map(state.normalizer.normalize, (batch.obs, batch.next_obs))
        alpha, mean = jnp.exp(state.params["log_alpha"]), spec.masked_mean(batch.valid)

        # y = r + γ·(min Q'(s', a') - α·log π(a'|s')), with a' from the present policy.
        action, log_prob = self._draw(spec, state.params["actor"], critic_key, next_obs)
        soft_value = self._q(state.targets, next_obs, action).min(0) - alpha * log_prob
        target = self.reward_scale * batch.reward + batch.discount * soft_value

        def critic_loss(critics: Any) -> tuple[Array, Metrics]:
            q = self._q(critics, obs, batch.action)
            loss = mean(((q - target) ** 2).mean(0))
            return loss, {"critic_loss": loss, "q": mean(q.mean(0)), "entropy": -mean(log_prob)}

        grads, metrics = jax.grad(critic_loss, has_aux=True)(state.params["critics"])
        state = self._descend(state, critics=grads)
        targets = optax.incremental_update(state.params["critics"], state.targets, self.tau)

        def improve(state: SACState) -> SACState:
            def actor_loss(actor: Any) -> tuple[Array, Array]:
                action, log_prob = self._draw(spec, actor, actor_key, obs)
                q = self._q(state.params["critics"], obs, action).min(0)
                return mean(alpha * log_prob - q), -mean(log_prob)

            grads, entropy = jax.grad(actor_loss, has_aux=True)(state.params["actor"])
            # The slope of log α·(entropy - its target): too much entropy lowers the temperature.
            excess = entropy - self.target_entropy * math.prod(spec.action_space.shape)
            return self._descend(state, actor=grads, log_alpha=excess)

        turn = self.actor_every == 1 or state.gradient_steps % self.actor_every == 0
        state = improve(state) if turn is True else jax.lax.cond(turn, improve, lambda s: s, state)
        return state._replace(targets=targets, gradient_steps=state.gradient_steps + 1), metrics

    def _descend(self, state: SACState, **grads: Any) -> SACState:
        params, adam = dict(state.params), dict(state.adam)
        for name, grad in state.spec.mean(grads).items():
            params[name], adam[name] = adam_step(params[name], grad, adam[name], self.learning_rate)
        return state._replace(params=params, adam=adam)

    @property
    def _updates(self) -> int:
        return round(self.updates_per_step * self.rollout_length)

    def _actor(self, spec: Spec) -> Network:
        return self._actor_of(spec, 2 * math.prod(spec.action_space.shape))

    def _critic(self) -> Network:
        return self._critic_of(self.layer_norm)

    def _policy(self, spec: Spec, actor: Any, obs: Any) -> Gaussian:
        """The distribution before tanh."""
        output: Any = self._actor(spec).apply(actor, obs)
        mean, raw = jnp.split(output, 2, axis=1)
        # The offset starts the deviation near 1.
        return Gaussian(
            mean, _LOG_STD_LOW + (_LOG_STD_HIGH - _LOG_STD_LOW) * jax.nn.sigmoid(raw + 0.9)
        )

    def _draw(self, spec: Spec, actor: Any, key: Array, obs: Any) -> tuple[Array, Array]:
        policy = self._policy(spec, actor, obs)
        sample = policy.sample(key)
        return jnp.tanh(sample), policy.squashed_log_prob(sample)

    def _q(self, critics: Any, obs: Any, action: Array) -> Array:
        both: Any = jax.vmap(lambda critic: self._critic().apply(critic, obs, action))(critics)
        return both[..., 0]
