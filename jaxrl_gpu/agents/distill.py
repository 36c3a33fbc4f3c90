"""Distillation as in DAgger (Ross et al., 2011): a student acts, and a teacher labels its states."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_gpu.agents.base import Agent, Rollout, Spec
from jaxrl_gpu.agents.parts import distributions
from jaxrl_gpu.agents.parts.on_policy import Batch, OnPolicy, PolicyInput
from jaxrl_gpu.errors import CannotLearn, UsageError, check_float, choose
from jaxrl_gpu.networks import Network
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.spaces import ACTION_MASK, Box
from jaxrl_gpu.support import trees
from jaxrl_gpu.support.trees import Action, Carry, Key, Loss, Metrics, Obs, Params, Tree


@runtime_checkable
class PolicyLike(Protocol):
    """A `Policy`, or a `Teacher`."""

    @property
    def agent(self) -> Agent: ...
    @property
    def spec(self) -> Spec: ...
    @property
    def state(self) -> Any: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Teacher:
    """A teacher, as a run's settings record it. Its weights go into the student's checkpoints."""

    agent: Agent
    spec: Spec
    source: str | None
    """The run directory that it came from, if any."""
    state: Any = dataclasses.field(default=None, repr=False, metadata={"recorded": False})
    """None once it is read back from the settings."""


class StudentState(NamedTuple):
    spec: Spec
    params: Params
    opt_state: optax.OptState
    normalizer: Normalizer
    updates: Array
    teacher: Tree | None
    """The teacher's state. A policy that is loaded from a run omits it."""


class Carries(NamedTuple):
    student: Carry
    teacher: Carry


