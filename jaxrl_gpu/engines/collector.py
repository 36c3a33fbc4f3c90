"""The engine for environments outside the agent's program: a Python loop builds the same rollout."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrl_gpu import devices, loop
from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.config import Config
from jaxrl_gpu.curriculum import Curriculum
from jaxrl_gpu.engines import programs
from jaxrl_gpu.engines.base import Advanced, Engine
from jaxrl_gpu.envs import Transition, Vectorize
from jaxrl_gpu.envs.adjustable import Values
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.episodes import EnvState
from jaxrl_gpu.envs.host.base import HostTask, HostVectorize
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.evaluation import Evaluation, warn_of_cut
from jaxrl_gpu.loop import LoopState, Step, Totals
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.trees import Action, Carry, Key, Obs, Tree, all_finite, where

_MOST_ENVS = 16
"""In an evaluation."""
_PATIENCE = 10_000
"""Without a time limit, an evaluation stops once none of its episodes has ended for so many steps."""


class _Elsewhere:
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

    def close(self) -> None:
        pass


class _Acted(NamedTuple):
    carry: Carry
    action: Action
    extras: Tree | None
    sent: Action
    """The action in the environment's units."""


def _act(
    tree: PyTreeDef, explore: bool, leaves: list, key: Key, carry: Carry, obs: Obs, done: jax.Array
) -> _Acted:
    """The policy comes as flat leaves, which cost less to pass than its tree does."""
    policy: Policy = tree.unflatten(leaves)
    agent = policy.agent
    first = agent.exploring_carry(policy.spec) if explore else agent.initial_carry(len(done))
    carry = where(done, first, carry)
    key = jax.random.wrap_key_data(key)
    carry, action, extras = policy.act(key, carry, obs, explore)
    return _Acted(carry, action, extras, loop.for_environment(policy.spec, action))


def _keys(agent: Agent, key: jax.Array, updates: jax.Array) -> jax.Array:
    return jax.random.key_data(loop.update_keys(agent, key, updates))


def _learn(
    curriculum: Curriculum | None,
    agent: Agent,
    state: LoopState,
    totals: Totals | None,
    key: Key,
    steps: Step,
    carry: Carry,
) -> tuple[LoopState, Totals, jax.Array, jax.Array]:
    """Also says whether the weights are finite, and gives the next update's keys."""
    state, added = loop.learn(agent, state, jax.random.wrap_key_data(key), steps)
    state = loop.follow(curriculum, state, added)
    carry = where(steps.transition.done[-1], agent.exploring_carry(state.spec), carry)
    totals = added if totals is None else jax.tree.map(jnp.add, totals, added)
    keys = _keys(agent, state.key, state.updates)
    return state._replace(carry=carry), totals, all_finite(state.agent), keys


@functools.lru_cache(programs.KEPT)
def _jitted(
    spec: Spec, agent_structure: object, curriculum: Curriculum | None, *options: tuple[str, Any]
) -> tuple[Any, Any]:
    """`_act` and `_learn` as new functions, whose machine code JAX frees when they go."""
    jit = functools.partial(jax.jit, compiler_options=dict(options))
    act, learn = functools.partial(_act), functools.partial(_learn, curriculum)
    return jit(act, static_argnums=(0, 1)), jit(learn, donate_argnums=1)


def _stack(*rows: Any) -> np.ndarray | jax.Array:
    """By the last row, since the first observation may come from a checkpoint."""
    on_cpu = isinstance(rows[-1], np.ndarray) or rows[-1].device.platform == "cpu"
    return np.array([np.asarray(row) for row in rows]) if on_cpu else jnp.stack(rows)


