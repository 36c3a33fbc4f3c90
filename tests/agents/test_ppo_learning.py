"""PPO on environments whose values and best policies are known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO
from tests.probes import Constant, Match, batch

UPDATES = 400
AGENT = PPO(learning_rate=1e-2, gamma=0.9, hidden_sizes=(16,), rollout_length=8, num_minibatches=2)


@functools.partial(jax.jit, static_argnums=1)
def train(agent, envs):
    state = jrl.init(agent, envs, jax.random.key(0), UPDATES)
    return jrl.train_steps(agent, envs, state, UPDATES)[0].policy(agent)


def value(policy, obs):
    return jax.jit(PPO.value)(policy.agent, policy.state, obs)


@pytest.mark.parametrize("reward_scale", [1.0, 50.0])
def test_the_critic_bootstraps_through_a_time_limit(reward_scale):
    agent = AGENT.replace(reward_scale=reward_scale)
    policy = train(agent, batch(Constant(5), 32))
    assert_allclose(value(policy, np.zeros((1, 1))), 10, atol=0.1)


@pytest.mark.slow
def test_a_discrete_policy_learns_the_best_action_for_each_observation():
    policy = train(AGENT, batch(Match, 32))
    assert_array_equal(policy(np.eye(3)), [0, 1, 2])
    assert_allclose(value(policy, np.eye(3)), 1, atol=0.05)


@pytest.mark.slow
def test_an_entropy_bonus_keeps_a_discrete_policy_from_settling():
    policy = train(AGENT.replace(entropy_bonus=30.0), batch(Match, 32))
    assert_allclose(value(policy, np.eye(3)), 1 / 3, atol=0.1)


class Delayed(jrl.Env):
    """Two steps. The first action is rewarded in the second if it names the cue, times a prize."""

    action_space = jrl.Discrete(2)

    def reset(self, key):
        cue, prize = jax.random.bernoulli(key, shape=(2,)).astype(jnp.float32)
        obs = {"cue": cue, "secret": {"prize": 1 + 2 * prize, "step": 0.0, "won": 0.0}}
        return obs, obs

    def step(self, key, before, action):
        secret = before["secret"]
        won = (action == before["cue"]) * secret["prize"]
        obs = before | {"secret": secret | {"step": secret["step"] + 1, "won": won}}
        return obs, jrl.Outcome(obs, secret["won"], secret["step"] == 1)


@pytest.mark.slow
def test_the_actor_and_the_critic_each_see_their_own_keys_and_credit_is_passed_back():
    agent = AGENT.replace(actor_keys=("cue",), critic_keys=("secret",))
    agent = agent.replace(normalize_values=False, reward_scale=0.5)
    policy = train(agent, batch(Delayed, 32))
    cue, prize, zeros = np.float32([[0, 1, 0, 1], [1, 1, 3, 3], [0, 0, 0, 0]])
    obs = {"cue": cue, "secret": {"prize": prize, "step": zeros, "won": zeros}}
    hidden = jax.tree.map(lambda leaf: leaf * np.nan, obs)
    assert_array_equal(policy(hidden | {"cue": cue}), cue)
    assert_allclose(value(policy, obs | {"cue": hidden["cue"]}), 0.9 * prize, atol=0.1)
