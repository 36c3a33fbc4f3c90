"""The compiled programs of a run.

This is the one place that applies, from the outside in: `jit` with donation, `shard_map` over
devices, `vmap` over a population, and the loop over updates.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.core import loop
from jaxrl_gpu.core.curriculum import Curriculum
from jaxrl_gpu.core.evaluation import Evaluation, run_episodes
from jaxrl_gpu.core.loop import LoopState, Totals
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.engines.devices import AXIS
from jaxrl_gpu.envs import Vectorize
from jaxrl_gpu.envs.adjustable import Values
from jaxrl_gpu.envs.host.base import HostVectorize
from jaxrl_gpu.support.trees import Action, Carry, Key, Obs, Tree, all_finite, where

F = TypeVar("F", bound=Callable[..., object])
_Sums = tuple[LoopState, Totals]

KEPT = 2  # the programs of this many recent runs stay compiled, for a later run of the same sizes
_EVALUATION_STREAM = 2**32 - 1
"""Folded into the seed. Training splits the same key, which yields the streams from 0 up."""


def spec_on(envs: Vectorize | HostVectorize, num_updates: int, num_devices: int) -> Spec:
    """The spec of a run in which each device has the batch `envs`."""
    axis_name = AXIS if num_devices > 1 else None
    return loop.spec_of(envs, num_updates, axis_name=axis_name, num_devices=num_devices)


class Layout(NamedTuple):
    """What fixes the programs, apart from the agent's sizes. Equal layouts share their programs."""

    envs: Vectorize
    """The environments of one member on one device."""
    num_updates: int
    population: bool = False
    mesh: jax.sharding.Mesh | None = None
    """None on one device."""
    stagger: bool = False
    curriculum: Curriculum | None = None

    @property
    def spec(self) -> Spec:
        return spec_on(self.envs, self.num_updates, 1 if self.mesh is None else self.mesh.size)

    def per_member(self, function: F) -> F:
        return jax.vmap(function) if self.population else function

    def per_device(self, function: F, ins: object, outs: object) -> F:
        if (mesh := self.mesh) is None:
            return function
        # The check of varying values rejects loops inside third-party physics.
        return jax.shard_map(function, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)

    def partition(self, agent: Agent) -> LoopState | None:
        """How the state is sharded: the environments and the replay buffer, by environment."""
        if self.mesh is None:
            return None
        spec, members = self.spec, (None,) * self.population
        all_envs = spec.num_envs * spec.num_devices
        global_spec = dataclasses.replace(spec, num_envs=all_envs, num_devices=1)
        member = jax.tree.map(lambda _: jax.ShapeDtypeStruct((), jnp.float32), agent)
        part, entire = (
            jax.eval_shape(lambda agent, s=s: agent.init(jax.random.key(0), s)[1], member)
            for s in (spec, global_spec)
        )

        def divided(a: jax.ShapeDtypeStruct, b: jax.ShapeDtypeStruct) -> jax.P:
            axes = (AXIS if m != n else None for m, n in zip(a.shape, b.shape, strict=True))
            return jax.P(*members, *axes)

        leaves, tree = jax.tree.flatten(part)
        memory = jax.tree.unflatten(tree, map(divided, leaves, jax.tree.leaves(entire)))
        by_env, same = jax.P(*members, AXIS), jax.P()
        parts: Any = dict.fromkeys(("envs", "obs", "carry"), by_env)
        parts |= dict.fromkeys(("agent", "key", "updates", "curriculum_state"), same)
        return LoopState(spec=spec, memory=memory, **parts)


