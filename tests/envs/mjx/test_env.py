"""`MjxEnv`, compared with C MuJoCo."""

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
from tests.probes import batch

PUCK = """<mujoco><!-- é --><option timestep="0.01"/><worldbody><geom type="plane" size="0 0 1"/>
<body pos="0 0 1"><joint name="x" type="slide" axis="1 0 0"/>
<geom size=".1" mass="2" contype="0" conaffinity="0"/>
</body></worldbody><actuator><motor joint="x" ctrlrange="-4 4"/></actuator></mujoco>"""


TOUCHING = """<mujoco><option {}/><worldbody><geom type="box" size="1 1 1" condim="1"/>
<body><joint name="x"/><geom size="1 1" {}/></body></worldbody>
<actuator><motor joint="x"/></actuator></mujoco>"""


PLUGGED = """<mujoco><extension><plugin plugin="mujoco.pid"><instance name="pid">
<config key="kp" value="4"/></instance></plugin></extension>
<worldbody><body><joint name="x"/><geom size="1"/></body></worldbody>
<actuator><motor joint="x"/><plugin joint="x" plugin="mujoco.pid" instance="pid"/></actuator></mujoco>"""


class Puck(MjxEnv):
    def observe(self, data):
        return data.qvel

    def reward(self, data, action):
        return data.qpos[0]


def test_an_episode_steps_with_the_edited_and_randomised_model(tmp_path):
    class Falling(Puck):
        def observe(self, data):
            return {"speed": data.qvel[0], "accelerometer": data.sensordata[2]}

    xml = PUCK.replace('axis="1 0 0"/>', 'axis="0 0 1" armature="2"/><site name="s"/>')
    xml = xml.replace("</mujoco>", '<sensor><accelerometer site="s"/></sensor></mujoco>')
    (path := tmp_path / "my pück.xml").write_bytes(xml.replace("\n", "\r\n").encode("utf-8-sig"))
    ranges = {"opt.gravity": (0.5, 1), "dof_armature": (3, 3)}
    puck = Falling(path, 2, (0.5, 2), friction_range=(0.1, 0.2), start_noise=0, ranges=ranges)
    assert puck.action_space == jrl.Box([-4], [4])
    model = puck.mj_model
    model.opt.timestep, model.body_mass[1], model.actuator_ctrlrange[0] = 0.1, 8, [-1, 2]
    assert (puck.dt, puck.action_space) == (0.2, jrl.Box([-1], [2]))
    assert np.asarray(puck.model.dof_invweight0) == pytest.approx(1 / 8)

    def episode(key):
        state, outcome = puck.step(key, puck.reset(key)[0], jnp.array([2.0]))
        return state["model"], outcome.obs

    keys = jax.random.split(jax.random.key(0), 50)
    drawn, obs = jax.device_get(jax.jit(lambda: jax.lax.map(episode, keys))())
    mass, gravity = drawn["body_mass"][:, 1], -drawn["opt.gravity"][:, 2]
    assert len(set(mass)) == 50 and 4 <= mass.min() < 6 and 14 < mass.max() <= 16
    assert 0.5 <= gravity.min() / 9.81 < 0.6 and 0.9 < gravity.max() / 9.81 <= 1
    assert (abs(drawn["geom_friction"][..., 0] - 0.15) <= 0.05).all()
    acceleration = (2 - mass * gravity) / (mass + 6)
    np.testing.assert_allclose(obs["speed"], 0.2 * acceleration, rtol=1e-4)
    np.testing.assert_allclose(obs["accelerometer"], acceleration + gravity, rtol=1e-4)
    np.testing.assert_allclose(drawn["dof_invweight0"][:, 0], 1 / mass, rtol=1e-4)  # as in C


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no MJCF or URDF file"),
        (PUCK.replace("size=", "sise=").encode(), "MuJoCo cannot read .*sise"),
        (PUCK.encode("utf-16"), "as a model in UTF-8"),
        (PUCK.replace("timestep", 'solver="PGS" timestep').encode(), 'lacks: .*PGS.*"Newton"'),
        (TOUCHING.format('cone="elliptic"', 'condim="1"').encode(), "lacks: condim=1"),
        (TOUCHING.format("", 'type="cylinder"').encode(), "CYLINDER.*BOX.*capsules or spheres"),
        (b'<robot name="r"><link name="base"/></robot>', "URDF has none.*from_urdf"),
        (b"<mujoco/>", "no actuator"),
        (PUCK.replace("<body ", '<body name="Fuß" ').encode("latin-1"), "model.xml.*not in UTF-8"),
        (PUCK.replace("timestep", 'noslip_iterations="2" timestep').encode(), "ignore.*noslip"),
        (PUCK.replace("ctrlrange", 'delay=".02" nsample="4" ctrlrange').encode(), "ignore.*delay"),
        (PUCK.replace("timestep", 'actuatorgroupdisable="0" timestep').encode(), "ignore.*group"),
        (PUCK.replace('01"/>', '01"><flag spring="disable"/></option>').encode(), "ignore.*spring"),
        (PLUGGED.encode(), "ignore.*<plugin>"),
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


