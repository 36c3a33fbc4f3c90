"""The Brax adapter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs as brax_envs
from brax.envs.wrappers import training
from numpy.testing import assert_array_equal

from jaxrl_gpu import UsageError, make
from tests.probes import batch, play


class BraxCounter(brax_envs.Env):
    """Observes [steps, what its reset drew]. Like Brax's own, it writes into the state's metrics."""

    observation_size, action_size, backend = 2, 1, "none"

    def reset(self, rng):
        obs, zero = jnp.stack([0.0, jax.random.uniform(rng)]), jnp.zeros(())
        return brax_envs.State(None, obs, zero, zero, {"twos": zero})

    def step(self, state, action):
        state.metrics.update(twos=2, added=3.0)
        return state.replace(obs=state.obs.at[0].add(1), reward=1, done=action[0] > 0.5)


def chain(env):
    """Every wrapper's attributes, from the outside in."""
    return [dict(vars(env)), *(chain(env.env) if isinstance(env, brax_envs.Wrapper) else [])]


def test_done_terminates_and_metrics_are_summed():
    steps = play(batch(BraxCounter(), 1), np.reshape([0, 1, 0], (3, 1, 1)))[1]
    assert_array_equal(steps.terminated[:, 0], [0, 1, 0])
    assert_array_equal(steps.episode.metrics["twos"][:, 0], [2, 4, 2])
    assert_array_equal(steps.episode.metrics["added"][:, 0], [3, 6, 3])


def test_a_wrapped_environment_is_unwrapped_and_left_as_it_was():
    wrapped = training.EvalWrapper(training.wrap(BraxCounter(), episode_length=10))
    before = chain(wrapped)
    steps = play(batch(wrapped, 4), 100)[1]
    assert_array_equal(steps.episode.length[steps.done], [10] * 40)
    assert_array_equal(steps.next_obs[steps.done][:, 0], 10)
    assert len(set(steps.next_obs[..., 1].ravel())) == 40  # Brax's own reset would reuse four
    assert not steps.terminated.any()
    assert chain(wrapped) == before


def test_the_wrappers_settings_are_kept_unless_others_are_given():
    wrapped = training.wrap(BraxCounter(), episode_length=10, action_repeat=2)
    kept, given = make(wrapped), make(wrapped, episode_length=20, action_repeat=1)
    assert (kept.episode_length, kept.action_repeat) == (10, 2)
    assert (given.episode_length, given.action_repeat) == (20, 1)


def test_a_training_wrapper_inside_a_users_own_is_refused():
    with pytest.raises(UsageError, match="AutoResetWrapper that cannot be taken off"):
        make(brax_envs.Wrapper(training.wrap(BraxCounter())))


def test_stepping_leaves_the_given_state_as_it_was():
    env, key = make(BraxCounter()), jax.random.key(0)
    state, _ = env.reset(key)
    env.step(key, state, np.zeros(1))
    assert state.metrics == {"twos": 0}


def test_back_ends_are_read_in_any_letter_case_and_only_tested_ones_skip_the_check():
    spring, generalized = (
        make("Brax/Ant", Backend="Spring"),
        make("brax/ant", backend="Generalized"),
    )
    assert (spring.env.env.backend, spring.checked) == ("spring", True)
    assert (generalized.env.env.backend, generalized.checked) == ("generalized", False)


def test_loading_prints_nothing_and_leaves_no_file(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    make("brax/halfcheetah", backend="spring")  # its model has an attribute that MuJoCo warns of
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
