"""Single updates of PPO, on rollouts that are written out here."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl_gpu import Box, UsageError
from jaxrl_gpu.agents import PPO, Rollout, Spec, parts
from jaxrl_gpu.core.loop import check_settings

STEPS, ENVS, KEY = 4, 32, jax.random.key(0)
SPEC = Spec(jax.ShapeDtypeStruct((3,), jnp.float32), Box(-1, 1, (2,)), ENVS, num_updates=4)
AGENT = PPO(
    schedule="constant", hidden_sizes=(8,), rollout_length=STEPS, num_epochs=1, num_minibatches=1
)
ADAPTIVE = AGENT.replace(schedule="adaptive", normalize_obs=False, normalize_values=False)
"""The other value of each static setting, so that they share one compilation."""


@jax.jit
def explore(state, obs):
    return AGENT.act(state, KEY, None, obs, True)[1:]


@jax.jit
def learn(agent, state, rollout):
    state, _, metrics = agent.learn(state, None, KEY, rollout)
    return state, metrics


def collect(state, seed=0):
    """A rollout of the state's policy, with observations far from standard, that pays action[0]."""
    obs = np.random.default_rng(seed).normal(50, 9, (STEPS + 1, ENVS, 3)).astype(np.float32)
    action, log_prob = jax.device_get(explore(state, obs[:-1].reshape(-1, 3)))
    action, log_prob = action.reshape(STEPS, ENVS, 2), log_prob.reshape(STEPS, ENVS)
    no = np.zeros((STEPS, ENVS), bool)
    return Rollout(obs[:-1], action, action[..., 0], obs[1:], no, no, ~no, log_prob)


@pytest.fixture(scope="module")
def state():
    return jax.jit(AGENT.init)(KEY, SPEC)[0]


@pytest.fixture(scope="module")
def rollout(state):
    return collect(state)


def moved(before, after, part):
    leaves = (jax.tree.leaves(jax.device_get(s.params[part])) for s in (before, after))
    return max(np.abs(a - b).max() for a, b in zip(*leaves, strict=True))


def test_with_learning_rate_zero_the_ratio_is_one_while_the_normaliser_moves(state):
    agent, start = AGENT.replace(learning_rate=0.0, clip=1e-5), state
    for seed in range(3):
        state, metrics = learn(agent, state, collect(state, seed))
        assert metrics["clip_fraction"] == 0
    assert moved(start, state, "actor") == 0
    assert state.normalizer.count == 3 * STEPS * ENVS
    assert_allclose(state.normalizer.mean, 50, atol=2)


def test_normalisation_can_be_turned_off(state, rollout):
    state, _ = learn(ADAPTIVE, state, rollout)
    assert_array_equal(state.normalizer.normalize(rollout.obs), rollout.obs)
    assert state.value_normalizer.restore(123.0) == 123


def test_the_clip_stops_a_ratio_that_has_gone_far_enough_but_lets_one_come_back(state, rollout):
    # With a critic that says 0 and episodes of one step, an advantage has its reward's sign.
    silent = jax.tree.map(np.zeros_like, state.params["critic"])
    state = state._replace(params=state.params | {"critic": silent})
    sign = np.resize(np.float32([1, -1]), (STEPS, ENVS))
    rollout = rollout._replace(reward=sign, terminated=rollout.valid)

    def update(ratio):
        return learn(AGENT, state, rollout._replace(extras=rollout.extras - np.log(ratio)))

    after, metrics = update(1 + 0.3 * sign)
    assert moved(state, after, "actor") == 0 and metrics["clip_fraction"] == 1
    assert metrics["policy_loss"] == pytest.approx(-(1.2 - 0.8) / 2, abs=1e-5)
    assert metrics["kl"] == pytest.approx(-np.log(1.3 * 0.7) / 2, abs=1e-5)
    after, metrics = update(1 - 0.3 * sign)
    assert moved(state, after, "actor") > 0
    assert metrics["policy_loss"] == pytest.approx(-(0.7 - 1.3) / 2, abs=1e-5)
    after, metrics = update(1 + 0.1 * sign)
    assert moved(state, after, "actor") > 0 and metrics["clip_fraction"] == 0


def test_a_rare_large_reward_keeps_its_weight(state, rollout):
    """One success in 128 steps is 11 standard deviations out, and advantages still average 0."""
    reward = np.float32(np.arange(STEPS * ENVS) == 0).reshape(STEPS, ENVS)
    rollout = rollout._replace(reward=reward, terminated=rollout.valid)
    assert learn(AGENT, state, rollout)[1]["policy_loss"] == pytest.approx(0, abs=1e-5)


def test_nothing_is_learned_before_the_first_reward(state):
    after = state
    for seed in range(3):
        rollout = collect(after, seed)
        after, _ = learn(AGENT, after, rollout._replace(reward=np.zeros_like(rollout.reward)))
    jax.tree.map(assert_array_equal, after.params, state.params)


def test_the_entropy_bonus_widens_a_policy_that_the_reward_narrows(state, rollout):
    rollout = rollout._replace(reward=-1e3 * (rollout.action**2).sum(-1), terminated=rollout.valid)
    plain, metrics = learn(AGENT, state, rollout)
    eager, _ = learn(AGENT.replace(entropy_bonus=5.0), state, rollout)
    assert (plain.params["log_std"] < -0.7).all() and (eager.params["log_std"] > -0.7).all()
    assert metrics["entropy"] == pytest.approx(2 * (1.41894 - 0.7), abs=1e-4)


