"""The `mjx/` tasks against Gymnasium's own."""

import dataclasses
import inspect

import jax
import numpy as np
import pytest
from scipy import stats

import jaxrl_gpu as jrl
from jaxrl_gpu.envs import registry

gymnasium = pytest.importorskip("gymnasium")
pytest.importorskip("gymnasium.envs.mujoco")

NAMES = registry.adapter("mjx").names()
ANT_IS_QUICK = [pytest.param(n, marks=[pytest.mark.slow] * (n != "Ant-v5")) for n in NAMES]
ONLY_FOR_DRAWING = {"default_camera_config", "kwargs"}


class Theirs:
    """C MuJoCo's data, under MJX's names."""

    def __init__(self, data):
        self._data, self._impl = data, self

    def __getattr__(self, name):
        return np.array(getattr(self._data, name))


def other_options(env):
    """Every option but the model away from its default, where Gymnasium reads it."""
    options = {}
    for name, value in dataclasses.asdict(env).items():
        if isinstance(value, bool):
            options[name] = not value
        elif isinstance(value, int):
            options[name] = value + 1
        elif isinstance(value, float | tuple) and name != "uph_cost_weight":
            options[name] = jax.tree.map(lambda x: 0.8 * x, value)
    return options


@pytest.mark.parametrize("name", ANT_IS_QUICK)
def test_given_the_same_physics_all_else_is_the_same(name):
    usual = jrl.make(f"mjx/{name}")
    theirs = gymnasium.make(name)
    defaults = inspect.signature(type(theirs.unwrapped)).parameters
    assert dataclasses.asdict(usual.env) == {
        option: each.default for option, each in defaults.items() if option not in ONLY_FOR_DRAWING
    }
    assert usual.episode_length == theirs.spec.max_episode_steps
    np.testing.assert_array_equal(usual.action_space.high, theirs.action_space.high)

    other = jrl.make(f"mjx/{name}", **other_options(usual.env))
    for task in (usual, other):
        ours, theirs = task.env, gymnasium.make(name, **task.options)
        data = Theirs(theirs.unwrapped.data)
        theirs.reset(seed=0)
        theirs.action_space.seed(0)
        assert ours.dt == theirs.unwrapped.dt
        for _ in range(120):
            action, before = theirs.action_space.sample(), getattr(ours, "x", np.shape)(data)
            obs, reward, terminated, truncated, _ = theirs.step(action)
            np.testing.assert_allclose(ours.observe(data), obs, rtol=1e-5, atol=1e-6)
            found = sum(jax.tree.leaves(ours.reward(data, action, before)))
            assert found == pytest.approx(reward, rel=1e-4, abs=1e-4)
            assert ours.terminated(data) == terminated
            if terminated or truncated:
                theirs.reset()


@pytest.mark.parametrize("name", ANT_IS_QUICK)
def test_episodes_start_as_gymnasiums_do(name):
    from mujoco import mjx

    ours, theirs, expected = jrl.make(f"mjx/{name}").env, gymnasium.make(name), []
    for seed in range(1000):
        theirs.reset(seed=seed)
        expected.append(theirs.unwrapped.state_vector())
    blank = mjx.make_data(ours.mj_model, impl="jax")

    def start(key):
        data = ours.start(key, blank)
        return jax.numpy.concatenate([data.qpos, data.qvel])

    found = jax.jit(jax.vmap(start))(jax.random.split(jax.random.key(0), 1000))
    for one, other in zip(np.transpose(found), np.float32(expected).T, strict=True):
        assert stats.ks_2samp(one, other).pvalue > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_step_in_a_kernel_is_gymnasiums(name):
    from benchmarks import mujoco_v5

    starts, expected = mujoco_v5.theirs(name, 200)
    found = mujoco_v5.ours(name, starts)
    for part in ("first_obs", "obs", "reward"):
        gaps = mujoco_v5.differences(getattr(found, part), getattr(expected, part))
        assert np.percentile(gaps, 90) < 1e-3, part
    np.testing.assert_array_equal(found.terminated, expected.terminated)


@pytest.mark.slow
def test_the_largest_fits_in_a_kernel_together_with_its_reset():
    assert jrl.Vectorize("mjx/HumanoidStandup-v5", 16).describe_stepping().startswith("fused")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"ctrl_cost": 1}, "Did you mean 'ctrl_cost_weight'"),
        ({"healthy_z_range": (1, 0)}, "the lower one first"),
        ({"healthy_reward": "high"}, "must be a number"),
        ({"terminate_when_unhealthy": "no"}, "True or False"),
        ({"frame_skip": 0}, "frame_skip must be a positive"),
        ({"main_body": "tail"}, "main_body must be .*torso"),
        ({"xml_file": "spider.xml"}, "no MJCF or URDF file .*spider.xml"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(jrl.UsageError, match=message):
        jrl.make("mjx/Ant-v5", **options)
