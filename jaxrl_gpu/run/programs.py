"""The compiled programs of a run.

This is the one place that applies, from the outside in: `jit` with donation, `shard_map` over
devices, `vmap` over a population, and the loop over updates.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu import loop
from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.devices import AXIS
from jaxrl_gpu.envs import Vectorize
from jaxrl_gpu.evaluation import Evaluation, evaluate
from jaxrl_gpu.loop import LoopState, Totals
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.trees import all_finite

_EVALUATION_STREAM = 2**32 - 1
"""Folded into the seed. Training splits the same key, which yields the streams from 0 up."""


class Layout(NamedTuple):
    """All that fixes the programs besides the agent's sizes. Equal layouts share them.

    Attributes:
        envs: The environments of one member on one device.
        mesh: None on one device.
    """

    envs: Vectorize
    num_updates: int
    population: bool = False
    mesh: Any = None
    stagger: bool = False

    @property
    def spec(self) -> Spec:
        axis = (None, 1) if self.mesh is None else (AXIS, self.mesh.size)
        envs = self.envs
        return Spec(envs.obs_shape, envs.action_space, envs.num_envs, self.num_updates, *axis)

    def per_member(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if self.population else function

    def per_device(self, function: Callable[..., Any], ins: Any, outs: Any) -> Callable[..., Any]:
        if self.mesh is None:
            return function
        # The check of varying values rejects loops inside third-party physics.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False
        )

    def partition(self, agent: Agent) -> Any:
        """How devices divide the state: by environment, and so does all memory that is kept by one."""
        if self.mesh is None:
            return None
        spec, members = self.spec, (None,) * self.population
        whole = dataclasses.replace(spec, num_envs=spec.num_envs * spec.num_devices, num_devices=1)
        member = jax.tree.map(lambda _: jax.ShapeDtypeStruct((), jnp.float32), agent)
        part, entire = (
            jax.eval_shape(lambda agent, s=s: agent.init(jax.random.key(0), s)[1], member)
            for s in (spec, whole)
        )

        def divided(a: Any, b: Any) -> Any:
            axes = (AXIS if m != n else None for m, n in zip(a.shape, b.shape, strict=True))
            return jax.P(*members, *axes)

        leaves, tree = jax.tree.flatten(part)
        memory = jax.tree.unflatten(tree, map(divided, leaves, jax.tree.leaves(entire)))
        by_env, same = jax.P(*members, AXIS), jax.P()
        return LoopState(spec, same, memory, by_env, by_env, by_env, same, same)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=0)
def init(layout: Layout, agent: Agent, seed: jax.Array) -> LoopState:
    def one(agent: Agent, seed: jax.Array) -> LoopState:
        key, axis_name = jax.random.key(seed), layout.spec.axis_name
        state = loop.init(agent, layout.envs, key, layout.num_updates, axis_name)
        return state._replace(envs=layout.envs.stagger(state.envs)) if layout.stagger else state

    return layout.per_device(layout.per_member(one), jax.P(), layout.partition(agent))(agent, seed)


@functools.partial(jax.jit, static_argnums=0)
def _step(layout: Layout, agent: Agent, state: LoopState) -> tuple[LoopState, Totals]:
    return layout.per_member(lambda a, s: loop.train_step(a, layout.envs, s))(agent, state)


def totals_shape(layout: Layout, agent: Agent, state: LoopState) -> Totals:
    parts = layout.partition(agent)
    step = layout.per_device(functools.partial(_step, layout), (jax.P(), parts), (parts, jax.P()))
    return jax.eval_shape(step, agent, state)[1]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def chunk(
    layout: Layout, agent: Agent, state: LoopState, totals: Totals, updates: jax.Array
) -> tuple[LoopState, Totals, jax.Array]:
    """Also says whose weights are finite.

    The count is a value, so chunks of any length share one program and one order of sums.
    """

    def run(agent: Agent, state: LoopState, totals: Totals, updates: jax.Array) -> Any:
        def step(_: jax.Array, before: tuple[LoopState, Totals]) -> tuple[LoopState, Totals]:
            state, added = _step(layout, agent, before[0])
            return state, jax.tree.map(jnp.add, before[1], added)

        state, totals = jax.lax.fori_loop(0, updates, step, (state, totals))
        return state, totals, layout.per_member(all_finite)(state.agent)

    parts, same = layout.partition(agent), jax.P()
    sharded = layout.per_device(run, (same, parts, same, same), (parts, same, same))
    return sharded(agent, state, totals, updates)


def evaluation_key(seed: Any, updates: Any) -> jax.Array:
    stream = jax.random.fold_in(jax.random.key(seed), np.uint32(_EVALUATION_STREAM))
    return jax.random.fold_in(stream, updates)


@functools.partial(jax.jit, static_argnums=0)
def evaluation(layout: Layout, policy: Policy, seed: jax.Array, updates: jax.Array) -> Evaluation:
    def one(policy: Policy, seed: jax.Array, updates: jax.Array) -> Evaluation:
        # A diverged member would otherwise force a reset in every step.
        policy = jax.tree.map(jnp.nan_to_num, policy) if layout.population else policy
        return evaluate(policy, layout.envs, evaluation_key(seed, updates))

    return layout.per_member(one)(policy, seed, updates)
