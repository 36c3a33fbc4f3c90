"""A batch of environments that keeps its own state, for callers that step it from Python."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu import devices
from jaxrl_gpu.envs import Transition, Vectorize, make
from jaxrl_gpu.envs.episodes import EnvState, Episodes
from jaxrl_gpu.envs.trace import key_shape
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.direct import DirectCall
from jaxrl_gpu.kernels.keys import as_words, is_key, typed_key
from jaxrl_gpu.kernels.primitive import Program
from jaxrl_gpu.trees import where

Mode = Literal["NextStep", "SameStep", "Disabled"]
"""When an environment resets itself, by the values of Gymnasium's `AutoresetMode`."""


class _State(NamedTuple):
    key: jax.Array
    env: EnvState
    waiting: Any
    """In NextStep mode: whether the last step ended an episode, and the next one's observation."""


def _reset(episodes: Episodes, mode: Mode, words: jax.Array) -> tuple[_State, Any]:
    key, reset_key = jax.random.split(jax.random.wrap_key_data(words, impl=key_shape().dtype._impl))
    env, obs = episodes.reset(reset_key, jnp.uint32(0))
    return _State(key, env, (jnp.array(False), obs) if mode == "NextStep" else None), obs


def _step(
    episodes: Episodes, mode: Mode, state: _State, action: jax.Array
) -> tuple[_State, Transition]:
    key, step_key = jax.random.split(state.key)
    if mode == "Disabled":
        env, transition = episodes.advance(step_key, state.env, action)
    else:
        env, transition = episodes.step(state.env, step_key, jnp.uint32(0), action)
    if mode != "NextStep":
        return _State(key, env, None), transition
    # The reset has already happened. This step only reveals it.
    waiting, first = state.waiting
    idle = jax.tree.map(jnp.zeros_like, transition)._replace(obs=first, next_obs=first)
    env, transition = where(waiting, (state.env, idle), (env, transition))
    return _State(key, env, (transition.done, transition.obs)), transition._replace(
        obs=transition.next_obs
    )


def choose_device(device: Any, num_envs: int | None) -> Any:
    """By default the CPU for one environment, so that the caller's learner keeps the GPU."""
    if device is None and num_envs != 1:
        return jax.local_devices()[0]
    return devices.find("cpu" if device is None else device)


class Stepper:
    """`reset` and `step` give new JAX arrays. With `on_host`, they give NumPy arrays that are only
    valid until the next call, so copy what you hand out.
    """

    def __init__(
        self, env: Any, num_envs: int, mode: Mode, device: Any, on_host: bool, **options: Any
    ) -> None:
        self.device, self.on_host = choose_device(device, num_envs), on_host
        with jax.default_device(self.device):
            self.envs = Vectorize(make(env, **options), num_envs)
        self.task, self.num_envs = self.envs.env, self.envs.num_envs
        self._episodes, self._mode, space = Episodes.of(self.task), mode, self.envs.action_space
        self._action = jax.ShapeDtypeStruct((self.num_envs, *space.shape), space.dtype)
        self._state: Any = None
        self._obs: Any = None

    @functools.cached_property
    def _programs(self) -> tuple[Any, Any, DirectCall | None]:
        episodes, kernel, direct = self._episodes, None, None
        reset = functools.partial(_reset, episodes, self._mode)
        step: Any = functools.partial(_step, episodes, self._mode)
        with jax.default_device(self.device):
            if self.envs.fused:
                state = jax.eval_shape(reset, jnp.zeros(2, jnp.uint32))[0]
                step = Program(step, (state, episodes.traced.action), self.task.name, loops=True)
                kernel = step.kernel()
        if kernel is not None and self.on_host:
            direct = DirectCall(kernel, self.num_envs)
            results = jax.tree.unflatten(jax.tree.structure(step.out_shape), direct.results)
            self._buffers, self._transition = results
        return jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(step), donate_argnums=0), direct

    def reset(self, random: Sequence[np.random.Generator], mask: Any = None) -> Any:
        """Draws keys from one generator, or from one for each environment. `mask` chooses some."""
        reset, _, direct = self._programs
        size = self.num_envs // len(random), 2
        words = np.concatenate(
            [each.integers(2**32, size=size, dtype=np.uint32) for each in random]
        )
        state, obs = reset(jax.device_put(words, self.device))
        self._like = jax.tree.map(jax.typeof, state)
        state = state if direct is None else jax.device_get(jax.tree.map(as_words, state))
        if mask is not None:
            self._require_reset()
            with jax.default_device(self.device):
                state, obs = where(jnp.asarray(mask), (state, obs), (self._state, self._obs))
        if direct is not None:
            jax.tree.map(np.copyto, self._buffers, jax.device_get(state))
        self._state = state if direct is None else self._buffers
        self._obs = jax.device_get(obs) if self.on_host else obs
        return self._obs

    def step(self, action: Any) -> Transition:
        self._require_reset()
        _, step, direct = self._programs
        if not isinstance(action, jax.Array):
            action = np.array(action, self._action.dtype)  # a copy: JAX may read it after we return
        if action.shape != self._action.shape:
            if [n for n in action.shape if n != 1] != [n for n in self._action.shape if n != 1]:
                raise UsageError(
                    f"The actions must have shape {self._action.shape}, not {action.shape}."
                )
            action = action.reshape(self._action.shape)
        if direct is not None:
            direct.arguments[-1][...] = action
            direct()
            transition = self._transition
        else:
            if isinstance(action, jax.Array):
                action = jax.device_put(action.astype(self._action.dtype), self.device)
            self._state, transition = step(self._state, action)
            transition = jax.tree.map(np.asarray, transition) if self.on_host else transition
        self._obs = transition.obs
        return transition

    def frames(self) -> list[np.ndarray]:
        self._require_reset()
        poses = jax.device_get(self._pose(jax.device_put(self._state.env, self.device)))
        return [
            self.task.render(jax.tree.map(lambda a, k=k: a[k], poses)) for k in range(self.num_envs)
        ]

    @functools.cached_property
    def _pose(self) -> Any:
        def typed(leaf: jax.Array, like: Any) -> jax.Array:
            return typed_key(leaf) if is_key(like.dtype) else leaf

        return jax.jit(lambda env: self.envs.pose(jax.tree.map(typed, env, self._like.env)))

    def _require_reset(self) -> None:
        if self._state is None:
            raise UsageError("Call reset first.")
