"""TD3 (Fujimoto et al., 2018) on the public API alone: a pattern for an agent of your own."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl_gpu import Box, UsageError
from jaxrl_gpu.agents import Agent, Rollout, Spec
from jaxrl_gpu.networks import MLP
from jaxrl_gpu.replay import Replay, Sample

Array = jax.Array


class State(NamedTuple):
    spec: Spec
    params: dict[str, Any]
    targets: dict[str, Any]
    optimizers: dict[str, Any]
    gradient_steps: Array


class TD3(Agent):
    """Each field becomes a flag, and each float can be swept."""

    learning_rate: float = 1e-3
    gamma: float = 0.99
    tau: float = 0.005
    action_noise: float = 0.1
    target_noise: float = 0.2
    target_noise_clip: float = 0.5
    actor_every: int = 2
    hidden_sizes: tuple[int, ...] = (256, 256)
    rollout_length: int = 1
    updates_per_step: int = 1
    batch_size: int = 256
    buffer_size: int = 1_000_000
    warmup_steps: int = 1_000

    def check(self, spec: Spec) -> None:
        if not (isinstance(spec.action_space, Box) and spec.action_space.bounded):
            raise UsageError(f"TD3 needs bounded continuous actions, not {spec.action_space}.")

    def init(self, key: Array, spec: Spec) -> tuple[State, Replay]:
        keys, obs = jax.random.split(key, 3), spec.blank_obs()
        inputs = obs, jnp.zeros((1, *spec.action_space.shape))
        params = {
            "actor": self._actor(spec).init(keys[0], obs),
            "critics": jax.vmap(lambda key: MLP(self.hidden_sizes, 1).init(key, inputs))(keys[1:]),
        }
        optimizers = {name: optax.adam(self.learning_rate).init(p) for name, p in params.items()}
        state = State(spec, params, jax.tree.map(jnp.copy, params), optimizers, jnp.int32(0))
        capacity = math.ceil(self.buffer_size / spec.num_devices)
        return state, Replay.create(spec.obs, spec.action_space, capacity, spec.num_envs)

    def act(
        self, state: State, key: Array, carry: None, obs: Any, explore: bool
    ) -> tuple[None, Array, None]:
        action = self._action(state.spec, state.params["actor"], obs)
        if explore:
            noisy = action + self.action_noise * jax.random.normal(key, action.shape)
            uniform = jax.random.uniform(key, action.shape, minval=-1)
            action = jnp.where(state.gradient_steps == 0, uniform, jnp.clip(noisy, -1, 1))
        return None, action, None

    def learn(
        self, state: State, memory: Replay, key: Array, rollout: Rollout
    ) -> tuple[State, Replay, dict[str, Array]]:
        spec, memory = state.spec, memory.add(rollout)
        ready = memory.steps >= math.ceil(self.warmup_steps / (spec.num_envs * spec.num_devices))

        def update(state: State, keys: Array) -> tuple[State, Array]:
            batch = memory.sample(keys[0], self.batch_size // spec.num_devices, self.gamma)
            return jax.lax.cond(
                ready, lambda: self._update(state, keys[1], batch), lambda: (state, 0.0)
            )

        keys = jax.random.split(key, (self.updates_per_step * self.rollout_length, 2))
        state, losses = jax.lax.scan(update, state, keys)
        return state, memory, {"critic_loss": losses.mean(), "active": ready}

    def _update(self, state: State, key: Array, batch: Sample) -> tuple[State, Array]:
        spec, mean = state.spec, state.spec.masked_mean(batch.valid)
        noise = self.target_noise * jax.random.normal(key, batch.action.shape)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        action = jnp.clip(self._action(spec, state.targets["actor"], batch.next_obs) + noise, -1, 1)
        value = self._q(state.targets["critics"], batch.next_obs, action).min(0)
        target = batch.reward + batch.discount * value

        def critic_loss(critics: Any) -> Array:
            return mean(((self._q(critics, batch.obs, batch.action) - target) ** 2).sum(0))

        def actor_loss(actor: Any) -> Array:
            action = self._action(spec, actor, batch.obs)
            return -mean(self._q(state.params["critics"], batch.obs, action)[0])

        def improve(state: State) -> State:
            state = self._descend(state, "actor", jax.grad(actor_loss)(state.params["actor"]))
            targets: Any = optax.incremental_update(state.params, state.targets, self.tau)
            return state._replace(targets=targets)

        loss, grads = jax.value_and_grad(critic_loss)(state.params["critics"])
        state = self._descend(state, "critics", grads)
        state = state._replace(gradient_steps=state.gradient_steps + 1)
        turn = state.gradient_steps % self.actor_every == 0
        return jax.lax.cond(turn, improve, lambda state: state, state), loss

    def _descend(self, state: State, name: str, grads: Any) -> State:
        adam = optax.adam(self.learning_rate)
        steps, optimizer = adam.update(state.spec.mean(grads), state.optimizers[name])
        return state._replace(
            params=state.params | {name: optax.apply_updates(state.params[name], steps)},
            optimizers=state.optimizers | {name: optimizer},
        )

    def _actor(self, spec: Spec) -> MLP:
        return MLP(self.hidden_sizes, math.prod(spec.action_space.shape), output_scale=0.01)

    def _action(self, spec: Spec, actor: Any, obs: Any) -> Array:
        output: Any = self._actor(spec).apply(actor, obs)
        return jnp.tanh(output).reshape(-1, *spec.action_space.shape)

    def _q(self, critics: Any, obs: Any, action: Array) -> Array:
        both: Any = jax.vmap(lambda p: MLP(self.hidden_sizes, 1).apply(p, (obs, action)))(critics)
        return both[..., 0]
