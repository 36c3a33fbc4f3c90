"""Distillation as in DAgger (Ross et al., 2011): a student acts, and a teacher labels what it meets."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_gpu.agents.base import Agent, Rollout, Spec
from jaxrl_gpu.agents.parts import ActorCritic, distributions
from jaxrl_gpu.agents.parts.masks import find_mask
from jaxrl_gpu.agents.parts.on_policy import OnPolicy
from jaxrl_gpu.agents.parts.recurrence import Batch, Seen
from jaxrl_gpu.errors import CannotLearn, UsageError, check_float, choose
from jaxrl_gpu.networks import Network
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.spaces import Box
from jaxrl_gpu.support import trees
from jaxrl_gpu.support.trees import Action, Carry, Key, Metrics, Obs, Params, Shapes, Tree


class Trained(Protocol):
    """A `Policy`, or a `Teacher`."""

    @property
    def agent(self) -> Agent: ...
    @property
    def spec(self) -> Spec: ...
    @property
    def state(self) -> Any: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Teacher:
    """A teacher, as a run's settings record it. Its weights go into the student's checkpoints.

    Attributes:
        source: The run directory that it came from, if any.
        state: None once it is read back from the settings.
    """

    agent: Agent
    spec: Spec
    source: str | None
    state: Any = dataclasses.field(default=None, repr=False, metadata={"recorded": False})


class StudentState(NamedTuple):
    spec: Spec
    params: Params
    opt_state: optax.OptState
    normalizer: Normalizer
    updates: Array
    teacher: Tree | None
    """Its agent's state. A policy that is loaded from a run leaves it out."""


class Carries(NamedTuple):
    student: Carry
    teacher: Carry


class Distill(OnPolicy[StudentState]):
    """A student learns a teacher's actions, in any space. It never sees a reward."""

    teacher: str | os.PathLike[str] | Trained | None = None
    """The run directory of a trained agent, or in Python, a policy."""
    teacher_key: str | None = None
    """The entry of the observation that is the teacher's whole observation. None: all of it."""
    action_noise: float = 0.1
    """The deviation that the student explores with, where continuous actions span [-1, 1]."""
    learning_rate: float = 3e-3
    """The optimiser's step size, at the start."""
    critic_hidden_sizes: tuple[int, ...] | None = None
    """Unused: a student has no critic."""

    def act(
        self, state: StudentState, key: Key, carry: Carry, obs: Obs, explore: bool
    ) -> tuple[Carry, Action, Action | None]:
        """When it explores, the extras are the teacher's action."""
        own, teachers = cast(Carries, carry) if explore else (carry, None)
        spec, seen = state.spec, self._see(state, own, obs)
        if not explore:
            action = self.distribution(state.params, spec, seen).mode()
            return seen.carry, distributions.shaped(spec.action_space, action), None
        action = self.distribution(state.params, spec, seen, self.action_noise).sample(key)
        teachers, label = self._ask_teacher(state, key, teachers, obs)
        return Carries(seen.carry, teachers), distributions.shaped(spec.action_space, action), label

    def learn(
        self, state: StudentState, memory: None, key: Key, rollout: Rollout
    ) -> tuple[StudentState, None, Metrics]:
        own = rollout._replace(carry=cast(Carries, rollout.carry).student)
        state, metrics = self._fit(state, key, own, action=rollout.extras)
        return state, None, metrics

    def loss(self, params: Params, state: StudentState, batch: Batch) -> tuple[Array, Metrics]:
        """Half the squared error from the teacher's `batch.action`, and for choices, cross-entropy.

        Both are its negative log-likelihood, less a Gaussian's constant.
        """
        policy = self.distribution(params, state.spec, batch)
        constant = distributions.count_continuous(state.spec.action_space) * jnp.log(2 * jnp.pi) / 2
        loss = state.spec.masked_mean(batch.valid)(-policy.log_prob(batch.action) - constant)
        return loss, {"imitation_loss": loss}

    def distribution(
        self, params: Params, spec: Spec, seen: Seen | Batch, deviation: float = 1.0
    ) -> distributions.Distribution:
        """The student's, over the actions that the mask allows."""
        outputs = cast(Array, self._actor(spec).apply(params["actor"], seen.obs, seen.carry))
        size = distributions.count_continuous(spec.action_space)
        log_std = jnp.full(size, jnp.log(deviation), jnp.float32)
        return distributions.distribution_over(spec.action_space, outputs, log_std, seen.mask)

    def _actor(self, spec: Spec) -> Network:
        return self.make_actor(spec, distributions.count_outputs(spec.action_space))

    # The teacher.

    @property
    def _teacher(self) -> Trained:
        if self.teacher is None:
            raise CannotLearn("Distill needs a teacher: a run directory, as --agent.teacher DIR.")
        if isinstance(self.teacher, str | os.PathLike):
            raise UsageError(
                "Only `train` reads a teacher's directory. Pass load_policy(DIR) here."
            )
        if not all(hasattr(self.teacher, name) for name in ("agent", "spec", "state")):
            raise UsageError(f"teacher must be a run directory or a policy, not {self.teacher!r}.")
        return self.teacher

    def _ask_teacher(
        self, state: StudentState, key: Key, carry: Carry, obs: Obs
    ) -> tuple[Carry, Action]:
        """Its action as the environment would take it: within the bounds."""
        teacher, rows = self._teacher, len(jax.tree.leaves(obs)[0])
        given: Any = obs if self.teacher_key is None else obs[self.teacher_key]  # type: ignore[index]
        seen = teacher.spec.blank_obs(rows)
        if (names := _entries_read(teacher)) is not None:
            seen = type(seen)(seen, **{name: given[name] for name in names})  # type: ignore[call-overload, misc, call-arg]
        else:
            seen = jax.tree.unflatten(jax.tree.structure(seen), jax.tree.leaves(given))
        carry, action, _ = teacher.agent.act(state.teacher, key, carry, seen, False)

        def clipped(part: object, own: Array) -> Array:
            return jnp.clip(own, -1, 1) if isinstance(part, Box) and part.bounded else own

        return carry, jax.tree.map(clipped, state.spec.action_space.parts, action)

    def exploring_carry(self, spec: Spec) -> Carries:
        batch = spec.num_envs
        return Carries(self.initial_carry(batch), self._teacher.agent.initial_carry(batch))

    def init(self, key: Key, spec: Spec) -> tuple[StudentState, None]:
        key, gru_key = jax.random.split(key)
        weights = self._actor(spec).init(key, spec.blank_obs(), self.initial_carry(1))
        state = self._first_state(gru_key, spec, {"actor": weights})
        return StudentState(*state, None if self.teacher is None else _weights(self._teacher)), None

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_float("action_noise", self.action_noise, 0)
        for name in ("critic_keys", "critic_network"):
            if getattr(self, name) is not None:
                raise UsageError(f"A student has no critic, so leave {name} at None.")
        teacher, obs = self._teacher, spec.obs
        if teacher.spec.action_space != spec.action_space:
            raise UsageError(
                f"The teacher acts in {teacher.spec.action_space}, and this environment in "
                f"{spec.action_space}. They must be the same."
            )
        teacher.spec.check_actions(spec.action_space, spec.actuators, "the student's environment")
        if (key := self.teacher_key) is not None:
            if not isinstance(obs, Mapping):
                raise UsageError("teacher_key is set, but the observation is not a dict.")
            if key != (meant := choose("observation key in teacher_key", key, obs)):
                raise UsageError(f"teacher_key is '{key}', which the observation spells '{meant}'.")
            obs = obs[key]
        _check_readable(teacher, obs)


