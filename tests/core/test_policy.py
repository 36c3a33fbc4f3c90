import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl_gpu import Box, Policy, UsageError
from jaxrl_gpu.agents import PPO, Spec
from tests.probes import Echo, Noise, Remembering, batch, untrained


@pytest.fixture(scope="module")
def policy():
    return untrained(PPO(hidden_sizes=()), batch(Echo, 2))


def test_actions_are_in_the_environments_units_and_within_its_bounds(policy):
    assert_array_equal(policy([0, 0]), [0, 5])
    actions = np.asarray(policy(np.random.default_rng(0).normal(0, 1e5, (100, 2))))
    assert_array_equal([actions.min(0), actions.max(0)], [[-3, 0], [3, 10]])


def test_any_leading_batch_shape_gives_the_same_actions(policy):
    obs = np.random.default_rng(0).normal(size=(2, 3, 2))
    one_by_one = [[policy(row) for row in rows] for rows in obs]
    assert_allclose(policy(obs), one_by_one, atol=1e-6)
    assert_allclose(jax.jit(jax.vmap(policy))(obs), one_by_one, atol=1e-6)


def test_the_normaliser_belongs_to_the_policy_and_is_frozen_and_clipped(policy):
    normalizer = policy.state.normalizer._replace(
        count=np.float32(9), mean=np.float32([100, -100]), variance=np.float32([4, 4])
    )
    shifted = dataclasses.replace(policy, state=policy.state._replace(normalizer=normalizer))
    assert_allclose(shifted([1e9, -1e9]), policy([10, -10]), atol=1e-6)
    assert_allclose(shifted([102, -104]), policy([1, -2]), atol=1e-6)


def test_it_can_be_an_argument_of_jit_and_be_differentiated(policy):
    obs, nudge = np.float32([1, 2]), np.float32([0.01, 0])
    slope = jax.jit(jax.jacrev(Policy.__call__, 1))(policy, obs)[:, 0]
    assert_allclose(slope, (policy(obs + nudge) - policy(obs - nudge)) / 0.02, atol=1e-4)
    assert np.abs(slope).max() > 1e-3


@pytest.mark.parametrize("obs", [np.zeros(3), np.zeros((2, 1)), 0.0, {"state": np.zeros(2)}, "ab"])
def test_an_observation_of_the_wrong_kind_is_refused(policy, obs):
    with pytest.raises(UsageError, match="observation"):
        policy(obs)


def test_a_dict_observation_needs_the_entries_that_the_actor_reads_and_one_batch_shape():
    like = {"a": jax.ShapeDtypeStruct((), np.float32), "b": jax.ShapeDtypeStruct((2,), np.int32)}
    spec, agent = (
        Spec(like | {"privileged_state": like["a"]}, Box(-1, 1, (1,)), 1, 1),
        PPO(hidden_sizes=()),
    )
    policy, obs = (
        Policy(agent, agent.init(jax.random.key(0), spec)[0], spec),
        {"a": [1, 2], "b": np.eye(2)},
    )
    assert_array_equal(policy(obs), policy(obs | {"privileged_state": [5, 6]}))
    for wrong in {"a": 0}, {"a": [0, 0, 0], "b": [0, 0]}, obs | {"c": 0}:
        with pytest.raises(UsageError, match="observation"):
            policy(wrong)


def test_a_recurrent_policy_is_stepped_with_its_carry():
    policy, obs = untrained(Remembering(action=2.0), batch(Noise, 4)), np.zeros((2, 3, 2))
    assert policy.initial_carry((2, 3)).shape == (2, 3)
    assert policy.initial_carry(np.int64(3)).shape == (3,)
    carry, first = policy.step(policy.initial_carry(), obs)
    carry, second = policy.step(carry, obs)
    assert_array_equal([first, second, carry], [np.full((2, 3), k) for k in (0, 1, 2)])
    with pytest.raises(UsageError, match=r"policy.step\(carry, obs\)"):
        policy(obs)