def test_gradients_are_clipped_to_the_given_norm(state, rollout):
    after, _ = learn(AGENT.replace(max_grad_norm=0.01), state, rollout)
    first_moment = np.concatenate([np.ravel(a) for a in jax.tree.leaves(after.opt_state[0].mu)])
    assert np.linalg.norm(first_moment / (1 - 0.9)) == pytest.approx(0.01, rel=1e-4)


@pytest.mark.slow
def test_an_update_can_be_differentiated_where_a_weight_has_no_gradient(state, rollout):
    rollout = rollout._replace(obs=rollout.obs * np.float32([0.01, 0.01, 0]))

    def actions(gamma):
        after, _ = learn(AGENT.replace(gamma=gamma), state, rollout)
        return explore(after, rollout.obs[0])[0].sum()

    assert np.isfinite(jax.jit(jax.grad(actions))(0.9))


def test_a_constant_rate_is_the_size_of_adams_first_step(state, rollout):
    after, _ = learn(AGENT, state, rollout)
    assert moved(state, after, "actor") == pytest.approx(2e-3, rel=1e-3)
    assert learn(AGENT, after, rollout)[1]["learning_rate"] == pytest.approx(2e-3)


def test_an_annealed_rate_falls_over_the_planned_updates_and_then_stays(state):
    agent = AGENT.replace(schedule="anneal", final_rate_fraction=0.2)
    found = jax.jit(agent._learning_rate)(state._replace(updates=np.arange(6)))
    assert_allclose(found, 2e-3 * np.array([1, 0.8, 0.6, 0.4, 0.2, 0.2]), rtol=1e-6)


@pytest.mark.parametrize(
    "target_kl, second, last", [(0.01, 1 / 1.5, 0.01), (0.1, 1, 1), (1.0, 1.5, 10)]
)
def test_an_adaptive_rate_moves_towards_its_target_within_limits(
    state, rollout, target_kl, second, last
):
    agent = ADAPTIVE.replace(target_kl=target_kl, learning_rate=1e-9)
    rollout = rollout._replace(extras=rollout.extras - np.log(np.float32(1.5)))  # KL 0.095
    found = []
    for _ in range(14):
        after, metrics = learn(agent, state, rollout)
        state = state._replace(rate_factor=after.rate_factor)
        found.append(metrics["learning_rate"] / 1e-9)
    assert_allclose([found[0], found[1], found[-1]], [1, second, last], rtol=1e-5)


@pytest.mark.parametrize("rubbish", [1e6, np.nan])
def test_nothing_is_learned_from_invalid_rows(state, rollout, rubbish):
    invalid = np.zeros((STEPS, ENVS), bool)
    invalid[[0, 2, 3], [1, 4, 7]] = True
    # Each follows the end of an episode, as a simulator's reset step does.
    ended = invalid | np.roll(invalid, -1, axis=0)
    clean = rollout._replace(valid=~invalid, truncated=ended)

    def spoil(leaf):
        leaf = leaf.copy()
        leaf[invalid] = rubbish
        return leaf

    fields = "obs", "action", "reward", "next_obs", "extras"
    spoiled = clean._replace(**{name: spoil(getattr(clean, name)) for name in fields})
    expected, found = learn(AGENT, state, clean), learn(AGENT, state, spoiled)
    jax.tree.map(assert_array_equal, found, expected)
    assert found[0].normalizer.count == found[0].value_normalizer.count == STEPS * ENVS - 3


def test_a_rollout_with_no_valid_row_changes_no_weight(state, rollout):
    after, metrics = learn(AGENT, state, rollout._replace(valid=~rollout.valid))
    jax.tree.map(assert_array_equal, after.params, state.params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((after, metrics)))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"num_minibatches": 5}, r"num_minibatches \(5\) must divide.*32 × 4"),
        ({"num_minibatches": 0}, "num_minibatches must be a positive"),
        ({"num_epochs": 0}, "num_epochs must be a positive"),
        ({"rollout_length": -1}, "rollout_length must be a positive"),
        ({"gamma": 1.5}, "gamma must be a number at least 0 and at most 1"),
        ({"learning_rate": float("nan")}, "learning_rate must be a number"),
        ({"clip": 0.0}, "clip must be a number above 0"),
        ({"schedule": "aneal"}, "Did you mean 'anneal'"),
        ({"optimizer": optax.adam(1e-3)}, "optimizer must be a function.*do not call it"),
        ({"critic_hidden_sizes": (0,)}, "Each of critic_hidden_sizes must be a positive"),
        ({"hidden_sizes": 64}, "hidden_sizes must be a tuple"),
        ({"actor_keys": ("state",)}, "the observation is not a dict"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        check_settings(agent := AGENT.replace(**settings))
        agent.check(SPEC)


def test_a_clipped_value_loss_has_no_gradient_beyond_the_clip_range():
    def loss(value):
        errors = parts.clipped_error(value, before=np.zeros(3), target=np.ones(3), clip=0.2)
        return errors.sum(), errors

    grads, errors = jax.jit(jax.grad(loss, has_aux=True))(np.float32([0.1, 0.5, -0.5]))
    assert_allclose(errors, [0.81, 0.64, 2.25], rtol=1e-6)
    assert_allclose(grads, [-1.8, 0, -3], rtol=1e-6)
