"""`MjxEnv`, beside C MuJoCo."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from mujoco import mjx

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO
from jaxrl_gpu.envs.mjx import MjxEnv, derived

PUCK = """<mujoco><!-- é --><option timestep="0.01"/><worldbody><geom type="plane" size="0 0 1"/>
<body pos="0 0 1"><joint name="x" type="slide" axis="1 0 0"/>
<geom size=".1" mass="2" contype="0" conaffinity="0"/>
</body></worldbody><actuator><motor joint="x" ctrlrange="-4 4"/></actuator></mujoco>"""


TOUCHING = """<mujoco><option {}/><worldbody><geom type="box" size="1 1 1" condim="1"/>
<body><joint name="x"/><geom size="1 1" {}/></body></worldbody>
<actuator><motor joint="x"/></actuator></mujoco>"""


class Puck(MjxEnv):
    def observe(self, data):
        return data.qvel

    def reward(self, data, action):
        return data.qpos[0]


def test_mass_and_friction_are_drawn_for_each_episode(tmp_path):
    path = tmp_path / "my pück.xml"
    path.write_bytes(PUCK.replace("\n", "\r\n").encode("utf-8-sig"))
    puck = Puck(path, substeps=10, mass_range=(0.5, 2), friction_range=(0.1, 0.2), start_noise=0)
    assert puck.action_space == jrl.Box([-4], [4])
    envs = jrl.Vectorize(jrl.make(puck, episode_length=1), 8)
    state, masses = envs.reset(jax.random.key(0))[0], []
    for k in (1, 2):
        state, transition = envs.step(jax.random.key(k), state, np.full((8, 1), 4.0))
        masses += (4 * 0.1 / transition.next_obs[:, 0]).tolist()  # force × time / speed
    assert len(set(masses)) == 16 and 1 <= min(masses) < 2 < max(masses) <= 4
    friction = puck.randomize(jax.random.key(0))["geom_friction"]
    assert (0.1 <= friction[:, 0]).all() and (friction[:, 0] <= 0.2).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no MJCF file"),
        (PUCK.replace("size=", "sise=").encode(), "MuJoCo cannot read .*sise"),
        (PUCK.encode("utf-16"), "as a model in UTF-8"),
        (PUCK.replace("timestep", 'solver="PGS" timestep').encode(), 'lacks: solver="PGS". Set'),
        (
            PUCK.replace("timestep", 'integrator="implicit" timestep').encode(),
            'integrator="implicit". Set',
        ),
        (TOUCHING.format('cone="elliptic"', 'condim="1"').encode(), 'condim="1" together.*Set'),
        (
            TOUCHING.format("", 'type="cylinder"').encode(),
            "between a cylinder and a box geom. Change",
        ),
        (b'<robot name="r"><link name="base"/></robot>', "URDF has none.*to_xml"),
        (b"<mujoco/>", "no actuator"),
    ],
)
def test_a_model_that_cannot_be_loaded_gets_one_message(tmp_path, content, message):
    if content:
        (tmp_path / "model.xml").write_bytes(content)
    with pytest.raises(jrl.UsageError, match=message):
        Puck(tmp_path / "model.xml")


def load(tmp_path, xml, kind=Puck, **options):
    (tmp_path / "model.xml").write_text(xml)
    return kind(tmp_path / "model.xml", **options)


def test_edits_to_the_model_reach_the_physics_the_constants_and_the_bounds(tmp_path):
    puck = load(tmp_path, PUCK, substeps=2, start_noise=0)
    model = puck.mj_model
    model.opt.timestep, model.body_mass[1], model.actuator_ctrlrange[0] = 0.1, 8, [-1, 2]
    assert (puck.dt, puck.action_space) == (0.2, jrl.Box([-1], [2]))
    key = jax.random.key(0)
    outcome = jax.jit(lambda: puck.step(key, puck.reset(key)[0], jnp.array([2.0]))[1])()
    assert outcome.obs == pytest.approx(2 / 8 * 0.2) and puck.model.dof_invweight0 == 1 / 8
    puck.model = puck.model.replace(body_mass=jnp.ones(2))
    model.opt.timestep = 0.2
    with pytest.raises(jrl.UsageError, match="Edit mj_model first"):
        jrl.Vectorize(puck, 1)


ZOO = """<mujoco><worldbody><geom type="plane" size="0 0 1"/><body pos="3 0 0"><geom size=".1"/></body>
<body pos="0 0 .098"><freejoint/><geom size=".1"/><site name="s"/>
  <body pos=".3 0 .2"><joint type="ball"/><geom size=".05" pos=".1 0 0" contype="0" conaffinity="0"/>
    <body pos="0 .2 0"><joint name="a" range="-1 1" armature=".01"/>
      <geom size=".05" pos=".1 0 0" contype="0" conaffinity="0"/></body></body></body>
