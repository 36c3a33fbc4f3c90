"""A replay buffer: a circular buffer of transitions on the device, with uniform and n-step sampling."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.errors import UsageError, check_int
from jaxrl_gpu.support.control import by_platform
from jaxrl_gpu.support.trees import Key, Obs, masked, take, where

__all__ = ["Replay", "Sample"]

_REDRAWS = 8
_INT32_MAX = 2**31 - 1


class Rows(NamedTuple):
    """The stored fields of a `Rollout`."""

    obs: Obs
    action: Array
    reward: Array
    next_obs: Obs
    terminated: Array
    truncated: Array
    valid: Array


class _Draw(NamedTuple):
    age: Array
    env: Array
    valid: Array


class Sample(NamedTuple):
    """A batch of k-step transitions. The target of each is `reward + discount * V(next_obs)`.

    Attributes:
        reward: The discounted sum of the k rewards.
        discount: γ to the k, or 0 if the episode terminated.
        valid: False only if hardly any row of the buffer is a transition. Mask losses with it.
    """

    obs: Obs
    action: Array
    reward: Array
    next_obs: Obs
    discount: Array
    valid: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Replay:
    """The newest `capacity` transitions, as a pytree whose methods are pure.

    The arrays are `[time, env, ...]`, so that an environment's steps follow one another and devices
    can shard the environments. Under `scan`, or `jit` with donation, `add` writes in place.

    Attributes:
        position: The time that is written next.
        steps: How many steps of every environment have been added, up to 2**31 - 1.
    """

    rows: Rows
    position: Array
    steps: Array
    capacity: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(cls, obs: Any, action: Any, capacity: int, num_envs: int) -> Self:
        """An empty buffer. `obs` and `action` are pytrees of anything with a shape and a dtype."""
        capacity, num_envs = check_int("capacity", capacity), check_int("num_envs", num_envs)
        number, flag = jnp.zeros((), jnp.float32), jnp.zeros((), bool)
        like = Rows(obs, action, number, next_obs=obs, terminated=flag, truncated=flag, valid=flag)
        leading = -(-capacity // num_envs), num_envs
        rows = jax.tree.map(lambda a: jnp.zeros((*leading, *a.shape), a.dtype), like)
        return cls(rows, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), capacity)

    @property
    def size(self) -> Array:
        """How many transitions can be drawn."""
        length, num_envs = self.rows.valid.shape
        if length * num_envs > _INT32_MAX:
            raise UsageError("A replay buffer holds under 2**31 transitions. Lower buffer_size.")
        return jnp.minimum(jnp.minimum(self.steps, length) * num_envs, self.capacity)

    def add(self, rollout: object) -> Self:
        """Stores a `Rollout`, or anything with its fields `obs` to `valid` as `[time, env, ...]`."""
        new = Rows._make(getattr(rollout, name) for name in Rows._fields)
        (steps, envs), (length, num_envs) = new.valid.shape, self.rows.valid.shape
        if envs != num_envs:
            raise UsageError(f"The replay buffer is for {num_envs} environments, not {envs}.")
        new = masked(new.valid, new)

        def write(time: Array, rows: Rows) -> Rows:
            at = (self.position + time) % length
            return jax.tree.map(
                lambda old, a: jax.lax.dynamic_update_index_in_dim(old, a.astype(old.dtype), at, 0),
                rows,
                take(new, time),
            )

        return dataclasses.replace(
            self,
            rows=jax.lax.fori_loop(0, steps, write, self.rows),
            position=(self.position + steps) % length,
            steps=jnp.minimum(self.steps, _INT32_MAX - steps) + steps,
        )

    def interrupt(self) -> Self:
        """Ends every episode at its newest step. Call it if the environments are restarted."""
        truncated = self.rows.truncated.at[self.position - 1].set(True)
        return dataclasses.replace(self, rows=self.rows._replace(truncated=truncated))

    def sample(self, key: Key, batch_size: int, gamma: float, n_steps: int = 1) -> Sample:
        """Draws first steps uniformly, with replacement, and follows each for up to `n_steps`.

        Fewer steps are used at the end of an episode, at the newest step and before an invalid row.
        """
        rows, length = self.rows, len(self.rows.valid)
        age, env = self._draw(key, batch_size)
        ahead = jnp.arange(check_int("n_steps", n_steps))[:, None]
        times = (self.position - 1 - age + ahead) % length
        reward, terminated, truncated, valid = take(
            (rows.reward, rows.terminated, rows.truncated, rows.valid), (times, env)
        )
        after_end = jnp.roll(terminated | truncated, 1, axis=0).at[0].set(False)
        used = jnp.cumsum(after_end | ~valid | (ahead > age), axis=0) == 0
        count = jnp.maximum(used.sum(0), 1)
        last = (times[0] + count - 1) % length
        powers = jnp.cumprod(jnp.full(n_steps + 1, gamma, jnp.float32).at[0].set(1))
        return Sample(
            obs=take(rows.obs, (times[0], env)),
            action=take(rows.action, (times[0], env)),
            reward=jnp.where(used, powers[:-1, None] * reward, 0).sum(0),
            next_obs=take(rows.next_obs, (last, env)),
            discount=jnp.where((used & terminated).any(0), 0, powers[count]),
            valid=valid[0],
        )

    def _draw(self, key: Key, batch_size: int) -> tuple[Array, Array]:
        """The age and the environment of each sample. Invalid rows are drawn again."""
        length, num_envs = self.rows.valid.shape

        def draw(key: Key, attempts: tuple[int, ...] = ()) -> _Draw:
            size = jnp.maximum(self.size, 1)
            rank = jax.random.randint(key, (*attempts, batch_size), 0, size, jnp.int32)
            age, env = rank // num_envs, num_envs - 1 - rank % num_envs
            return _Draw(age, env, take(self.rows.valid, ((self.position - 1 - age) % length, env)))

        def until_valid() -> _Draw:
            def any_invalid(loop: tuple[Array, _Draw]) -> Array:
                attempt, best = loop
                return (attempt <= _REDRAWS) & ~best.valid.all()

            def again(loop: tuple[Array, _Draw]) -> tuple[Array, _Draw]:
                attempt, best = loop
                return attempt + 1, where(best.valid, best, draw(jax.random.fold_in(key, attempt)))

            zeros = jnp.zeros(batch_size, jnp.int32)
            start = jnp.zeros((), jnp.int32), _Draw(zeros, zeros, zeros > 0)
            return jax.lax.while_loop(any_invalid, again, start)[1]

        def all_at_once() -> _Draw:
            draws = draw(key, attempts=(_REDRAWS + 1,))
            return take(draws, (jnp.argmax(draws.valid, axis=0), jnp.arange(batch_size)))

        age, env, _ = by_platform(gpu=all_at_once, other=until_valid)
        return age, env