class Servo(MjxEnv):
    """The action is a speed to hold. It is shoved by `push`, and each episode is a level higher."""

    action_space, adjustable, push = jrl.Box(-1.0, 1.0, ()), ("push", "mass_range"), 0.0

    def initial_info(self, key):
        return {"level": jnp.zeros(()), "last": jnp.zeros(())}

    def restart(self, key, state):
        return self.begin_episode(key, {"level": state["info"]["level"] + 1, "last": jnp.zeros(())})

    def start(self, key, data, info):
        return data.replace(qpos=info["level"][None])

    def before_step(self, key, data, info):
        return data.replace(qvel=data.qvel + self.push * jax.random.rademacher(key, ()))

    def to_controls(self, data, action, info):
        return 4 * (action - data.qvel)

    def reward(self, data, action, info):
        return {"change": action - info["last"], "alive": 1}

    def after_step(self, key, data, action, info):
        return info | {"last": action}

    def observe(self, data, info):
        return {"x": data.qpos[0], "v": data.qvel[0], "last": info["last"]}


def test_a_task_with_state_pushes_pd_control_reward_terms_and_levels():
    env = Servo(mujoco.MjSpec.from_string(PUCK), substeps=3)
    envs, key = batch(env, 32, episode_length=2), jax.random.key(0)
    state, step = jax.jit(lambda: envs.reset(key, {"mass_range": (2, 2)}))()[0], jax.jit(envs.step)
    state, first = step(key, state, np.full(32, 0.5), {"push": 0.25, "mass_range": (1, 1)})
    state, second = step(key, state, np.full(32, 0.75), {"push": 0.0, "mass_range": (1, 1)})
    first, second = jax.device_get((first, second))
    assert envs.is_fused()
    left = (1 - 4 * 0.01 / 4) ** 3  # of the error, since each substep has its own control
    speeds = sorted(set(first.obs["v"].tolist()))
    assert speeds == pytest.approx([0.5 - 0.75 * left, 0.5 - 0.25 * left], abs=1e-6)
    assert (first.obs["last"][0], first.reward[0], second.reward[0]) == (0.5, 1.5, 1.25)
    sums = {name: total[0] for name, total in second.episode.metrics.items()}
    assert sums == {"reward/change": 0.75, "reward/alive": 2}
    assert (second.obs["x"][0], second.obs["last"][0]) == (1, 0)


def test_after_step_is_called_in_a_task_that_keeps_no_info(tmp_path):
    calls = []

    class Watched(Puck):
        def after_step(self, key, data, action):
            calls.append(action.shape)

    def trace():
        jax.eval_shape(lambda: puck.step(key, state, jnp.zeros(1)))

    puck, key = load(tmp_path, PUCK, Watched), jax.random.key(0)
    state = {"data": mjx.make_data(puck.mj_model), "model": {}}
    trace()
    assert calls == [(1,)]
    puck.after_step = lambda key, data, action, info: action
    with pytest.raises(jrl.UsageError, match="after_step returns the next info.*initial_info"):
        trace()


