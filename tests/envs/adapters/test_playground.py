import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, SAC
from jaxrl_gpu.envs.loading import quiet
from tests.probes import play

with quiet():
    playground = pytest.importorskip("mujoco_playground")
    import mujoco
    from ml_collections import config_dict
    from mujoco import mjx

MODEL = """<mujoco><worldbody><body><joint type="slide" axis="1 0 0" damping="8"/><geom size=".1" mass="1"/>
</body></worldbody><actuator><motor joint="j" gear="20"/></actuator></mujoco>""".replace(
    "<joint", '<joint name="j"'
)


def default_config():
    noise = config_dict.create(level=0.0)
    return config_dict.create(ctrl_dt=0.1, sim_dt=0.05, episode_length=20, impl="warp", noise=noise)


class Slider(playground.MjxEnv):
    """As Playground's robots are: a dict observation, a key in `info`, and a nested config."""

    xml_path, action_size, mj_model = "", 1, None

    def __init__(self, config, config_overrides=None):
        super().__init__(config, config_overrides)
        self.mj_model = mujoco.MjModel.from_xml_string(MODEL)
        self.mj_model.opt.timestep = self.sim_dt
        self._mjx_model = mjx.put_model(self.mj_model, impl=config.impl)

    mjx_model = property(lambda self: self._mjx_model)

    def reset(self, rng):
        rng, key = jax.random.split(rng)
        data = mjx.make_data(self.mj_model, impl="jax").replace(qpos=jax.random.normal(key, (1,)))
        zero = jnp.zeros(())
        return playground.State(data, self._obs(data, rng), zero, zero, {"far": zero}, {"rng": rng})

    def step(self, state, action):
        data = playground.step(self.mjx_model, state.data, action, self.n_substeps)
        state.info["rng"], key = jax.random.split(state.info["rng"])
        state.metrics["far"] = jnp.abs(data.qpos[0])
        return state.replace(data=data, obs=self._obs(data, key), reward=-state.metrics["far"])

    def _obs(self, data, key):
        noisy = data.qpos + self._config.noise.level * jax.random.normal(key)
        return {"state": noisy, "privileged_state": jnp.append(data.qpos, data.qvel)}


@pytest.fixture(scope="module")
def slider():
    # The robots' own suite would fetch their models first.
    playground.dm_control_suite.register_environment("Slider", Slider, default_config)
    return jrl.make("playground/slider", **{"noise.level": 0.05})


@pytest.mark.parametrize(
    "agent",
    [
        PPO(hidden_sizes=(16,), num_minibatches=2, rollout_length=8, gamma=0.8, learning_rate=0.01),
        SAC(
            hidden_sizes=(16,),
            batch_size=64,
            warmup_steps=500,
            gamma=0.8,
            learning_rate=0.01,
            buffer_size=10**4,
        ),
    ],
    ids=["PPO", "SAC"],
)
@pytest.mark.slow
def test_a_robot_task_trains_with_a_privileged_critic(slider, agent):
    result = jrl.train(
        agent, slider, total_steps=20_000, num_envs=32, eval_every=20_000, eval_episodes=32
    )
    last = result.history[-1]
    assert "fused" in result.stepping and last["eval/length"] == 20
    assert (
        last["eval/metrics/far"] == pytest.approx(-last["eval/return"]) and last["eval/return"] > -4
    )
    assert result.policy({"state": [1.0]}) < -0.5
    params = result.policy.state.params
    critic = params.get("critic") or params["critics"]
    inputs = critic["params"]["head"]["hidden_0"]["kernel"].shape[-2]
    assert inputs == 3 + isinstance(agent, SAC)


def heavier(model, rng):
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, (), float, 1, 3))(rng)
    axes = jax.tree.map(lambda _: None, model)
    return model.replace(body_mass=masses), axes.replace(body_mass=0)


@pytest.mark.slow
def test_each_episode_draws_a_model_and_floats_of_the_config_adjust(slider, monkeypatch):
    monkeypatch.setattr(playground.registry, "get_domain_randomizer", lambda name: heavier)
    options = dict(randomize=True, adjustable="noise.level", episode_length=2, ctrl_dt=0.05)
    envs = jrl.Vectorize(jrl.make("playground/slider", **options), 16)
    state, step, masses = envs.reset(jax.random.key(0))[0], jax.jit(envs.step), []
    before = 0
    for k, level in enumerate([0.0, 0.0, 0.0, 2.0]):
        state, now = step(jax.random.key(k), state, np.ones((16, 1)), {"noise.level": level})
        position, speed = now.next_obs["privileged_state"].T
        masses.append(0.05 * (20 - 8 * speed) / (speed - before))  # its damping is implicit
        before = now.obs["privileged_state"][:, 1]
        assert np.std(now.next_obs["state"][:, 0] - position) == pytest.approx(level, rel=0.5)
    assert envs.is_fused() and np.min(masses) >= 1 and 2.5 < np.max(masses) <= 3
    np.testing.assert_allclose(masses[0::2], masses[1::2], rtol=1e-3)
    assert np.abs(masses[0] - masses[2]).mean() > 0.3


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(randomize=True), "no randomiser for Slider"),
        (dict(adjustable=["sim_dt"]), "reads sim_dt as it is built"),
        (dict(adjustable=["episode_length"]), "only floats"),
        (dict(adjustable=["noise.levels"]), "Did you mean 'noise.level'"),
    ],
)
def test_what_cannot_vary_is_refused(slider, options, message):
    with pytest.raises(jrl.UsageError, match=message):
        jrl.make("playground/slider", **options)


def test_training_wrappers_come_off():
    env = Slider(default_config(), {"impl": "jax"})
    task = jrl.make(playground.wrapper.wrap_for_brax_training(env, 6, action_repeat=2))
    assert (task.episode_length, task.action_repeat, task.env.env) == (6, 2, env)


@pytest.mark.slow
def test_a_task_steps_as_it_does_in_playground():
    task = jrl.make("playground/CartpoleSwingup")
    actions = np.random.default_rng(0).uniform(-1, 1, (30, 1, 1))
    first, steps = play(jrl.Vectorize(task, 1), actions)
    with quiet():
        env = playground.registry.load("CartpoleSwingup", config_overrides={"impl": "jax"})
    state, step = jax.jit(env.reset)(jax.random.PRNGKey(0)), jax.jit(env.step)
    x, cos, sin, *speeds = first[0]
    data = state.data.replace(qpos=jnp.array([x, np.arctan2(sin, cos)]), qvel=jnp.array(speeds))
    state = state.replace(data=data)
    for t, action in enumerate(actions):
        state = step(state, action[0])
        np.testing.assert_allclose(steps.reward[t, 0], state.reward, atol=1e-4)
    np.testing.assert_allclose(steps.next_obs[-1, 0], state.obs, atol=1e-4)


def test_options_are_checked_and_the_reachers_load():
    with pytest.raises(jrl.UsageError, match="Did you mean 'ctrl_dt'"):
        jrl.make("playground/PointMass", ctl_dt=0.1)
    with pytest.raises(jrl.UsageError, match="vision=True.*not supported"):
        jrl.make("playground/CartpoleBalance", vision=True)
    assert jrl.make("playground/ReacherEasy").action_space.shape == (2,)


@pytest.mark.slow
def test_solver_loops_and_a_start_that_settles_fuse():
    assert jrl.check_fused("playground/CheetahRun", num_envs=16, steps=10)
