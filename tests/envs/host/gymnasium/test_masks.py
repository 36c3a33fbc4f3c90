"""Gymnasium's action masks are obeyed, and its wrappers that would falsify a run are refused."""

from operator import itemgetter

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO
from jaxrl_gpu.envs.host.base import HostVectorize
from jaxrl_gpu.envs.host.gymnasium.masks import Masking
from tests.envs.host.simulators import Counter

KEY = np.zeros(2, np.uint32)


class Doors(gymnasium.Env):
    """One of four doors is open, another in each of three steps. Walking through it pays 1."""

    observation_space, action_space = spaces.Box(0, 9, (1,), np.int64), spaces.Discrete(4)

    def info(self):
        return {"action_mask": np.int8(np.arange(4) == self.steps)}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.array([7]), self.info()

    def step(self, action):
        is_open, self.steps = action == self.steps, self.steps + 1
        return np.array([7]), float(is_open), False, self.steps == 3, self.info()


class AskedDoors(Doors):
    def info(self):
        return {}

    def action_masks(self):
        return [door == self.steps for door in range(4)]


@pytest.mark.slow
def test_an_untrained_policy_takes_only_allowed_actions():
    agent = PPO(hidden_sizes=(), rollout_length=6, num_minibatches=1, learning_rate=0.0)
    result = jrl.train(agent, Doors, total_steps=12, num_envs=2, eval_episodes=2)
    assert result.history[-1]["train/return"] == result.history[-1]["eval/return"] == 3
    assert result.policy({"observation": [7], "action_mask": [0, 0, 1, 0]}) == 2


@pytest.mark.parametrize("env", [Doors, AskedDoors])
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_each_observation_comes_with_its_own_mask(env, mode):
    envs = HostVectorize(
        jrl.make(SyncVectorEnv([env] * 2, autoreset_mode=mode) if mode else env), 2
    )
    (state, obs), pairs = envs.reset(KEY), []
    assert obs["observation"].dtype == np.int32
    for _ in range(5):
        state, step = envs.step(KEY, state, np.zeros(2, np.int32))
        if step.valid[0]:
            pairs.append(tuple(each["action_mask"][0].argmax() for each in (obs, step.next_obs)))
        obs = step.obs
    is_lost = env is AskedDoors and mode == AutoresetMode.SAME_STEP  # it resets before we can ask
    assert pairs[:4] == [(0, 1), (1, 2), *[(2, 3)] * (not is_lost), (0, 1), (1, 2)][:4]


def test_a_batchs_wrapper_may_give_the_masks():
    class Guide(gymnasium.vector.VectorWrapper):
        def action_masks(self):
            return np.eye(4, dtype=bool)[[3, 1]]

    _, obs = HostVectorize(jrl.make(Guide(SyncVectorEnv([AskedDoors] * 2))), 2).reset(KEY)
    assert obs["action_mask"].argmax(1).tolist() == [3, 1]


@pytest.mark.parametrize(
    ("space", "mask", "flat"),
    [
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 1])), "01101"),
        (spaces.MultiDiscrete([2, 3]), [False, True, True, False, True], "01101"),
        (spaces.MultiBinary(3), np.int8([0, 1, 2]), "100111"),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)), {"b": np.int8([0, 1])}, "1101"),
    ],
)
def test_masks_in_the_forms_that_gymnasium_samples_with(space, mask, flat):
    found = Masking.of(Doors.observation_space, space).flat(mask, is_last=False)
    assert "".join(map(str, found.astype(int))) == flat


@pytest.mark.parametrize(
    ("info", "message"),
    [
        (lambda self: {} if self.steps else Doors.info(self), "Give it in every step"),
        (lambda self: Doors.info(self) if self.steps else {}, "Give it in reset too"),
        (lambda self: {"action_mask": np.ones(3)}, "needs 4 values"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_named(info, message):
    envs = HostVectorize(jrl.make(type("Faulty", (Doors,), {"info": info})), 1)
    with pytest.raises((jrl.UsageError, jrl.TrainingError), match=message):
        envs.step(KEY, envs.reset(KEY)[0], np.zeros(1, np.int32))


class Spied(Counter):
    observation_space = spaces.Dict(policy=spaces.Box(0, 1), critic=spaces.Box(0, 1))


class Masked(Counter):
    observation_space = spaces.Dict(observation=spaces.Box(0, 1), action_mask=spaces.MultiBinary(2))


def test_flattening_is_known_by_the_spaces_and_a_filter_is_none():
    with pytest.raises(jrl.UsageError, match="TimeAwareObservation flattens.*actor critic"):
        jrl.make(lambda: wrappers.TimeAwareObservation(wrappers.TimeLimit(Spied(), 5)))
    pick, space = itemgetter("policy"), spaces.Box(0, 1)
    assert jrl.make(
        lambda: wrappers.TransformObservation(Spied(), pick, space)
    ).obs_shape.shape == (1,)


@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("NormalizeObservation", Counter),
        ("NormalizeReward", Counter),
        ("FlattenObservation", Spied),
        ("FlattenObservation", Masked),
    ],
)
def test_a_wrapper_that_would_falsify_a_run_is_refused_by_name(name, inner):
    def factory():
        return wrappers.TimeLimit(getattr(wrappers, name)(inner()), 5)

    outside = getattr(wrappers.vector, name)(SyncVectorEnv([inner]))
    for env in (factory, SyncVectorEnv([factory]), outside):
        with pytest.raises(jrl.UsageError, match=f"{name}.*Remove it"):
            jrl.make(env)