def _weights(teacher: Trained) -> Tree:
    """Its state without an optimiser's. Zeros keep the place of one that a checkpoint holds."""
    state = teacher.state
    if state is None:
        shapes = jax.eval_shape(lambda: teacher.agent.init(jax.random.key(0), teacher.spec)[0])
        state = trees.zeros_like(shapes)
    if "opt_state" in getattr(state, "_fields", ()):
        state = state._replace(opt_state=None)
    return jax.tree.map(jnp.array, state)


def _entries_read(teacher: Trained) -> list[str] | None:
    """Of a dict observation, those that the teacher acts by. None if it is no dict."""
    agent, obs = teacher.agent, teacher.spec.obs
    if not isinstance(obs, Mapping):
        return None
    keys = agent.seen_by_actor(teacher.spec) if isinstance(agent, ActorCritic) else None
    masks = [name for name, entry in obs.items() if find_mask({name: entry}) is not None]
    return list(dict.fromkeys([*(keys or obs), *masks]))


def _check_readable(teacher: Trained, obs: Shapes) -> None:
    def described(tree: object) -> list[tuple[str, tuple[int, ...], str]]:
        pairs = jax.tree.leaves_with_path(tree)
        return [(jax.tree_util.keystr(at, simple=True), a.shape, a.dtype.name) for at, a in pairs]

    wanted: Any = teacher.spec.obs
    given = obs
    if (names := _entries_read(teacher)) is not None and isinstance(obs, Mapping):
        wanted = {name: wanted[name] for name in names}
        given = {name: obs[name] for name in names if name in obs}
    if described(wanted) != described(given):
        raise UsageError(
            f"The teacher reads {wanted}, and here it would get {obs}. Let the environment "
            "observe that too, and if it is one entry, name it in teacher_key."
        )