class Distill(OnPolicy[StudentState]):
    """Teacher-student distillation, for every action space. The student never sees a reward."""

    teacher: str | os.PathLike[str] | PolicyLike | None = None
    """The run directory of a trained agent, or in Python, a policy."""
    teacher_key: str | None = None
    """Entry of the observation that the teacher gets as its observation. None: all of it."""
    action_noise: float = 0.1
    """Standard deviation of the student's exploration noise, where actions span [-1, 1]."""
    critic_hidden_sizes: tuple[int, ...] | None = None
    """Unused: a student has no critic."""
    learning_rate: float = 3e-3

    def act(
        self, state: StudentState, key: Key, carry: Carry, obs: Obs, explore: bool
    ) -> tuple[Carry, Action, Action | None]:
        """During exploration, the extras are the teacher's action."""
        carry, teacher_carry = cast(Carries, carry) if explore else (carry, None)
        space, inputs = state.spec.action_space, self._policy_input(state, carry, obs)
        policy = self.distribution(state.params, state.spec, inputs, std=self.action_noise)
        action = distributions.unflatten(space, policy.sample(key) if explore else policy.mode())
        if not explore:
            return inputs.carry, action, None
        teacher_carry, label = self._teacher_action(state, key, teacher_carry, obs)
        return Carries(student=inputs.carry, teacher=teacher_carry), action, label

    def learn(
        self, state: StudentState, memory: None, key: Key, rollout: Rollout
    ) -> tuple[StudentState, None, Metrics]:
        rollout = rollout._replace(carry=cast(Carries, rollout.carry).student)
        state, metrics = self._train_epochs(state, key, rollout, action=rollout.extras)
        return state, None, metrics

    def loss(self, params: Params, state: StudentState, batch: Batch) -> Loss:
        """The negative log-likelihood of the teacher's action, without the Gaussian's constant.

        That is half the squared error for continuous actions, and cross-entropy for discrete ones.
        """
        policy = self.distribution(params, state.spec, batch)
        constant = distributions.count_continuous(state.spec.action_space) * jnp.log(2 * jnp.pi) / 2
        loss = state.spec.masked_mean(batch.valid)(-policy.log_prob(batch.action) - constant)
        return loss, {"imitation_loss": loss}

    def distribution(
        self, params: Params, spec: Spec, inputs: PolicyInput | Batch, std: float = 1.0
    ) -> distributions.Distribution:
        """The student's policy, over the actions that the mask allows."""
        outputs = cast(Array, self._actor(spec).apply(params["actor"], inputs.obs, inputs.carry))
        size = distributions.count_continuous(spec.action_space)
        log_std = jnp.full(size, jnp.log(std), jnp.float32)
        return distributions.distribution_over(spec.action_space, outputs, log_std, inputs.mask)

    def _actor(self, spec: Spec) -> Network:
        return self.make_actor(spec, distributions.count_outputs(spec.action_space))

    # The teacher.

    @property
    def _teacher(self) -> PolicyLike:
        if self.teacher is None:
            raise CannotLearn("Distill needs a teacher: a run directory, as --agent.teacher DIR.")
        if isinstance(self.teacher, str | os.PathLike):
            raise UsageError("Only `train` reads a teacher's directory. Pass load_policy(DIR).")
        if not isinstance(self.teacher, PolicyLike):
            raise UsageError(f"teacher must be a run directory or a policy, not {self.teacher!r}.")
        return self.teacher

    def _teacher_action(
        self, state: StudentState, key: Key, carry: Carry, obs: Obs
    ) -> tuple[Carry, Action]:
        """The teacher's deterministic action, clipped as the environment would clip it."""
        teacher, rows = self._teacher, len(jax.tree.leaves(obs)[0])
        entry = obs if self.teacher_key is None else cast(dict, obs)[self.teacher_key]
        given, blank = trees.by_name(entry), teacher.spec.blank_obs(rows)
        arrays = trees.by_name(blank) | {name: given[name] for name in _inputs_of(teacher)}
        teacher_obs = jax.tree.unflatten(jax.tree.structure(blank), arrays.values())
        carry, action, _ = teacher.agent.act(state.teacher, key, carry, teacher_obs, False)

        def clipped(part: object, own: Array) -> Array:
            return jnp.clip(own, -1, 1) if isinstance(part, Box) and part.bounded else own

        return carry, jax.tree.map(clipped, state.spec.action_space.parts, action)

    def exploring_carry(self, spec: Spec) -> Carries:
        batch = spec.num_envs
        return Carries(self.initial_carry(batch), self._teacher.agent.initial_carry(batch))

    def init(self, key: Key, spec: Spec) -> tuple[StudentState, None]:
        key, gru_key = jax.random.split(key)
        weights = self._actor(spec).init(key, spec.blank_obs(), self.initial_carry(1))
        state = self._initial_state(gru_key, spec, {"actor": weights})
        teacher = None if self.teacher is None else _acting_state(self._teacher)
        return StudentState(**state._asdict(), teacher=teacher), None

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_float("action_noise", self.action_noise, 0)
        for name in ("critic_keys", "critic_network"):
            if getattr(self, name) is not None:
                raise UsageError(f"A student has no critic, so leave {name} at None.")
        teacher, obs = self._teacher, spec.obs
        teacher.spec.check_actions(spec.action_space, spec.actuators, "the student's environment")
        if (key := self.teacher_key) is not None:
            if not isinstance(obs, Mapping):
                raise UsageError("teacher_key is set, but the observation is not a dict.")
            if key != (meant := choose("observation key in teacher_key", key, obs)):
                raise UsageError(f"teacher_key is '{key}', which the observation spells '{meant}'.")
            obs = obs[key]
        wanted, given = _inputs_of(teacher), trees.by_name(obs)
        same_size = isinstance(obs, Mapping) or len(given) == len(jax.tree.leaves(teacher.spec.obs))
        found = {name: given.get(name) for name in wanted}
        if not same_size or trees.shapes_of(found) != trees.shapes_of(wanted):
            raise UsageError(
                f"The teacher reads {wanted.get('', wanted)}, and here it would get {obs}. Let the "
                "environment observe that too, and if it is one entry, name it in teacher_key."
            )


def _acting_state(teacher: PolicyLike) -> Tree:
    """The teacher's state without `opt_state`. Zeros stand in for one that a checkpoint will fill."""
    state = teacher.state
    if state is None:
        shapes = jax.eval_shape(lambda: teacher.agent.init(jax.random.key(0), teacher.spec)[0])
        state = trees.zeros_like(shapes)
    if "opt_state" in getattr(state, "_fields", ()):
        state = state._replace(opt_state=None)
    return jax.tree.map(jnp.array, state)


def _inputs_of(teacher: PolicyLike) -> dict[str, jax.ShapeDtypeStruct]:
    """The arrays of the observation that the teacher reads, by name: its actor's, and the mask."""
    arrays = trees.by_name(teacher.spec.obs)
    masks = {name: a for name, a in arrays.items() if ACTION_MASK in name.split(".")}
    return teacher.agent.actor_inputs(teacher.spec) | masks
