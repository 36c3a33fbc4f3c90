"""The agent protocol: hyperparameters, and pure functions that act and learn without an environment."""

import abc
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

from jaxrl_gpu.errors import UsageError, keywords_only
from jaxrl_gpu.spaces import Choices, Space
from jaxrl_gpu.support.trees import Action, Carry, Key, Metrics, Obs, Shapes, T, Tree, by_name

State = TypeVar("State")
Memory = TypeVar("Memory")

ACTIVE = "active"
"""The metric with which `learn` says whether it trained. See `Agent.learn`."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Spec:
    """The shapes and sizes of a run. A pytree with no leaves, so a state can hold it.

    Attributes:
        obs: One observation, as a pytree of `jax.ShapeDtypeStruct`.
        num_envs: The environments on this device.
        num_updates: How many calls of `learn` are planned, for schedules.
        axis_name: The mesh axis to reduce over, or None on one device.
        num_devices: The length of that axis. Divide batch and buffer sizes by it.
        fuse: False runs the networks through XLA instead of fused kernels.
        one_hot: For each array of `obs`, the discrete space that it one-hot encodes, or None.
        period: The control period in seconds, if known.
        actuators: The names of a MuJoCo model's actuators, in the order of its controls.
        older_inputs: The weights are from run format 1 or 2, and keep their inputs: nested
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
        """Raises unless the environment called `place` has the same actions and actuator order."""
        if space != self.action_space:
            raise UsageError(
                f"The actions of {place} are {space}, and the policy's are {self.action_space}. "
                "A policy can only act in an environment with the same action space."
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
    """The transitions since the last update. All fields except `carry` are `[time, env, ...]`.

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
    """The names of an agent's (or its class's) settings that are pytree leaves."""
    hints = field_types(agent if isinstance(agent, type) else type(agent))
    return [name for name, hint in hints.items() if _is_float(hint)]


def _is_float(hint: object) -> bool:
    """True for `float` and `float | None`. `int | float` is static, for fractional sizes."""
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
    """The base class of all agents. Training relies on nothing that is not declared here.

    Declare hyperparameters as annotated fields, including `rollout_length`, and write `init`,
    `act` and `learn`. The other methods and the class variables are optional.

    A subclass becomes a frozen dataclass and a pytree, with no decorator. Its `float` fields are
    leaves, so changing one recompiles nothing and a sweep is a `vmap`. All other fields are static.
    Floats named `initial_*` only initialise the state, so they cannot be swept when fine-tuning.
    """

    rollout_length: int
    """Steps of each environment between two calls of `learn`."""
    off_policy: ClassVar[bool] = False
    """Whether the agent learns from replay. If so, episodes are not staggered by default."""
    fixed_by_weights: ClassVar[tuple[str, ...]] = ()
    """Settings that change what weights mean but not their shapes. Fine-tuning must keep them."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, kw_only=True)(cls))  # type: ignore[arg-type]
        floats = float_fields(cls)
        static = [field.name for field in fields if field.name not in floats]
        jax.tree_util.register_dataclass(keywords_only(cls), floats, static)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if isinstance(value, list):  # static fields must be hashable
                object.__setattr__(self, field.name, tuple(value))
            elif field.type in (int, "int") and isinstance(value, float) and value.is_integer():
                object.__setattr__(self, field.name, int(value))  # such as 1e6

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    @abc.abstractmethod
    def init(self, key: Key, spec: Spec) -> tuple[State, Memory]:
        """Returns `(state, memory)`.

        The state is replicated across devices. If it has a field `opt_state`, `act` must work
        without that. The memory is a replay buffer or None, and is sharded along the axes that grow
        with `spec.num_envs`. A `Replay` in it is interrupted if a resume restarts the episodes.
        """

    @abc.abstractmethod
    def act(
        self, state: State, key: Key, carry: Carry, obs: Obs, explore: bool
    ) -> tuple[Carry, Action, Tree | None]:
        """Returns `(carry, action, extras)` for a batch `[env, ...]` of observations.

        Continuous actions span [-1, 1] and discrete ones count from 0; the caller maps both to the
        environment's units. `explore` is a Python bool. If it is False, `key` must be ignored.
        """

    @abc.abstractmethod
    def learn(
        self, state: State, memory: Memory, key: Key, rollout: Rollout
    ) -> tuple[State, Memory, Metrics]:
        """Returns `(state, memory, metrics)`. Metrics are scalars, logged as means over updates.

        An agent that skips updates, as in a warm-up, adds the metric `ACTIVE`: 1 if it trained, and
        otherwise 0 with all other metrics 0. The log then averages over the updates that trained.
        """

    def check(self, spec: Spec) -> None:  # noqa: B027
        """Raises `UsageError` for settings that cannot work. Called before anything is compiled."""

    def initial_carry(self, batch: int) -> Carry:
        """The recurrent state of `batch` environments at the start of an episode, or None."""
        return None

    def exploring_carry(self, spec: Spec) -> Carry:
        """The initial carry during training. Override it to also carry, say, exploration noise."""
        return self.initial_carry(spec.num_envs)

    def actor_inputs(self, spec: Spec) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes of the observation's arrays that the actor reads, by name."""
        return by_name(spec.obs)

    def with_default_actor_keys(self, keys: tuple[str, ...]) -> Self:
        """The agent for a simulator that names the observation entries meant for the actor."""
        return self

    def transfer(self, fresh: State, trained: State) -> State:
        """The state that fine-tuning starts from, given a new state and another run's.

        By default it is `trained`, with scalar integers reset, since those count schedules' steps.
        """

        def is_counter(leaf: jax.Array) -> bool:
            return jnp.ndim(leaf) == 0 and jnp.issubdtype(jnp.result_type(leaf), jnp.integer)

        if not any(map(is_counter, jax.tree.leaves(trained))):
            return trained
        return jax.tree.map(lambda new, old: new if is_counter(old) else old, fresh, trained)

    def transfer_actor(self, fresh: State, trained: State) -> State:
        """Like `transfer`, with a new critic. An `ActorCritic` overrides it for `init_actor_only`."""
        raise UsageError(f"init_actor_only needs {type(self).__name__}.transfer_actor.")
