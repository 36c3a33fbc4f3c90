"""The Brax adapter."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax import envs as brax_envs
from brax.envs.wrappers import training
from brax.io import mjcf
from mujoco import mjx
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


class Leaning(brax_envs.Env):
    """Leans on all that Brax's training wrappers supply and tolerate."""

    observation_size, action_size, backend = 7, 1, "none"

    def reset(self, rng):
        obs = jnp.full(7, len(rng), float)  # of a raw key
        return brax_envs.State(None, obs, jnp.zeros(()), jnp.ones(()), {"sum": 0}, {"sum": 0})

    def step(self, state, action):
        info, sums = state.info, state.info["episode_metrics"]
        info["sum"], state.metrics["sum"] = info["sum"] + 0.25, state.metrics["sum"] + 0.5
        read = (
            info["steps"],
            info["truncation"],
            info["first_obs"][0],
            *(sums[k] for k in sorted(sums)),
        )
        reward = info["sum"] + state.metrics["sum"] + state.reward
        return state.replace(obs=jnp.stack([*read, state.done]), reward=reward)


@pytest.mark.parametrize("repeat", [1, 2])
def test_an_environment_sees_what_it_sees_under_braxs_wrappers(repeat):
    theirs = training.wrap(Leaning(), episode_length=100, action_repeat=repeat)
    state = jax.jit(theirs.reset)(jax.random.split(jax.random.PRNGKey(0), 1))
    steps = play(batch(Leaning(), 1, action_repeat=repeat), 3)[1]
    for obs, reward in zip(steps.obs, steps.reward, strict=True):
        state = theirs.step(state, jnp.zeros((1, 1)))
        assert_array_equal(obs, state.obs)
        assert_array_equal(reward, state.reward)


def test_a_pose_has_the_mocap_bodies():
    xml = '<mujoco><worldbody><body><joint/><geom size="1"/></body><body mocap="true"/></worldbody></mujoco>'

    class Reach(brax_envs.PipelineEnv):
        step = None

        def reset(self, rng):
            data = mjx.make_data(self.sys).replace(mocap_pos=jnp.ones((1, 3)))
            return brax_envs.State(data, data.qpos, 0.0, 0.0)

    env = make(Reach(mjcf.load_model(mujoco.MjModel.from_xml_string(xml)), backend="mjx"))
    assert env.pose(env.reset(jax.random.key(0))[0])["mocap_pos"].tolist() == [[1, 1, 1]]