class Collector(Engine):
    """Acts and learns on the default device, and steps the environments in between."""

    longest_chunk = 1  # so that a simulator's failure leaves a state to save

    def __init__(
        self, config: Config, task: Task | HostTask, eval_task: Task | HostTask, num_updates: int
    ) -> None:
        several = {
            "stagger": config.stagger,
            "num_seeds": config.num_seeds > 1,
            "sweep": any(len(values) > 1 for values in config.sweep.values()),
            "num_devices": (config.num_devices or 1) > 1 or jax.process_count() > 1,
        }
        on_host = isinstance(task, HostTask)
        cause = f"{task.name} runs on the host" if on_host else "env_device is set"
        if name := next((name for name, asked in several.items() if asked), None):
            raise UsageError(f"{name} needs the environments in the agent's program, but {cause}.")
        episodes = config.eval_episodes
        self._envs: Any
        self._eval_envs: Any
        if isinstance(task, HostTask):
            if config.env_device is not None:
                raise UsageError(f"env_device is for JAX environments, and {task.name} is none.")
            if task.num_envs is not None and config.eval_every and eval_task.source is task.source:
                raise UsageError(f"There is only one {task.name}, to train. Set eval_every to 0.")
            self._envs, device = HostVectorize(task, config.num_envs), jax.local_devices()[0]
            sizes = config.num_envs, num_updates
            spec = Spec(
                task.obs_shape, task.action_space, *sizes, fuse=task.fuse, one_hot=task.one_hot
            )
        else:
            device = devices.find(config.env_device)
            self._envs = _Elsewhere(task, config.num_envs, device)
            spec = loop.spec_of(Vectorize(task, config.num_envs), num_updates)
        if isinstance(eval_task, HostTask):
            self._eval_envs = evaluation_envs(eval_task, episodes, config.num_envs)
        else:
            self._eval_envs = _Elsewhere(eval_task, episodes, device)
        super().__init__(config, spec, eval_task)
        self.restorable = self._envs.restorable
        self._keys: jax.Array | None = None
        self._place = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        self._agent = jax.device_put(self._agent, self._place)
        self._act, self._learn = _jitted(
            spec, jax.tree.structure(self._agent), self._curriculum, *self._options.items()
        )

    @property
    def stepping(self) -> str:
        return self._envs.stepping

    def start(self, step: int) -> LoopState:
        def init(agent: Agent, seed: jax.Array) -> tuple[LoopState, jax.Array]:
            state, key = loop.init_agent(agent, self.spec, jax.random.key(seed))
            return state, jax.random.key_data(key)

        state, key = jax.jit(init, out_shardings=self._place)(self._agent, self._seed)
        if isinstance(self._envs, _Elsewhere):
            course = loop.first_course(self._envs.env, self._values)
            state = state._replace(course=jax.device_put(jax.device_get(course), self._place))
        self._adjust(state)
        envs, obs = self._envs.reset(np.asarray(key), step)
        state = state._replace(envs=envs, obs=obs)
        self._compile(state)
        return state

    def _adjust(self, state: LoopState) -> None:
        if state.values:
            self._envs.values = jax.tree.map(np.array, state.values)

    def _compile(self, state: LoopState) -> None:
        """On blank steps, so that the first real ones are timed without compilation."""
        key = np.asarray(_keys(self._agent, state.key, state.updates))[0]
        flag, length = np.zeros(self.spec.num_envs, bool), self.config.agent.rollout_length
        leaves, tree = jax.tree.flatten(state.policy(self._agent))
        acted = self._act(tree, True, leaves, key, state.carry, state.obs, flag)
        episode: Any = getattr(state.envs, "episode", state.envs)  # all of a simulator's state
        flags: Any = dict.fromkeys(("terminated", "truncated", "valid", "diverged"), flag)
        transition = Transition(state.obs, state.obs, episode.reward, episode=episode, **flags)
        carry = acted.carry
        row = Step(state.obs, acted.action, acted.extras, transition._replace(obs=()))
        steps = jax.tree.map(lambda a: np.zeros((length, *a.shape), a.dtype), row)
        state = state._replace(envs=None, obs=None)
        self._totals = self._learn.eval_shape(self._agent, state, None, key, steps, carry)[1]
        lowered = self._learn.lower(self._agent, state, self.no_totals(), key, steps, carry)
        self.budget.check_program(lowered.compile())

    def advance(self, state: LoopState, totals: Totals, updates: int) -> Advanced:
        if self._keys is None:
            self._keys = _keys(self._agent, state.key, state.updates)
        keys = np.asarray(self._keys)
        self._adjust(state)
        leaves, tree = jax.tree.flatten(state.policy(self._agent))
        act = functools.partial(self._act, tree, True, leaves)
        envs, obs, carry = state.envs, state.obs, state.carry
        done, rows = np.zeros(self.spec.num_envs, bool), []
        for act_key, step_key in keys[1:].reshape(-1, 2, 2):
            acted = act(act_key, carry, obs, done)
            envs, transition = self._envs.step(step_key, envs, acted.sent)
            rows.append(Step(obs, acted.action, acted.extras, transition._replace(obs=())))
            carry, obs, done = acted.carry, transition.obs, transition.done
        steps, state = jax.tree.map(_stack, *rows), state._replace(envs=None, obs=None)
        learned = self._learn(self._agent, state, totals, keys[0], steps, carry)
        state, totals, finite, self._keys = learned
        return state._replace(envs=envs, obs=obs), totals, np.atleast_1d(finite)

    def evaluate(self, state: LoopState) -> Evaluation:
        key = programs.evaluation_key(self._seed, state.updates)
        return play(state.policy(self._agent), self._eval_envs, key, self.config.eval_episodes)

    def close(self) -> None:
        self._envs.close()
        self._eval_envs.close()


def evaluation_envs(task: HostTask, episodes: int, most: int = _MOST_ENVS) -> HostVectorize:
    sizes = [n for n in range(1, min(most, _MOST_ENVS) + 1) if episodes % n == 0]
    return HostVectorize(task, task.num_envs or sizes[-1])


def play(policy: Policy, envs: Any, key: jax.Array, episodes: int) -> Evaluation:
    """`evaluate`, for environments that Python steps. Each plays its share of the `episodes`."""
    size, quota = envs.num_envs, -(-episodes // envs.num_envs)
    data, (leaves, tree) = np.asarray(jax.random.key_data(key)), jax.tree.flatten(policy)
    random, found = np.random.default_rng(data), []
    (state, obs), carry = envs.reset(data), policy.agent.initial_carry(size)
    act, _ = _jitted(policy.spec, jax.tree.structure(policy.agent), None)
    played, done, waited = np.zeros(size, int), np.zeros(size, bool), 0
    while (playing := played < quota).any():
        acted = act(tree, False, leaves, data, carry, obs, done)
        step_key = random.integers(2**32, size=2, dtype=np.uint32)
        state, transition = envs.step(step_key, state, acted.sent)
        carry, obs, done = acted.carry, transition.obs, transition.done
        ended = np.asarray(transition.completed | transition.diverged) & playing
        waited = 0 if ended.any() else waited + 1
        played += ended
        if waited == _PATIENCE and envs.env.episode_length is None:
            warn_of_cut(envs.env.name, _PATIENCE)
            ended, played[:] = playing, quota
        if ended.any():
            results = Evaluation.of(transition.episode, valid=~transition.diverged)
            found.append(jax.tree.map(lambda a, rows=ended: np.asarray(a)[rows], results))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *found)
