"""The engine for environments outside the agent's program: a Python loop builds the same rollout."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.config import Config
from jaxrl_gpu.core import loop
from jaxrl_gpu.core.curriculum import Curriculum
from jaxrl_gpu.core.evaluation import Evaluation
from jaxrl_gpu.core.loop import Interaction, LoopState, Totals
from jaxrl_gpu.engines import devices, programs, stepwise
from jaxrl_gpu.engines.base import Advanced, Engine, Stage
from jaxrl_gpu.envs import Transition, Vectorize
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.host.base import HostTask, HostVectorize
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.support.trees import Carry, Key, all_finite, where


def _keys(agent: Agent, key: jax.Array, updates: jax.Array) -> jax.Array:
    return jax.random.key_data(loop.update_keys(agent, key, updates))


def _learn(
    curriculum: Curriculum | None,
    agent: Agent,
    state: LoopState,
    totals: Totals | None,
    key: Key,
    steps: Interaction,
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
def _learning(
    spec: Spec, agent_structure: object, curriculum: Curriculum | None, *options: tuple[str, Any]
) -> jax.stages.Wrapped:
    """`_learn` as a new function, whose machine code JAX frees when it goes."""
    learn = functools.partial(_learn, curriculum)
    return jax.jit(learn, donate_argnums=1, compiler_options=dict(options))


def _stack(*rows: Any) -> np.ndarray | jax.Array:
    """By the last row, since the first observation may come from a checkpoint."""
    on_cpu = isinstance(rows[-1], np.ndarray) or rows[-1].device.platform == "cpu"
    return np.array([np.asarray(row) for row in rows]) if on_cpu else jnp.stack(rows)


class HostEngine(Engine):
    """Acts and learns on the default device, and steps the environments in between."""

    longest_chunk = 1  # so that a simulator's failure leaves a state to save
    in_one_program = False

    def __init__(
        self, config: Config, task: Task | HostTask, eval_task: Task | HostTask, num_updates: int
    ) -> None:
        several = {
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
            if config.stagger and not task.can_stagger:
                raise UsageError(
                    f"stagger shortens our time limit, and {task.name} applies its own."
                )
            staggered = dataclasses.replace(task, stagger=bool(config.stagger))
            self._envs, device = HostVectorize(staggered, config.num_envs), jax.local_devices()[0]
            spec = Spec(
                task.obs_shape,
                task.action_space,
                config.num_envs,
                num_updates,
                fuse=task.fuse,
                one_hot=task.one_hot,
                actuators=task.actuators,
                older_inputs=task.older_inputs,
            )
        else:
            device = devices.find(config.env_device)
            self._envs = stepwise.Elsewhere(task, config.num_envs, device)
            spec = loop.spec_of(Vectorize(task, config.num_envs), num_updates)
        if isinstance(eval_task, HostTask):
            self._eval_envs = stepwise.simulators(eval_task, episodes, config.num_envs)
        else:
            self._eval_envs = stepwise.Elsewhere(eval_task, episodes, device)
        super().__init__(config, spec, eval_task)
        self.restorable = self._envs.restorable
        self._keys: jax.Array | None = None
        self._place = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        self._agent = jax.device_put(self._agent, self._place)
        structure, options = jax.tree.structure(self._agent), self._options.items()
        self._act = stepwise.acting(spec, structure, *options)
        self._learn: Any = _learning(spec, structure, self._curriculum, *options)

    @property
    def stepping(self) -> str:
        return self._envs.stepping

    def _start(self, step: int, stage: Stage) -> LoopState:
        def init(agent: Agent, seed: jax.Array) -> tuple[LoopState, jax.Array]:
            state, key = loop.init_agent(agent, self.spec, jax.random.key(seed))
            return state, jax.random.key_data(key)

        for envs in (self._envs, self._eval_envs) if self.config.eval_every else (self._envs,):
            if isinstance(envs, stepwise.Elsewhere):
                envs.check_kernel()
        stage("Compiling the training step")
        state, key = jax.jit(init, out_shardings=self._place)(self._agent, self._seed)
        if isinstance(self._envs, stepwise.Elsewhere):
            curriculum_state = loop.init_curriculum(self._envs.env, self._values)
            state = state._replace(
                curriculum_state=jax.device_put(jax.device_get(curriculum_state), self._place)
            )
        self._adjust(state)
        envs, obs = self._envs.reset(np.asarray(key), step)
        if self.config.stagger and isinstance(self._envs, stepwise.Elsewhere):
            envs = self._envs.stagger(envs)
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
        row = Interaction(state.obs, acted.action, acted.extras, transition._replace(obs=()))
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
            rows.append(Interaction(obs, acted.action, acted.extras, transition._replace(obs=())))
            carry, obs, done = acted.carry, transition.obs, transition.done
        steps, state = jax.tree.map(_stack, *rows), state._replace(envs=None, obs=None)
        learned = self._learn(self._agent, state, totals, keys[0], steps, carry)
        state, totals, finite, self._keys = learned
        return state._replace(envs=envs, obs=obs), totals, np.atleast_1d(finite)

    def evaluate(self, state: LoopState) -> Evaluation:
        key = programs.evaluation_key(self._seed, state.updates)
        policy = state.policy(self._agent)
        return stepwise.evaluate(policy, self._eval_envs, key, self.config.eval_episodes)

    def close(self) -> None:
        self._envs.close()
        self._eval_envs.close()