@pytest.mark.parametrize("names", [["biasprm"], ["gainprm", "biasprm"]])
def test_a_servos_stiffness_is_one_number_and_so_are_mass_and_inertia(tmp_path, names):
    xml = PUCK.replace('<motor joint="x"', '<position kp="10" joint="x"')
    ranges = dict.fromkeys(["body_mass", *(f"actuator_{name}" for name in names)], (0.5, 2))
    puck = load(tmp_path, xml, ranges=ranges)
    drawn = jax.device_get(
        jax.jit(jax.vmap(puck.randomize))(jax.random.split(jax.random.key(0), 50))
    )
    stiffness = drawn["actuator_gainprm"][:, 0, 0]
    assert 5 <= stiffness.min() < 8 and 16 < stiffness.max() <= 20
    np.testing.assert_array_equal(drawn["actuator_biasprm"][:, 0, 1], -stiffness)
    sphere = 0.4 * 0.1**2 * drawn["body_mass"][:, 1]
    np.testing.assert_allclose(drawn["body_inertia"][:, 1, 0], sphere, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dof_damping", "0 throughout"),
        ("geom_friction", "never reads"),
        ("jnt_axis", "direction"),
        ("qpos_spring", "no jnt_stiffness"),
    ],
)
def test_a_range_that_can_have_no_effect_is_refused(tmp_path, name, message):
    xml = PUCK.replace('type="slide"', 'type="slide" springref="1"')
    with pytest.raises(jrl.UsageError, match=f"{name}.*{message}"):
        jrl.Vectorize(load(tmp_path, xml, ranges={name: (0.5, 2)}), 1)


@pytest.mark.parametrize("options", [{"mass_range": (1, 2)}, {"ranges": {"body_mass": (1, 2)}}])
def test_a_range_that_ones_own_randomize_leaves_out_is_refused(tmp_path, options):
    puck = load(tmp_path, PUCK, **options)
    puck.randomize = lambda key: {"opt.gravity": jnp.zeros(3)}
    with pytest.raises(jrl.UsageError, match="randomize does not draw body_mass"):
        jrl.Vectorize(puck, 1)


def test_a_ball_joints_damping_is_one_number(tmp_path):
    xml = ZOO.replace('type="ball"', 'type="ball" damping="1"')
    zoo = load(tmp_path, xml, ranges={"dof_damping": (0.5, 2)})
    damping = jax.jit(zoo.randomize)(jax.random.key(0))["dof_damping"].tolist()
    assert len({1.0, *damping[6:9]}) == 2


def test_a_servo_at_its_force_limit_pushes_with_all_of_that_force(tmp_path):
    xml = PUCK.replace("timestep", 'integrator="implicitfast" timestep')
    xml = xml.replace("<motor", '<position kp="500" kv="200" forcerange="-1 1"')
    puck, key = load(tmp_path, xml, substeps=10, start_noise=0), jax.random.key(0)
    speed = jax.jit(lambda target: puck.step(key, puck.reset(key)[0], target[None])[1].obs[0])
    assert speed(4.0) == pytest.approx(1 / 2 * 0.1)  # force / mass × time
    data = mujoco.MjData(puck.mj_model)
    data.ctrl = 0.001  # within the limit
    mujoco.mj_step(puck.mj_model, data, 10)
    assert speed(0.001) == pytest.approx(data.qvel[0], rel=1e-4)


def test_a_range_of_what_is_no_float_field_is_refused(tmp_path):
    for name, message in [("dof_dampin", "mean 'dof_damping'"), ("geom_type", "cannot be random")]:
        with pytest.raises(jrl.UsageError, match=message):
            load(tmp_path, PUCK, ranges={name: (1, 2)})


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


@pytest.mark.slow
def test_the_constants_follow_drawn_masses_as_in_mujoco(tmp_path):
    zoo = load(tmp_path, ZOO, mass_range=(0.2, 5))
    fields = jax.device_get(jax.jit(zoo.randomize)(jax.random.key(0)))
    edited = copy.copy(zoo.mj_model)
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


@pytest.mark.slow
@pytest.mark.parametrize("xml", [SWING, ZOO], ids=["swing", "zoo"])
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
