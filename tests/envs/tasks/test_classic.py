"""The classic tasks against Gymnasium's, one step at a time from the same state."""

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_gpu import Vectorize, make
from jaxrl_gpu.envs.tasks import classic
from tests.probes import play


def follow(name, actions, to_state):
    """Plays ours, checks every step against Gymnasium's, and returns what was played."""
    first, steps = play(Vectorize(make(f"classic/{name}"), actions.shape[1]), actions)
    before = np.concatenate([first[None], steps.obs[:-1]])
    theirs = gymnasium.make(name).unwrapped
    expected = []
    for at in np.ndindex(steps.reward.shape):
        theirs.reset(seed=0)
        theirs.state = to_state(before[at].astype(float))
        obs, reward, terminated, _, _ = theirs.step(actions[at])
        expected.append([*obs, reward, terminated])
    found = np.dstack([steps.next_obs, steps.reward, steps.terminated])
    assert_allclose(found.reshape(len(expected), -1), expected, rtol=1e-5, atol=1e-5)
    return steps


def test_cartpole_steps_as_gymnasiums_does():
    actions = np.random.default_rng(0).integers(2, size=(100, 8))
    steps = follow("CartPole-v1", actions, lambda obs: obs)
    assert steps.terminated.sum() > 10


@pytest.mark.parametrize("side", [-1, 1])
def test_cartpole_ends_at_the_edge_of_the_track(side):
    env = make("classic/CartPole-v1")
    ends = [env.step(None, side * np.float32([x, 1, 0, 0]), 0)[1].terminated for x in (2.37, 2.39)]
    assert ends == [False, True]


def test_pendulum_steps_as_gymnasiums_does():
    # The biases spin some pendulums up to the speed limit, with torques beyond the bounds.
    actions = np.random.default_rng(0).normal(np.linspace(-3, 3, 8)[:, None], size=(210, 8, 1))
    steps = follow("Pendulum-v1", actions, lambda o: np.array([np.arctan2(o[1], o[0]), o[2]]))
    assert np.abs(steps.next_obs[..., 2]).max() == 8
    assert set(np.nonzero(steps.truncated)[0]) == {199}


def test_acrobot_steps_as_gymnasiums_does():
    ours, theirs = make("classic/Acrobot-v1"), gymnasium.make("Acrobot-v1").unwrapped
    random, step, endings = np.random.default_rng(0), jax.jit(ours.step), 0
    theirs.reset(seed=0)
    for action in random.integers(3, size=500):
        if random.random() < 0.1:  # random torques alone would never swing it high
            theirs.state = random.uniform(-1, 1, 4) * [3, 3, 6, 12]
        outcome = step(None, np.float32(theirs.state), action)[1]
        obs, *expected, _, _ = theirs.step(action)
        assert_allclose(outcome.obs, obs, atol=2e-4)
        assert [outcome.reward, outcome.terminated] == expected
        endings += expected[1]
    assert endings > 10


@pytest.mark.parametrize("name", ["MountainCar-v0", "MountainCarContinuous-v0"])
def test_the_mountain_cars_step_as_gymnasiums_do(name):
    push = np.sign(np.sin(np.arange(400)[:, None] * np.linspace(0.06, 0.09, 8)))
    actions = 1.5 * push[..., None] if "Continuous" in name else np.int32(push + 1)
    steps = follow(name, actions, lambda obs: obs)
    assert steps.terminated.any() and steps.next_obs[..., 0].min() == np.float32(-1.2)


@pytest.mark.parametrize("name", classic.names())
def test_limits_actions_and_starts_are_gymnasiums(name):
    ours, theirs = make(f"classic/{name}"), gymnasium.make(name)
    assert ours.episode_length == theirs.spec.max_episode_steps
    for bound in ("n",) if hasattr(theirs.action_space, "n") else ("low", "high"):
        assert getattr(ours.action_space, bound) == getattr(theirs.action_space, bound)
    theirs.reset(seed=0)
    expected = np.array([theirs.reset()[0] for _ in range(4000)])
    found = play(Vectorize(ours, 4000), 1)[0]
    quantiles = [np.quantile(obs, [0, 0.25, 0.5, 0.75, 1], axis=0) for obs in (found, expected)]
    assert_allclose(*quantiles, atol=0.1 * np.ptp(expected, axis=0).max())
