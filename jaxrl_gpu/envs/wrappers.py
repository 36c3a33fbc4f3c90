"""Wrappers around one instance of an environment. They are traced with it, so they fuse.

Time limits, resets and normalisation are not here: `Vectorize` and the agent apply them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_gpu.envs.base import BaseWrapper, Env, Outcome, layers
from jaxrl_gpu.envs.registry import make_pure
from jaxrl_gpu.errors import UsageError, check_int, choose
from jaxrl_gpu.spaces import ACTION_MASK, Space, is_privileged
from jaxrl_gpu.support.trees import Action, Key, Obs, Tree, children, shapes_of

__all__ = ["ActionDelay", "History", "ObservationNoise", "Wrapper"]

_MOST_STEPS = 1000  # the longest history or delay


class Wrapper(BaseWrapper):
    """Passes every call on to `self.env`. Override the methods of `Env` that should change.

    It takes whatever `make` takes, and keeps its time limit, action repeat and adjustable values.
    `step` is called for each of the environment's own steps, also where an action is repeated.
    A wrapper that keeps state of its own also writes `inner_state(state)`, for `self.env`'s part.
    """

    def __init__(self, env: object) -> None:
        self._task = make_pure(env)
        self.env = self._task.env

    # A subclass may replace these three in its body or in its constructor.
    @functools.cached_property
    def action_space(self) -> Space:  # type: ignore[override]
        return self._task.action_space

    @functools.cached_property
    def episode_length(self) -> int | None:  # type: ignore[override]
        return self._task.episode_length

    @functools.cached_property
    def dt(self) -> float:  # type: ignore[override]
        return self._task.dt

    @property
    def unwrapped(self) -> Env:
        """The environment inside all wrappers."""
        return layers(self)[-1]


class _HistoryState(NamedTuple):
    inner: Any
    past: Obs


class History(Wrapper):
    """Frame stacking: the last `length` observations, on a new first axis with the oldest first.

    At the start of an episode, the first observation fills the stack.

    Args:
        keys: The entries of a dict observation to stack. By default all except `action_mask`.
    """

    def __init__(self, env: object, length: int, keys: Sequence[str] | None = None) -> None:
        super().__init__(env)
        self.length = check_int("length", length, most=_MOST_STEPS)
        self.keys = (keys,) if isinstance(keys, str) else keys

    def reset(self, key: Key) -> tuple[_HistoryState, Obs]:
        state, obs = self.env.reset(key)

        def repeated(new: ArrayLike) -> jax.Array:
            return jnp.repeat(jnp.asarray(new)[None], self.length, axis=0)

        past = self._where_kept(repeated, obs)
        return _HistoryState(state, past), past

    def step(self, key: Key, state: _HistoryState, action: Action) -> tuple[_HistoryState, Outcome]:
        inner, outcome = self.env.step(key, state.inner, action)

        def appended(new: ArrayLike, past: jax.Array) -> jax.Array:
            return jnp.concatenate([past[1:], jnp.asarray(new)[None]])

        past = self._where_kept(appended, outcome.obs, state.past)
        return _HistoryState(inner, past), outcome._replace(obs=past)

    def inner_state(self, state: _HistoryState) -> Any:
        return state.inner

    def _where_kept(self, change: Callable[..., jax.Array], obs: Obs, *past: Obs) -> Obs:
        """`obs`, with `change` applied to the arrays that have a history."""
        kept = None if self.keys is None else _spelled(self.keys, obs)

        def one(keys: jax.tree_util.KeyPath, new: jax.Array, *old: jax.Array) -> jax.Array:
            chosen = not _is_mask(keys) if kept is None else _entry(keys) in kept
            return change(new, *old) if chosen else new

        return jax.tree.map_with_path(one, obs, *past)


class _DelayState(NamedTuple):
    inner: Any
    sent: Action
    """The latest actions, the newest first."""
    delay: jax.Array


class ActionDelay(Wrapper):
    """Action latency: applies each action `steps` steps late.

    Until the first arrives, the middle of the bounds is applied, or the first choice.

    Args:
        steps: A number, or `(least, most)` to draw one for each episode.
    """

    def __init__(self, env: object, steps: int | tuple[int, int]) -> None:
        super().__init__(env)
        bounds = steps if isinstance(steps, tuple | list) else (steps, steps)
        self.steps = tuple(check_int("steps", bound, 0, _MOST_STEPS) for bound in bounds)
        if len(self.steps) != 2 or self.steps[0] > self.steps[1]:
            raise UsageError(f"steps must be a number or (least, most), not {steps!r}.")

    def reset(self, key: Key) -> tuple[_DelayState, Obs]:
        least, most = self.steps
        delay = jnp.int32(most)
        if least < most:
            key, delay_key = jax.random.split(key)
            delay = jax.random.randint(delay_key, (), least, most + 1, jnp.int32)
        state, obs = self.env.reset(key)
        like = shapes_of(jax.eval_shape(lambda: self.action_space.sample(key, (most,))))
        idle = self.action_space.from_agent(jax.tree.map(jnp.zeros_like, like))
        return _DelayState(state, idle, delay), obs

    def step(self, key: Key, state: _DelayState, action: Action) -> tuple[_DelayState, Outcome]:
        def with_newest(new: ArrayLike, sent: jax.Array) -> jax.Array:
            return jnp.concatenate([jnp.asarray(new, sent.dtype)[None], sent])

        queue = jax.tree.map(with_newest, action, state.sent)
        due = jax.tree.map(lambda sent: sent[state.delay], queue)
        inner, outcome = self.env.step(key, state.inner, due)
        return _DelayState(inner, jax.tree.map(lambda sent: sent[:-1], queue), state.delay), outcome

    def inner_state(self, state: _DelayState) -> Any:
        return state.inner


class ObservationNoise(Wrapper):
    """Adds Gaussian noise to the floats of each observation. The state and the reward get none.

    Args:
        scale: The standard deviation, as a number or one for each element. Privileged entries and
            `action_mask` get no noise. With a dict, only the entries that it names get any.
        keep_clean: Observe `{"noisy": ..., "privileged": ...}`, so that a critic or a teacher can
            read the observation without noise.
    """

    def __init__(
        self, env: object, scale: ArrayLike | Mapping[str, ArrayLike], keep_clean: bool = False
    ) -> None:
        super().__init__(env)
        for each in scale.values() if isinstance(scale, Mapping) else [scale]:
            array = np.asarray(each)
            if array.dtype.kind not in "iuf" or not (np.isfinite(array) & (array >= 0)).all():
                raise UsageError(f"scale must be numbers of at least 0, not {each!r}.")
        self.scale, self.keep_clean = scale, keep_clean

    def reset(self, key: Key) -> tuple[Any, Obs]:
        key, noise_key = jax.random.split(key)
        state, obs = self.env.reset(key)
        return state, self._noisy(noise_key, obs)

    def step(self, key: Key, state: Any, action: Action) -> tuple[Any, Outcome]:
        key, noise_key = jax.random.split(key)
        state, outcome = self.env.step(key, state, action)
        return state, outcome._replace(obs=self._noisy(noise_key, outcome.obs))

    def inner_state(self, state: Any) -> Any:
        return state

    def _noisy(self, key: Key, obs: Obs) -> Obs:
        pairs, structure = jax.tree.flatten_with_path(obs)
        arrays = []
        for index, (keys, leaf) in enumerate(pairs):
            array, scale = jnp.asarray(leaf), self._scale_of(keys, obs)
            if scale is not None and jnp.issubdtype(array.dtype, jnp.floating):
                array += _noise(jax.random.fold_in(key, index), array, scale)
            arrays.append(array)
        noisy = jax.tree.unflatten(structure, arrays)
        return {"noisy": noisy, "privileged": obs} if self.keep_clean else noisy

    def _scale_of(self, keys: jax.tree_util.KeyPath, obs: Obs) -> ArrayLike | None:
        if isinstance(self.scale, Mapping):
            names = _spelled(list(self.scale), obs)
            return dict(zip(names, self.scale.values(), strict=True)).get(_entry(keys))
        is_exempt = _is_mask(keys) or any(is_privileged(_entry((key,))) for key in keys)
        return None if is_exempt else self.scale


def _noise(key: Key, like: jax.Array, scale: ArrayLike) -> jax.Array:
    try:
        std = jnp.broadcast_to(jnp.asarray(scale, like.dtype), like.shape)
    except ValueError:
        raise UsageError(
            f"The noise's scale has shape {np.shape(scale)}, and the observation {like.shape}."
        ) from None
    return std * jax.random.normal(key, like.shape, like.dtype)


def _entry(keys: jax.tree_util.KeyPath) -> str:
    """The name of the observation's entry that holds an array."""
    return jax.tree_util.keystr(keys[:1], simple=True)


def _is_mask(keys: jax.tree_util.KeyPath) -> bool:
    return any(_entry((key,)) == ACTION_MASK for key in keys)


def _spelled(names: Sequence[str], obs: Tree) -> list[str]:
    if jax.tree_util.all_leaves([obs]):
        raise UsageError(f"The observation is one array, so it has no entries {list(names)}.")
    return [choose("entry of the observation", name, children(obs)[0]) for name in names]
