"""A batch of environments that never stops."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_gpu.envs.agreement import choose_path, platform
from jaxrl_gpu.envs.episodes import EnvState, Episodes, Transition
from jaxrl_gpu.envs.registry import make_pure
from jaxrl_gpu.errors import UsageError, whole
from jaxrl_gpu.kernels.keys import typed_key


class Vectorize:
    """`num_envs` copies of an environment, with everything that wrappers usually add.

    It applies the time limit and the action repeat, sums each episode, and gives an environment a
    fresh start in the step in which its episode ends or its physics diverges. On a CPU the whole
    step is one kernel. `reset` and `step` are pure, so they can be jitted, scanned and vmapped.

    Attributes:
        obs_shape: One environment's observation, as a pytree of `jax.ShapeDtypeStruct`.
    """

    def __init__(self, env: Any, num_envs: int) -> None:
        self.num_envs = whole("num_envs", num_envs)
        self.env = make_pure(env)
        self.action_space = self.env.action_space
        self._episodes = Episodes.of(self.env)
        self.obs_shape = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), self._episodes.traced.obs
        )

    # Equal batches share compiled code when they are static arguments of `jax.jit`.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vectorize) and (self.env, self.num_envs) == (
            other.env,
            other.num_envs,
        )

    def __hash__(self) -> int:
        return hash((self.env, self.num_envs))

    @property
    def fused(self) -> bool:
        """Whether the step runs as a kernel on the default device."""
        choose_path(self._episodes)
        return platform() == "cpu" and self._episodes.step.refusal is None

    @property
    def path(self) -> str:
        """Which way the step runs, and why, in words."""
        if self.fused:
            return "fused kernel on the CPU"
        backend = platform().upper()
        return f"XLA on the {backend}" + (
            f" ({self._episodes.step.refusal})" if backend == "CPU" else ""
        )

    def reset(self, key: jax.Array) -> tuple[EnvState, Any]:
        """Returns `(state, obs)`."""
        choose_path(self._episodes)
        return jax.vmap(self._episodes.reset, (None, 0))(typed_key(key), self._index())

    def step(self, key: jax.Array, state: EnvState, action: Any) -> tuple[EnvState, Transition]:
        """Returns `(state, transition)` for actions in the environment's own units.

        Resets draw from `key`, so pass a new one every time.
        """
        action = jnp.asarray(action, self.action_space.dtype)
        if action.shape != (wanted := (self.num_envs, *self.action_space.shape)):
            raise UsageError(f"The actions must have shape {wanted}, not {action.shape}.")
        choose_path(self._episodes)
        step = jax.vmap(self._episodes.step, (0, None, 0, 0))
        return step(state, typed_key(key), self._index(), action)

    def stagger(self, state: EnvState) -> EnvState:
        """Shortens the running episodes by different amounts, so that they stop ending together.

        Their return becomes NaN, and `Transition.completed` leaves them out.
        """
        share = jnp.arange(self.num_envs) / self.num_envs
        skipped = (share * min(self.env.episode_length or 0, 2**30)).astype(jnp.int32)
        reward = jnp.where(skipped > 0, jnp.nan, state.episode.reward)
        return state._replace(episode=state.episode._replace(reward=reward, length=skipped))

    def pose(self, state: EnvState) -> Any:
        """For each environment, what `env.render` draws."""
        return jax.vmap(self._episodes.traced.pose, axis_size=self.num_envs)(state.state)

    def _index(self) -> jax.Array:
        return jnp.arange(self.num_envs, dtype=jnp.uint32)
