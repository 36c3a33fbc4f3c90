"""Gymnasium environments that stray from its interface."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO
from jaxrl_gpu.engines import evaluation
from jaxrl_gpu.envs.host.base import HostVectorize
from tests.probes import Fixed

KEY, OBS = np.zeros(2, np.uint32), np.zeros(1, np.float32)


class Stray(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, first=(OBS, {}), later=(OBS, 1, False, False, {}), space=None):
        self.first, self.later, self.observation_space = (
            first,
            later,
            space or spaces.Box(0, 9, (1,)),
        )

    def reset(self, *, seed=None, options=None):
        return self.first

    def step(self, action):
        return self.later


class Seedless(Stray):
    def reset(self):
        return self.first


def one_step(env, **options):
    envs = HostVectorize(jrl.make(env, **options), 2)
    return envs.step(KEY, envs.reset(KEY)[0], np.zeros(2, int))[1]


def test_what_is_plain_enough_is_taken():
    step = one_step(Stray, later=(7, np.array([2.5]), np.array([True]), 0, None))
    assert (step.next_obs.tolist(), step.reward.tolist()) == ([[7], [7]], [2.5, 2.5])
    assert step.terminated.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"first": OBS}, r"reset must return \(obs, info\), not an array"),
        ({"first": (np.zeros(3), {})}, r"reset's obs is .* shape \(3,\), but observation_space"),
        ({"later": (OBS, 1, False, {})}, "step must return .* not 4 values"),
        ({"later": (None, 1, False, False, {})}, "step's obs is None"),
        ({"later": (OBS, np.ones(2), False, False, {})}, "step's reward is an array.*one number"),
        ({"later": (OBS, None, False, False, {})}, "step's reward is None"),
        ({"later": (OBS, 1, [True, False], False, {})}, "step's terminated"),
        ({"space": spaces.Discrete(3), "first": (3, {})}, "reset's obs is 3, but"),
        ({"space": spaces.Dict(a=spaces.Discrete(3)), "first": ({"b": 0}, {})}, r"dict of \['b'\]"),
    ],
)
def test_the_rest_is_refused_by_name(options, message):
    with pytest.raises(jrl.UsageError, match=f"Stray: .*{message}"):
        one_step(Stray, **options)


def test_a_reset_without_a_seed_is_refused():
    with pytest.raises(jrl.UsageError, match=r"Write reset\(self, \*, seed=None"):
        one_step(Seedless)


def test_one_object_is_not_several_environments():
    env = Stray()
    task = jrl.make(lambda: env)
    (first := HostVectorize(task, 1)).reset(KEY)
    for attempt in (
        lambda: HostVectorize(task, 1).reset(KEY),
        lambda: one_step(lambda: gymnasium.Wrapper(env)),
        lambda: jrl.make(gymnasium.vector.SyncVectorEnv([lambda: env] * 2)),
    ):
        with pytest.raises(jrl.UsageError, match="same object"):
            attempt()
    first.close()
    HostVectorize(task, 1).reset(KEY)


def test_an_endless_evaluation_is_cut_and_asks_for_a_limit(monkeypatch):
    monkeypatch.setattr(evaluation, "_PATIENCE", 20)
    with pytest.warns(UserWarning, match="not ended after 20 steps.*episode_length"):
        result = jrl.train(Fixed(), Stray, total_steps=8, num_envs=2)
    assert result.history[-1]["eval/return"] == 20


def test_an_absurd_batch_is_refused_before_it_is_built():
    with pytest.raises(
        jrl.UsageError, match="num_envs for Stray is 5,000, and can be at most 1,024"
    ):
        jrl.train(PPO(), jrl.make(Stray, subprocesses=True), num_envs=5000)
