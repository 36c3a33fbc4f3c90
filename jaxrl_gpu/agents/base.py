"""What an agent is: settings, and pure functions that act and learn. It never sees an environment."""

import abc
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import Choices, Space
from jaxrl_gpu.support.trees import Action, Carry, Key, Metrics, Obs, Shapes, T, Tree

State = TypeVar("State")
Memory = TypeVar("Memory")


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
        fuse: False keeps the networks off their kernels.
        one_hot: For each array of `obs`, the space of the whole numbers that it encodes, or None.
        period: The seconds between two actions, where that is known.
        actuators: The names of a MuJoCo model's, in the order of its controls.
        older_inputs: The weights are of run format 1 or 2, and read what they did then: nested
            privileged entries reach the actor, and integers reach an encoder standardised.
    """

    obs: Shapes
    action_space: Space
    num_envs: int
    num_updates: int
    axis_name: str | None = None
    num_devices: int = 1
    fuse: bool = True
    one_hot: tuple[Choices | None, ...] = ()
    period: float | None = None
    actuators: tuple[str, ...] = ()
    older_inputs: bool = False

    def __hash__(self) -> int:
        return hash((*jax.tree.leaves(self.obs), self.action_space, self.num_envs))

    def blank_obs(self, batch: int = 1) -> Obs:
        """A batch of zeros, to initialise networks with."""
        return jax.tree.map(lambda s: jnp.zeros((batch, *s.shape), s.dtype), self.obs)

    def check_actions(self, space: Space, actuators: Sequence[str], place: str) -> None:
        """Refuses a `place` in which actions that were learned here would mean something else."""
        if space != self.action_space:
            raise UsageError(
                f"The actions of {place} are {space}, and the policy's are {self.action_space}. It "
                "can only act in an environment with the same."
            )
        pairs = zip(self.actuators, actuators, strict=False)
        if any(a != b and (a and a in actuators or b and b in self.actuators) for a, b in pairs):
            raise UsageError(
                f"The actuators of {place} are in the order {', '.join(actuators)}, and the policy's "
                f"in the order {', '.join(self.actuators)}. Put the model's in the policy's order."
            )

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

    obs: Obs
    action: Action
    reward: jax.Array
    next_obs: Obs
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array
    extras: Tree | None = None
    carry: Carry = None


def float_fields(agent: Any) -> list[str]:
    """The settings of an agent, or of its class, that are leaves of its pytree."""
    hints = field_types(agent if isinstance(agent, type) else type(agent))
    return [name for name, hint in hints.items() if _is_float(hint)]


def _is_float(hint: object) -> bool:
    """With or without None. `int | float` is not, so that a size can be a fraction."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return set(typing.get_args(hint)) == {float, type(None)}
    return hint is float


@functools.lru_cache(maxsize=256)
def field_types(cls: type) -> dict[str, object]:
    """Each field's annotation, resolved where that is possible, however it is spelled."""
    found: dict[str, object] = {}
    for field in dataclasses.fields(cls):
        owner = next(base for base in cls.__mro__ if field.name in inspect.get_annotations(base))
        module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        holder = types.SimpleNamespace(__annotations__={field.name: field.type})
        try:
            found |= typing.get_type_hints(holder, {"typing": typing} | vars(typing) | module)
        except (NameError, AttributeError, TypeError):  # only a type checker can resolve it
            found[field.name] = field.type
    return found


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Agent(abc.ABC, Generic[State, Memory]):
    """Subclass this and declare settings as annotated fields; no decorator is needed.

    The subclass becomes a frozen dataclass and a pytree. Its `float` fields are leaves, so changing
    one recompiles nothing and a sweep is a `vmap`. All other fields are static.
    """

    rollout_length: int
    """Steps of every environment between two calls of `learn`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, kw_only=True)(cls))  # type: ignore[arg-type]
        floats = float_fields(cls)
        static = [field.name for field in fields if field.name not in floats]
        jax.tree_util.register_dataclass(cls, floats, static)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if isinstance(value, list):  # static fields must be hashable
                object.__setattr__(self, field.name, tuple(value))
            elif field.type in (int, "int") and isinstance(value, float) and value.is_integer():
                object.__setattr__(self, field.name, int(value))  # such as 1e6

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def check(self, spec: Spec) -> None:  # noqa: B027
        """Raises `UsageError` for settings that cannot work. Called before anything is compiled."""

    def initial_carry(self, batch: int) -> Carry:
        """The recurrent state of `batch` environments at the start of an episode, or None."""
        return None

    def exploring_carry(self, spec: Spec) -> Carry:
        """What `act` carries when it explores, for `spec.num_envs` episodes at their start.

        Override it to keep something between steps that a policy has no use for, such as noise.
        """
        return self.initial_carry(spec.num_envs)

    def transfer(self, fresh: State, trained: State) -> State:
        """The state that a run starts with when it is given another run's, to fine-tune.

        By default, lone integers count steps or updates, and start again, as do their schedules.
        """

        def is_counter(leaf: jax.Array) -> bool:
            return jnp.ndim(leaf) == 0 and jnp.issubdtype(jnp.result_type(leaf), jnp.integer)

        if not any(map(is_counter, jax.tree.leaves(trained))):
            return trained
        return jax.tree.map(lambda new, old: new if is_counter(old) else old, fresh, trained)

    @abc.abstractmethod
    def init(self, key: Key, spec: Spec) -> tuple[State, Memory]:
        """Returns `(state, memory)`. The memory holds past steps: a replay buffer, or None."""

    @abc.abstractmethod
    def act(
        self, state: State, key: Key, carry: Carry, obs: Obs, explore: bool
    ) -> tuple[Carry, Action, Tree | None]:
        """Returns `(carry, action, extras)` for a batch `[env, ...]` of observations.

        Continuous actions span [-1, 1] and choices count from 0; the caller maps both to the
        environment's units. `explore` is a Python bool,
        and without it the action must not depend on `key`.
        """

    @abc.abstractmethod
    def learn(
        self, state: State, memory: Memory, key: Key, rollout: Rollout
    ) -> tuple[State, Memory, Metrics]:
        """Returns `(state, memory, metrics)`. The metrics are scalars."""
