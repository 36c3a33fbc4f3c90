"""What an agent is: settings, and pure functions that act and learn. It never sees an environment."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

from jaxrl_gpu.spaces import Space

T = TypeVar("T")
Metrics = dict[str, jax.Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Spec:
    """What an agent may know of a run. It is a pytree with no leaves, so a state can keep it.

    Attributes:
        obs: One observation, as a pytree of `jax.ShapeDtypeStruct`.
        num_envs: The environments on this device.
        num_updates: How many calls of `learn` are planned, for schedules.
        axis_name: The axis of devices to combine over, or None on one device.
        num_devices: The length of that axis. Divide batch and buffer sizes by it.
    """

    obs: Any
    action_space: Space
    num_envs: int
    num_updates: int
    axis_name: str | None = None
    num_devices: int = 1

    def __hash__(self) -> int:
        return hash(
            (*jax.tree.leaves(self.obs), self.action_space, self.num_envs, self.num_updates)
        )

    def blank_obs(self, batch: int = 1) -> Any:
        """A batch of zeros, to initialise networks with."""
        return jax.tree.map(lambda s: jnp.zeros((batch, *s.shape), s.dtype), self.obs)

    def mean(self, tree: T) -> T:
        """The mean over devices. Apply it to gradients."""
        return tree if self.axis_name is None else jax.lax.pmean(tree, self.axis_name)

    def sum(self, tree: T) -> T:
        return tree if self.axis_name is None else jax.lax.psum(tree, self.axis_name)

    def masked_mean(self, valid: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """A mean over the `valid` rows, weighted so that its `mean` over devices is the global one."""
        rows = jnp.maximum(self.mean(valid.sum(dtype=jnp.float32)), 1e-3)
        return lambda values: jnp.where(valid, values, 0).sum() / rows


class Rollout(NamedTuple):
    """The steps since the last update. All but `carry` are `[time, env, ...]`.

    Attributes:
        action: As `act` returned it, before it was mapped to the environment's bounds.
        next_obs: The true next observation, also where the episode ended.
        valid: False for a row that is no real transition. Nothing may be learned from it.
        carry: The recurrent state before the first step.
    """

    obs: Any
    action: jax.Array
    reward: jax.Array
    next_obs: Any
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array
    extras: Any = None
    carry: Any = None


def is_float_field(field: dataclasses.Field[Any]) -> bool:
    return field.type in (float, "float", float | None, "float | None")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Agent(abc.ABC):
    """Subclass this and declare settings as annotated fields; no decorator is needed.

    The subclass becomes a frozen dataclass and a pytree. Its `float` fields are leaves, so changing
    one recompiles nothing and a sweep is a `vmap`. All other fields are static.
    """

    rollout_length: int
    """Steps of every environment between two calls of `learn`."""

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, kw_only=True)(cls))  # type: ignore[arg-type]
        floats = [field.name for field in fields if is_float_field(field)]
        jax.tree_util.register_dataclass(
            cls, floats, [f.name for f in fields if f.name not in floats]
        )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if isinstance(value, list):  # static fields must be hashable
                object.__setattr__(self, field.name, tuple(value))
            elif field.type in (int, "int") and isinstance(value, float) and value.is_integer():
                object.__setattr__(self, field.name, int(value))  # such as 1e6

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def check(self, spec: Spec) -> None:  # noqa: B027
        """Raises `UsageError` for settings that cannot work. Called before anything is compiled."""

    def initial_carry(self, batch: int) -> Any:
        """The recurrent state of `batch` environments at the start of an episode, or None."""
        return None

    def transfer(self, fresh: Any, trained: Any) -> Any:
        """The state that a run starts with when it is given another run's, to fine-tune."""
        return trained

    @abc.abstractmethod
    def init(self, key: jax.Array, spec: Spec) -> tuple[Any, Any]:
        """Returns `(state, memory)`. The memory is the replay buffer, or None."""

    @abc.abstractmethod
    def act(
        self, state: Any, key: jax.Array, carry: Any, obs: Any, explore: bool
    ) -> tuple[Any, jax.Array, Any]:
        """Returns `(carry, action, extras)` for a batch `[env, ...]` of observations.

        Continuous actions span [-1, 1]; the caller maps them to the environment's bounds. `explore`
        is a Python bool, and without it the action must not depend on `key`.
        """

    @abc.abstractmethod
    def learn(
        self, state: Any, memory: Any, key: jax.Array, rollout: Rollout
    ) -> tuple[Any, Any, Metrics]:
        """Returns `(state, memory, metrics)`. The metrics are scalars."""
