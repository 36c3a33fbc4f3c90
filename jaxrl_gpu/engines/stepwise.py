"""Environments that a Python loop steps, and a policy's episodes in them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrl_gpu.agents import Spec
from jaxrl_gpu.core import loop
from jaxrl_gpu.core.evaluation import Evaluation, warn_of_cut
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.engines import programs
from jaxrl_gpu.envs import Transition, Vectorize
from jaxrl_gpu.envs.adjustable import Values
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.episodes import EnvState
from jaxrl_gpu.envs.host.base import HostTask, HostVectorize
from jaxrl_gpu.kernels.backends.platforms import platform_of
from jaxrl_gpu.support.trees import Action, Carry, Key, Obs, Tree, where

_MOST_SIMULATORS = 16
"""In an evaluation."""
_PATIENCE = 10_000
"""Without a time limit, playing stops once none of the episodes has ended for so many steps."""


class Elsewhere:
    """JAX environments on a device of their own, behind the interface of `HostVectorize`.

    Attributes:
        values: The adjustable ones that differ from the environment's own.
    """

    restorable = True

    def __init__(self, task: Task, num_envs: int, device: jax.Device) -> None:
        self._envs, self._device, self.num_envs = Vectorize(task, num_envs), device, num_envs
        self.env = task
        self.values: Values = {}
        self._reset, self._step = jax.jit(self._envs.reset), jax.jit(self._envs.step)

    @property
    def stepping(self) -> str:
        with jax.default_device(self._device):
            return f"{self._envs.stepping}, on {self._device} beside the agent"

    def check_kernel(self) -> None:
        """Now, and not at its first use."""
        self._envs.choice.refusal(platform_of(self._device))

    def reset(self, key: np.ndarray, step: int = 0) -> tuple[EnvState, Obs]:
        """A resumed run replaces the result with its checkpoint's, so `step` has no part in it."""
        with jax.default_device(self._device):
            state, obs = self._reset(jax.device_put(key, self._device), self.values)
        return state, jax.device_get(obs)

    def step(self, key: Any, state: EnvState, action: Action) -> tuple[EnvState, Transition]:
        with jax.default_device(self._device):
            action = jax.tree.map(np.asarray, action)
            state, transition = self._step(key, state, action, self.values)
        return state, jax.tree.map(np.asarray, transition)

    def stagger(self, state: EnvState) -> EnvState:
        with jax.default_device(self._device):
            return jax.device_put(self._envs.stagger(state), self._device)

    def close(self) -> None:
        pass


Envs = HostVectorize | Elsewhere


def simulators(task: HostTask, episodes: int, most: int = _MOST_SIMULATORS) -> HostVectorize:
    """As many as share those episodes evenly."""
    sizes = [n for n in range(1, min(most, _MOST_SIMULATORS) + 1) if episodes % n == 0]
    return HostVectorize(task, task.num_envs or sizes[-1])


class Acted(NamedTuple):
    carry: Carry
    action: Action
    extras: Tree | None
    sent: Action
    """The action in the environment's units."""


def _act(
    tree: PyTreeDef, explore: bool, leaves: list, key: Key, carry: Carry, obs: Obs, done: jax.Array
) -> Acted:
    """The policy comes as flat leaves, which cost less to pass than its tree does."""
    policy: Policy = tree.unflatten(leaves)
    agent = policy.agent
    first = agent.exploring_carry(policy.spec) if explore else agent.initial_carry(len(done))
    carry = where(done, first, carry)
    key = jax.random.wrap_key_data(key)
    carry, action, extras = policy.act(key, carry, obs, explore)
    return Acted(carry, action, extras, loop.for_environment(policy.spec, action))


@functools.lru_cache(programs.KEPT)
def acting(spec: Spec, agent_structure: object, *options: tuple[str, Any]) -> Callable[..., Acted]:
    """`_act` as a new function, whose machine code JAX frees when it goes."""
    return jax.jit(functools.partial(_act), static_argnums=(0, 1), compiler_options=dict(options))


class Played(NamedTuple):
    """One step of a batch.

    Attributes:
        played: How many episodes each environment had finished before.
        ended: Where one of those that were asked for has ended.
    """

    obs: Obs
    action: Action
    transition: Transition
    played: np.ndarray
    ended: np.ndarray


def steps(policy: Policy, envs: Envs, key: jax.Array, episodes: int) -> Iterator[Played]:
    """Until each environment has played its share of the `episodes`."""
    size, quota = envs.num_envs, -(-episodes // envs.num_envs)
    data, (leaves, tree) = np.asarray(jax.random.key_data(key)), jax.tree.flatten(policy)
    random = np.random.default_rng(data)
    state: Any
    (state, obs), carry = envs.reset(data), policy.agent.initial_carry(size)
    act = acting(policy.spec, jax.tree.structure(policy.agent))
    played, done, waited = np.zeros(size, int), np.zeros(size, bool), 0
    while (playing := played < quota).any():
        acted = act(tree, False, leaves, data, carry, obs, done)
        step_key = random.integers(2**32, size=2, dtype=np.uint32)
        state, transition = envs.step(step_key, state, acted.sent)
        ended = np.asarray(transition.completed | transition.diverged) & playing
        waited = 0 if ended.any() else waited + 1
        if waited == _PATIENCE and envs.env.episode_length is None:
            warn_of_cut(envs.env.name, _PATIENCE)
            yield Played(obs, acted.sent, transition, played, ended=playing)
            return
        yield Played(obs, acted.sent, transition, played, ended)
        carry, obs, done = acted.carry, transition.obs, np.asarray(transition.done)
        played = played + ended  # a new array, since the caller may keep the last


def evaluate(policy: Policy, envs: Envs, key: jax.Array, episodes: int) -> Evaluation:
    found = []
    for now in steps(policy, envs, key, episodes):
        if now.ended.any():
            results = Evaluation.of(now.transition.episode, valid=~now.transition.diverged)
            found.append(jax.tree.map(lambda a, rows=now.ended: np.asarray(a)[rows], results))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *found)
