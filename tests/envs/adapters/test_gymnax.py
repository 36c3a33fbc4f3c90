import jax
import numpy as np
import pytest

import jaxrl_gpu as jrl
from tests.probes import batch, play

gymnax = pytest.importorskip("gymnax")
pytest.importorskip("gymnax.wrappers")


def test_a_time_limit_truncates_and_a_fall_terminates():
    actions = np.stack([np.arange(15) % 2, np.zeros(15)], axis=1)  # one balances, and one falls
    steps = play(batch("gymnax/CartPole-v1", 2, max_steps_in_episode=15), actions)[1]
    assert np.argwhere(steps.truncated).tolist() == [[14, 0]]
    assert steps.terminated.sum(0).tolist() == [0, 1]


@pytest.mark.slow
def test_minatar_steps_as_it_does_in_gymnax():
    env, params = gymnax.make("Breakout-MinAtar")
    actions = np.random.default_rng(0).integers(3, size=(30, 1))
    first, steps = play(jrl.Vectorize((env, params), 1), actions)
    starts = (env.reset(jax.random.key(seed), params) for seed in range(20))
    state = next(state for obs, state in starts if np.array_equal(obs, first[0]))
    for t in range(steps.done.argmax() + 1):
        _, state, reward, terminated, _, info = env.step(
            jax.random.key(0), state, actions[t, 0], params
        )
        np.testing.assert_array_equal(steps.next_obs[t, 0], info["final_observation"])
        assert (steps.reward[t, 0], steps.terminated[t, 0]) == (reward, terminated)
    assert terminated


def test_options_reach_the_constructor_and_are_checked():
    assert jrl.Vectorize(jrl.make("gymnax/catch-bsuite", rows=4), 1).obs_shape.shape == (4, 5)
    with pytest.raises(jrl.UsageError, match="Did you mean 'rows'"):
        jrl.make("gymnax/Catch-bsuite", row=4)


def test_its_own_wrappers_work_and_others_are_refused():
    wrappers, (env, params) = gymnax.wrappers, gymnax.make("Catch-bsuite", rows=3)
    wrapped = wrappers.LogWrapper(wrappers.FlattenObservationWrapper(env))
    steps = play(batch(lambda: (wrapped, params), 1), 4)[1]
    assert steps.terminated[:, 0].tolist() == [0, 1] * 2 and steps.obs.shape == (4, 1, 15)
    assert not steps.next_obs[1, 0, :10].any() and steps.obs[1, 0, :5].any()  # the ball has landed
    with pytest.raises(jrl.UsageError, match="Own wraps gymnax's auto-reset.* bare environment"):
        jrl.make(type("Own", (wrappers.purerl.GymnaxWrapper,), {"__module__": "own"})(env))