class Programs:
    """A layout's jitted functions. JAX frees their machine code along with this object."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.init, self.finite = jax.jit(self._init), jax.jit(self._finite)
        self.chunk = jax.jit(self._chunk, donate_argnums=(1, 2))
        self.evaluation = functools.lru_cache(KEPT)(self._evaluation)
        self._step = jax.jit(layout.per_member(self._train_step))

    def _train_step(self, agent: Agent, state: LoopState) -> _Sums:
        return loop.train_step(agent, self.layout.envs, state, self.layout.curriculum)

    def _init(self, agent: Agent, seed: jax.Array, values: Values) -> LoopState:
        layout = self.layout
        envs, num_updates, axis_name = layout.envs, layout.num_updates, layout.spec.axis_name

        def one(agent: Agent, seed: jax.Array, values: Values) -> LoopState:
            key = jax.random.key(seed)
            return loop.init(agent, envs, key, num_updates, axis_name, values, layout.stagger)

        sharded = layout.per_device(layout.per_member(one), jax.P(), layout.partition(agent))
        return sharded(agent, seed, values)

    def totals_shape(self, agent: Agent, state: LoopState) -> Totals:
        parts = self.layout.partition(agent)
        step = self.layout.per_device(self._step, (jax.P(), parts), (parts, jax.P()))
        return jax.eval_shape(step, agent, state)[1]

    def _chunk(
        self, agent: Agent, state: LoopState, totals: Totals, updates: jax.Array | None
    ) -> _Sums:
        """The training loop. `updates` is traced, so chunks of any length share one program.

        None runs one update with no loop around it, for a GPU, where the host would have to fetch the
        loop's counter after every update. The host then queues the updates without waiting.
        """

        def run(agent: Agent, start: _Sums, updates: jax.Array | None) -> _Sums:
            def step(_: object, before: _Sums) -> _Sums:
                state, totals = before
                state, added = self._step(agent, state)
                return state, jax.tree.map(jnp.add, totals, added)

            return step(0, start) if updates is None else jax.lax.fori_loop(0, updates, step, start)

        parts, same = self.layout.partition(agent), jax.P()
        sharded = self.layout.per_device(run, (same, (parts, same), same), (parts, same))
        return sharded(agent, (state, totals), updates)

    def _finite(self, weights: object) -> jax.Array:
        """Whether each member's weights are finite."""
        return jnp.atleast_1d(self.layout.per_member(all_finite)(weights))

    def _evaluation(self, envs: Vectorize) -> jax.stages.Wrapped:
        """Closes over `envs`, since JAX's caches would keep a static argument alive forever."""

        def one(policy: Policy, seed: jax.Array, updates: jax.Array) -> Evaluation:
            # A failed member would otherwise force a reset in every step.
            policy = jax.tree.map(jnp.nan_to_num, policy) if self.layout.population else policy
            return run_episodes(policy, envs, evaluation_key(seed, updates), quota=1)

        return jax.jit(self.layout.per_member(one))


@functools.lru_cache(KEPT)
def programs_for(layout: Layout, agent_structure: object) -> Programs:
    return Programs(layout)


def evaluation_key(seed: ArrayLike, updates: ArrayLike) -> jax.Array:
    stream = jax.random.fold_in(jax.random.key(seed), np.uint32(_EVALUATION_STREAM))
    return jax.random.fold_in(stream, updates)


class Acted(NamedTuple):
    """The result of `Agent.act`, and its action in the environment's units."""

    carry: Carry
    action: Action
    extras: Tree | None
    env_action: Action


def acting(policy: Policy, explore: bool, **options: Any) -> Callable[..., Acted]:
    """A function of `(key data, carry, obs, done)`, for a Python loop to call at every step."""
    leaves, structure = jax.tree.flatten(policy)  # which cost less to pass than the tree does
    return functools.partial(_acting(structure, explore, **options), leaves)


@functools.lru_cache(2 * KEPT)
def _acting(structure: Any, explore: bool, **options: Any) -> Callable[..., Acted]:
    def act(leaves: list, key: Key, carry: Carry, obs: Obs, done: jax.Array) -> Acted:
        policy: Policy = structure.unflatten(leaves)
        agent = policy.agent
        first = agent.exploring_carry(policy.spec) if explore else agent.initial_carry(len(done))
        carry = where(done, first, carry)
        carry, action, extras = policy.act(jax.random.wrap_key_data(key), carry, obs, explore)
        return Acted(carry, action, extras, loop.to_env_action(policy.spec, action))

    return jax.jit(act, compiler_options=options)