<body pos="1 0 1"><joint name="b" type="slide"/><geom size=".1" contype="0" conaffinity="0"/></body>
<body pos="2 0 1"><joint name="c"/><geom size=".1" contype="0" conaffinity="0"/></body>
<body pos="4 0 1"><joint type="slide" axis="1 1 0"/>
  <geom size=".1" pos="1 0 0" contype="0" conaffinity="0"/></body>
</worldbody><tendon><fixed><joint joint="a" coef="1"/><joint joint="b" coef="2"/></fixed></tendon>
<actuator><motor joint="a" gear="3"/></actuator></mujoco>"""


def test_the_constants_follow_drawn_masses_as_in_mujoco(tmp_path):
    zoo = load(tmp_path, ZOO, mass_range=(0.2, 5))
    fields, edited = jax.device_get(zoo.randomize(jax.random.key(0))), copy.copy(zoo.mj_model)
    edited.body_mass, edited.body_inertia = fields["body_mass"], fields["body_inertia"]
    mujoco.mj_setConst(edited, mujoco.MjData(edited))
    found = jax.jit(derived.constants)(zoo.model.replace(**fields), mjx.make_data(zoo.mj_model))
    for name, value in found.items():
        np.testing.assert_allclose(value, getattr(edited, name), rtol=1e-3, err_msg=name)


def test_starts_stay_within_the_joints_ranges(tmp_path):
    zoo = load(tmp_path, ZOO, start_noise=0.5)
    start = jax.vmap(lambda key: zoo.start(key, mjx.make_data(zoo.mj_model)).qpos[-4:-2])
    limited, free = np.abs(jax.jit(start)(jax.random.split(jax.random.key(0), 50))).max(0)
    assert limited == pytest.approx(np.radians(1)) and free > 0.4


SWING = """<mujoco><worldbody><body><joint name="a" axis="0 1 0"/><geom size=".1" pos=".5 0 0"/>
<site name="s" pos=".5 0 0"/></body></worldbody><actuator><motor joint="a"/></actuator>
<sensor><accelerometer site="s"/></sensor></mujoco>"""


@pytest.mark.parametrize(
    "xml", [SWING, pytest.param(ZOO, marks=pytest.mark.slow)], ids=["swing", "zoo"]
)
def test_lazily_computed_fields_are_mujocos(tmp_path, xml):
    class Reading(Puck):
        def observe(self, data):
            names = "cacc cfrc_int cfrc_ext subtree_linvel subtree_angmom".split()
            return {name: getattr(data._impl, name) for name in names} | {
                "sensordata": data.sensordata
            }

    env, key = load(tmp_path, xml, Reading, substeps=10, start_noise=0), jax.random.key(0)
    found = jax.jit(lambda: env.step(key, env.reset(key)[0], jnp.full(1, 0.01))[1].obs)()
    model, data = env.mj_model, mujoco.MjData(env.mj_model)
    data.ctrl = 0.01
    mujoco.mj_step(model, data, 10)
    mujoco.mj_rnePostConstraint(model, data)
    mujoco.mj_subtreeVel(model, data)
    assert data.cfrc_ext.any() or data.sensordata.any()
    for name, value in found.items():
        np.testing.assert_allclose(value, getattr(data, name), rtol=2e-3, atol=2e-3, err_msg=name)


@pytest.mark.slow
def test_it_trains_with_x64(tmp_path):
    xml = PUCK.replace('contype="0" conaffinity="0"', "")
    with jax.enable_x64():
        env = jrl.make(load(tmp_path, xml, substeps=2, mass_range=(1, 2)), episode_length=4)
        result = jrl.train(PPO(hidden_sizes=()), env, total_steps=64, num_envs=4, eval_episodes=2)
    assert np.isfinite(result.history[-1]["eval/return"])
