import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl_gpu import Box, Outcome, Policy, UsageError, evaluate, rollout
from jaxrl_gpu.agents import PPO
from jaxrl_gpu.core import evaluation
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.training.metrics import evaluation_row
from tests.probes import Counter, Echo, Fixed, Noise, Remembering, batch, untrained

KEY = jax.random.key(0)


def run(agent, envs, episodes=1, key=KEY):
    return jax.device_get(evaluate(untrained(agent, envs), envs, key, episodes))


class ShortOrLong(Noise):
    """Pays 1 a step for 2 steps or for 10, at even odds."""

    def reset(self, key):
        return jnp.where(jax.random.bernoulli(key), 2, 10), jnp.zeros(1)

    def step(self, key, left, action):
        return left - 1, Outcome(jnp.zeros(1), 1.0, left == 1)


@pytest.mark.parametrize("episodes", [1, 3])
def test_short_episodes_get_no_more_say_than_long_ones(episodes):
    result = run(Fixed(), batch(ShortOrLong, 4096), episodes)
    assert result.valid.sum() == len(result.returns) == 4096 * episodes
    assert set(result.returns) == {2, 10}
    assert result.returns.mean() == pytest.approx(6, abs=0.2)
    assert_array_equal(result.lengths, result.returns)


def test_a_seed_repeats_and_another_differs():
    envs = batch(ShortOrLong, 4096)
    first, again, other = (run(Fixed(), envs, key=jax.random.key(s)).returns for s in (0, 0, 1))
    assert_array_equal(first, again)
    assert (first != other).mean() == pytest.approx(0.5, abs=0.05)


def test_lengths_and_metrics_count_the_environments_own_steps():
    result = run(Fixed(), batch(Counter(10), 1, action_repeat=4), episodes=2)
    assert_array_equal([result.lengths, result.metrics["twos"]], [[10, 10], [20, 20]])


def test_it_does_not_explore_and_maps_actions_to_the_bounds_once():
    # This actor starts with outputs near 0, which arrive as [0, 5] for each of four steps.
    result = run(PPO(hidden_sizes=()), batch(Echo, 2), episodes=2)
    assert len(set(result.returns)) == 1
    assert_allclose(result.returns, 20, atol=2)


def test_a_carry_starts_again_with_each_episode():
    assert_array_equal(run(Remembering(action=3.0), batch(Noise, 4), episodes=2).lengths, 3)


class Unstable(Noise):
    """Pays 1 for each of three steps. At even odds, its second observation is NaN."""

    def reset(self, key):
        return (jax.random.bernoulli(key), 0), jnp.zeros(1)

    def step(self, key, state, action):
        breaks, steps = state[0], state[1] + 1
        obs = jnp.where(breaks & (steps == 2), jnp.nan, jnp.zeros(1))
        return (breaks, steps), Outcome(obs, 1.0, steps == 3)


def test_a_diverged_episode_is_marked_and_counts_with_what_it_had_earned():
    result = run(Fixed(), batch(Unstable, 64))
    diverged = 64 - result.valid.sum()
    assert 16 < diverged < 48
    assert_array_equal(result.returns, np.where(result.valid, 3, 1))
    row = evaluation_row(result)
    assert (row["eval/diverged"], row["eval/return"]) == (diverged, 3 - 2 * diverged / 64)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_space": Box([-3.0, 0.0], [3.0, 5.0])}, "actions of Echo are"),
        (
            {"actuators": ("knee", "hip")},
            "order hip, knee, and the policy's in the order knee, hip",
        ),
    ],
)
def test_actions_that_would_mean_something_else_are_refused(changes, message, monkeypatch):
    monkeypatch.setattr(Task, "actuators", ("hip", "knee"))
    policy = untrained(Fixed(), envs := batch(Echo, 2))
    other = Policy(policy.agent, policy.state, dataclasses.replace(policy.spec, **changes))
    for play in (lambda: evaluate(other, envs, KEY), lambda: rollout(other, envs.env)):
        with pytest.raises(UsageError, match=message):
            play()


def test_an_episode_that_never_ends_is_cut_off():
    with pytest.warns(UserWarning, match="had not ended after 100,000 steps"):
        result = run(Fixed(), batch(Counter(), 1))
    assert (result.lengths, result.valid) == (evaluation.MAX_STEPS, True)


def test_a_population_of_policies_is_a_vmap():
    envs = batch(Echo, 2)

    def returns(action):
        return evaluate(untrained(Fixed(action=action), envs), envs, KEY).returns

    assert_array_equal(jax.jit(jax.vmap(returns))(np.float32([0, 1])), [[20, 20], [52, 52]])


def test_a_simulator_on_the_host_is_evaluated_like_a_jax_environment():
    gymnasium = pytest.importorskip("gymnasium")
    policy = untrained(Fixed(), batch("classic/CartPole-v1", 1))  # it always pushes left
    for env in ("classic/CartPole-v1", "gymnasium/CartPole-v1", gymnasium.make_vec("CartPole-v1")):
        result = evaluate(policy, env, KEY, episodes_per_env=5)
        assert len(result.returns) == 5 and set(np.asarray(result.returns)) <= {8, 9, 10, 11}


def test_no_episodes_are_refused():
    with pytest.raises(UsageError, match="episodes_per_env must be a positive"):
        run(Fixed(), batch(Echo, 2), episodes=0)
