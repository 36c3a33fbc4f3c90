"""A batch of environments that keeps its own state, for callers that step it from Python."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.engines import devices
from jaxrl_gpu.envs import Transition, Vectorize, make
from jaxrl_gpu.envs.episodes import EnvState, Episodes
from jaxrl_gpu.envs.tracing.trace import key_shape
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.backends.cpu.direct import DirectCall
from jaxrl_gpu.kernels.backends.cpu.kernel import CpuKernel
from jaxrl_gpu.kernels.backends.platforms import devices_of, platform_of
from jaxrl_gpu.kernels.choice import Choice
from jaxrl_gpu.kernels.jaxprs.keys import as_words, is_key, typed_key
from jaxrl_gpu.kernels.primitive import Program
from jaxrl_gpu.kernels.verify.comparison import Verification
from jaxrl_gpu.spaces import entries_of, shapes_in
from jaxrl_gpu.support.trees import Action, Key, Obs, unstack, where, zeros_like

Device: TypeAlias = str | jax.Device | None
Mode = Literal["NextStep", "SameStep", "Disabled"]
"""When an environment resets itself, by the values of Gymnasium's `AutoresetMode`."""


class _StepperState(NamedTuple):
    key: Key
    env: EnvState
    waiting: tuple[jax.Array, Obs] | None
    """Whether the last step ended an episode, and the next one's observation. NextStep mode only."""


def _reset(episodes: Episodes, mode: Mode, words: jax.Array) -> tuple[_StepperState, Obs]:
    key, reset_key = jax.random.split(jax.random.wrap_key_data(words, impl=key_shape().dtype._impl))
    env, obs = episodes.reset(reset_key, jnp.uint32(0), episodes.traced.values)
    return _StepperState(key, env, (jnp.array(False), obs) if mode == "NextStep" else None), obs


def _step(
    episodes: Episodes, mode: Mode, state: _StepperState, action: Action
) -> tuple[_StepperState, Transition]:
    key, step_key = jax.random.split(state.key)
    values = episodes.traced.values
    if mode == "Disabled":
        env, transition = episodes.advance(step_key, state.env, action, values)
    else:
        env, transition = episodes.step(state.env, step_key, jnp.uint32(0), action, values)
    if state.waiting is None:
        return _StepperState(key, env, None), transition
    # The reset has already happened. This step only reveals it.
    waiting, first = state.waiting
    idle = zeros_like(transition)._replace(obs=first, next_obs=first)
    env, transition = where(waiting, (state.env, idle), (env, transition))
    state = _StepperState(key, env, waiting=(transition.done, transition.obs))
    return state, transition._replace(obs=transition.next_obs)


def _fitted(action: Any, like: jax.ShapeDtypeStruct) -> Any:
    """`action` in the shape of `like`, from which it may differ by axes of length 1."""
    if not isinstance(action, jax.Array):
        action = np.array(action, like.dtype)  # a copy: JAX may read it after we return
    if action.shape == like.shape:
        return action
    if [n for n in action.shape if n != 1] != [n for n in like.shape if n != 1]:
        raise UsageError(f"The actions must have shape {like.shape}, not {action.shape}.")
    return action.reshape(like.shape)


def choose_device(device: Device, num_envs: int | None) -> jax.Device:
    """The device to step on. One environment defaults to the CPU, so that a learner has the GPU."""
    if device is not None:
        return devices.find(device)
    return (num_envs == 1 and devices_of("cpu") or jax.local_devices())[0]


