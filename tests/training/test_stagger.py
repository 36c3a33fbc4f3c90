"""Episodes that outlast a rollout are staggered by default, and no logged return is the worse for it."""

import jax
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, SAC
from jaxrl_gpu.training.resolve import resolve
from tests import probes
from tests.envs.host import simulators
from tests.envs.host.test_simulators import watch


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"stagger": False}, False),
        ({"episode_length": 16}, False),
        ({"episode_length": 32, "action_repeat": 2}, False),
        ({"agent": SAC()}, False),
        ({"agent": SAC(), "stagger": True}, True),
    ],
)
def test_the_default(settings, expected):
    config = jrl.Config(env="classic/Pendulum-v1", agent=PPO(rollout_length=16), num_envs=8)
    assert resolve(config, settings).config.stagger is expected


@pytest.mark.parametrize(
    ("env", "settings"),
    [(probes.Counter(), {}), (probes.Counter(), {"env_device": "cpu"}), (simulators.Endless, {})],
    ids=["fused", "env_device", "gymnasium"],
)
def test_first_episodes_end_apart_and_only_whole_ones_are_logged(env, settings):
    seen, row = watch(env, num_envs=4, length=8, episode_length=8, stagger=True, **settings)
    assert seen["truncated"].argmax(0).tolist() == [7, 5, 3, 1]
    assert (row["train/episodes"], row["train/return"], row["train/length"]) == (1, 8, 8)


def test_a_simulators_own_time_limit_is_staggered_too():
    seen, _ = watch(lambda: TimeLimit(simulators.Endless(), 8), num_envs=4, length=7)
    assert seen["truncated"].sum(0).tolist() == [0, 1, 1, 1]
    assert seen["truncated"].argmax(0)[1:].tolist() == [5, 3, 1]
    pytest.importorskip("dm_control")
    assert jrl.make("dm_control/cartpole-swingup").time_limit == 1000


def test_an_episode_that_ends_by_itself_counts_with_its_own_length():
    envs, key = probes.batch(probes.Counter(8, terminate_at=3), 4), jax.random.key(0)
    state, step = envs.stagger(envs.reset(key)[0]), jax.jit(envs.step)
    for _ in range(3):
        state, last = step(key, state, np.zeros(4, np.int32))
    assert last.completed.tolist() == [True, True, True, False]
    assert last.episode.reward[:3].tolist() == last.episode.length[:3].tolist() == [3] * 3