class Stepper:
    """A stateful batch. Results `in_numpy` are valid until the next call. None takes the faster form."""

    def __init__(
        self,
        env: object,
        num_envs: int,
        mode: Mode,
        device: Device,
        in_numpy: bool | None,
        **options: Any,
    ) -> None:
        self.device = choose_device(device, num_envs)
        self.in_numpy = self.device.platform == "cpu" if in_numpy is None else in_numpy
        with jax.default_device(self.device):
            self.envs = Vectorize(make(env, **options), num_envs)
        self.task, self.num_envs = self.envs.env, self.envs.num_envs
        self._episodes, self._mode = Episodes.of(self.task), mode
        actions = shapes_in(self.envs.action_space, self.num_envs)
        self._actions, self._structure = jax.tree.flatten(actions)
        self._state: Any = None
        self._obs: Any = None
        self._step: Any = None
        self._direct: DirectCall | None = None

    def _compile(self) -> None:
        episodes, platform = self._episodes, platform_of(self.device)
        reset = functools.partial(_reset, episodes, self._mode)
        step: Any = functools.partial(_step, episodes, self._mode)
        if episodes.choice.fallback_reason(platform) is None:
            args = jax.eval_shape(reset, jnp.zeros(2, jnp.uint32))[0], episodes.traced.action
            choice = Choice(self.task.name, lambda check: self._compare(check, reset, step))
            step = Program(step, args, self.task.name, loops=True, choice=choice)
            kernel = step.kernel(platform) if choice.fallback_reason(platform) is None else None
            if isinstance(kernel, CpuKernel) and self.in_numpy:
                self._direct = DirectCall(kernel, self.num_envs)
                self._buffers, self._transition = step.unflatten(self._direct.results)
        self._reset = jax.jit(jax.vmap(reset))
        self._step = jax.jit(jax.vmap(step), donate_argnums=0)

    def _compare(self, check: Verification, reset: Callable[..., object], step: Program) -> None:
        """Compares the kernel with XLA on random actions, and then on forced resets."""
        words = check.random.integers(2**32, size=(check.size, 2), dtype=np.uint32)
        state, _ = jax.jit(jax.vmap(reset))(words)
        for number in check.rounds("steps", 20):
            action = self.envs.action_space.sample(jax.random.key(number), (check.size,))
            state, _ = check.compare(
                step, state, action, group="steps", diverged=lambda r: r[1].diverged
            )
        if self._mode == "Disabled":
            return
        ending = state._replace(env=state.env._replace(finite=jnp.zeros(check.size, bool)))
        if state.waiting is not None:  # a step that only reveals a reset makes none
            ending = ending._replace(waiting=(ending.env.finite, state.waiting[1]))
        for _ in check.rounds("resets"):
            after, _ = check.compare(
                step, ending, action, group="resets", diverged=lambda r: ~r[0].env.finite
            )
            ending = ending._replace(key=after.key)

    def reset(self, random: Sequence[np.random.Generator], mask: np.ndarray | None = None) -> Obs:
        """Draws keys from one generator, or from one for each environment. `mask` chooses some."""
        if self._step is None:
            with jax.default_device(self.device):  # one array on a GPU reserves most of its memory
                self._compile()
        direct, size = self._direct, (self.num_envs // len(random), 2)
        words = np.concatenate([each.integers(2**32, None, size, np.uint32) for each in random])
        state, obs = self._reset(jax.device_put(words, self.device))
        self._like = jax.tree.map(jax.typeof, state)
        state = state if direct is None else jax.device_get(jax.tree.map(as_words, state))
        if mask is not None:
            self._require_reset()
            with jax.default_device(self.device):
                state, obs = where(jnp.asarray(mask), (state, obs), (self._state, self._obs))
        if direct is not None:
            jax.tree.map(np.copyto, self._buffers, jax.device_get(state))
        self._state = state if direct is None else self._buffers
        self._obs = jax.device_get(obs) if self.in_numpy else obs
        return self._obs

    def step(self, action: Any) -> Transition:
        self._require_reset()
        arrays = list(map(_fitted, entries_of(self.envs.action_space, action), self._actions))
        if (direct := self._direct) is not None:
            for buffer, array in zip(direct.arguments[-len(arrays) :], arrays, strict=True):
                buffer[...] = array
            direct()
            transition = self._transition
        else:
            for k, like in enumerate(self._actions):
                if isinstance(arrays[k], jax.Array):
                    arrays[k] = jax.device_put(arrays[k].astype(like.dtype), self.device)
            action = jax.tree.unflatten(self._structure, arrays)
            self._state, transition = self._step(self._state, action)
            transition = jax.tree.map(np.asarray, transition) if self.in_numpy else transition
        self._obs = transition.obs
        return transition

    def frames(self) -> list[np.ndarray]:
        self._require_reset()
        poses = jax.device_get(self._pose(jax.device_put(self._state.env, self.device)))
        return list(map(self.task.render, unstack(poses, self.num_envs)))

    @functools.cached_property
    def _pose(self) -> Callable[[EnvState], Obs]:
        def typed(leaf: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            return typed_key(leaf) if is_key(like.dtype) else leaf

        return jax.jit(lambda env: self.envs.pose(jax.tree.map(typed, env, self._like.env)))

    def _require_reset(self) -> None:
        if self._state is None:
            raise UsageError("Call reset first.")
