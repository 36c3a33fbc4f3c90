"""`from_urdf` gives the robot that the file describes, by URDF's specification."""

import jax
import mujoco
import numpy as np
import pytest
import trimesh
from mujoco import mjx
from scipy.spatial.transform import Rotation

import jaxrl_gpu as jrl
from jaxrl_gpu.envs.mjx import from_urdf
from tests.envs.mjx.test_env import Puck

BALL = '<sphere radius=".1"/>'
INERTIAL = """<inertial><mass value="1"/>
<inertia ixx=".01" iyy=".01" izz=".01" ixy="0" ixz="0" iyz="0"/></inertial>"""
LIMIT = '<limit lower="-1" upper="2" effort="7" velocity="1"/>'


def link(name, shape=BALL, inertial=INERTIAL):
    collision = f"<collision><geometry>{shape}</geometry></collision>" if shape else ""
    return f'<link name="{name}">{collision}{inertial}</link>'


def joint(parent, child, kind="revolute", inside=LIMIT, x=0.3):
    """It has the name of its child."""
    links = f'<parent link="{parent}"/><child link="{child}"/><origin xyz="{x} 0 0"/>'
    return f'<joint name="{child}" type="{kind}">{links}{inside}</joint>'


def urdf(*parts):
    return '<robot name="r">\n' + "\n".join(parts) + "\n</robot>\n"


ARM = link("a"), link("b"), joint("a", "b")


@pytest.fixture
def load(tmp_path):
    def compiled(*parts, place="robot.urdf", **options):
        (file := tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(urdf(*parts))
        return from_urdf(file, kp=50, kd=2, **options).compile()

    return compiled


def settled(model, *ctrl, steps=1000):
    data = mujoco.MjData(model)
    data.ctrl = ctrl
    mujoco.mj_step(model, data, steps)
    return data


@pytest.mark.parametrize("height", [None, 0.5])
def test_it_gets_servos_and_may_stand_on_a_floor(load, height):
    wheel = joint("a", "c", "continuous", '<limit lower="0" upper="1" effort="30"/>', x=-0.3)
    robot = Puck(model := load(*ARM, link("c"), wheel, height=height))
    assert robot.action_space == jrl.Box([-1, -np.inf], [2, np.inf])
    assert jrl.make(robot).actuators == ("b", "c")
    assert settled(model, 1.5, -0.5, steps=1).qfrc_actuator[-2:].tolist() == [7, -25]
    data = settled(model, 1.5, -0.5)
    assert data.qpos[-2:] == pytest.approx([1.5, -0.5], abs=0.01)
    assert data.body("b").xpos[2] == pytest.approx(0.1 if height else 0, abs=0.01)


def test_a_link_has_the_files_mass_and_inertia_or_none(load):
    skewed = """<inertial><origin xyz="0 .2 0" rpy=".3 .5 .7"/><mass value="2"/>
    <inertia ixx=".4" iyy=".5" izz=".6" ixy=".1" ixz="0" iyz="-.05"/></inertial>"""
    cover = link("cover", '<box size="1 1 1"/>', inertial=""), joint("b", "cover", "fixed")
    model = load(link("a"), link("b", inertial=skewed), joint("a", "b"), *cover)
    body, turn = model.body("b"), Rotation.from_euler("xyz", [0.3, 0.5, 0.7]).as_matrix()
    assert body.subtreemass == pytest.approx(2) and body.ipos == pytest.approx([0, 0.2, 0])
    axes = Rotation.from_quat(body.iquat, scalar_first=True).as_matrix()
    expected = turn @ [[0.4, 0.1, 0], [0.1, 0.5, -0.05], [0, -0.05, 0.6]] @ turn.T
    np.testing.assert_allclose(axes @ np.diag(body.inertia) @ axes.T, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "inside", "freedoms", "servos"),
    [
        ("prismatic", LIMIT, 1, 1),
        ("revolute", '<limit lower="-1" upper="1" effort="0" velocity="1"/>', 1, 0),
        ("revolute", '<limit effort="1" velocity="1"/>', 1, 0),
        ("fixed", "", 0, 0),
        ("planar", '<axis xyz="0 0 1"/>', 3, 3),
        ("floating", "", 6, 0),
    ],
)
def test_each_type_of_joint(load, kind, inside, freedoms, servos):
    model = load(*ARM, link("c"), joint("b", "c", kind, inside))
    assert (model.nv - 1, model.nu - 1) == (freedoms, servos)


def test_a_joint_that_mimics_follows_from_the_start_and_a_locked_one_stays(load):
    mimic = LIMIT + '<mimic joint="b" multiplier="-0.5" offset="0.1"/>'
    locked = '<limit lower="0.4" upper="0.4" effort="1" velocity="1"/>'
    others = (
        link("c"),
        joint("a", "c", inside=mimic, x=-0.3),
        link("d"),
        joint("c", "d", inside=locked, x=-0.3),
    )
    model = load(*ARM, *others)
    assert settled(model, 1.0).qpos == pytest.approx([1, -0.4, 0.4], abs=0.01)
    start = Puck(model, start_noise=0.5).start
    first = np.asarray(jax.jit(lambda: start(jax.random.key(0), mjx.make_data(model)).qpos)())
    assert first[0] != 0 and first[1:] == pytest.approx([0.1 - 0.5 * float(first[0]), 0.4])


@pytest.mark.parametrize("between", ["nothing", "world", "fixed", "massless"])
def test_links_that_a_joint_connects_do_not_touch_and_others_do(load, between):
    parts = {
        "nothing": [joint("a", "b", x=0.15)],
        "world": ['<link name="world"/>', joint("world", "a", "fixed"), joint("a", "b", x=0.15)],
        "fixed": [link("m"), joint("a", "m", "fixed", x=0), joint("m", "b", x=0.15)],
        "massless": [link("m", "", ""), joint("a", "m", x=0), joint("m", "b", x=0.15)],
    }[between]
    for x, touches in ((0.15, False), (-0.1, True)):
        model = load(link("a"), link("b"), *parts, link("c"), joint("b", "c", x=x))
        mujoco.mj_forward(model, data := mujoco.MjData(model))
        assert bool(data.ncon) == touches


@pytest.mark.parametrize(
    ("file", "place", "kind"),
    [
        ("my bot/meshes/é.STL", "my bot/urdf/r.urdf", "stl"),
        ("my bot-main/meshes/é.STL", "my bot-main/urdf/R.URDF", "stl_ascii"),
        ("src/my bot/meshes/é.obj", "src/other/r.xml", "obj"),
        ("share/my bot/meshes/é.dae", "a/r.urdf", "dae"),
    ],
)
def test_a_mesh_is_found_in_its_package(load, tmp_path, monkeypatch, file, place, kind):
    monkeypatch.setenv("ROS_PACKAGE_PATH", str(tmp_path / "share"))
    (mesh := tmp_path / file).parent.mkdir(parents=True)
    content = trimesh.creation.box((1, 2, 3)).export(file_type=kind)
    mesh.write_bytes(content.encode() if isinstance(content, str) else content)
    shape = f'<mesh filename="package://my bot/meshes/{mesh.name}" scale=".1 .1 -.1"/>'
    model = load(link("a", None), link("b", shape), joint("a", "b"), place=place)
    assert sorted(np.ptp(model.mesh_vert, axis=0)) == pytest.approx([0.1, 0.2, 0.3])


def test_a_mesh_comes_from_the_package_that_is_named(load, tmp_path, monkeypatch):
    for folder, name, size in (("arm", "arm", 1.0), ("src/repo/v2", "gripper", 0.05)):
        (package := tmp_path / folder).mkdir(parents=True)
        (package / "package.xml").write_text(f"<package><name>{name}</name></package>")
        trimesh.creation.box([size] * 3).export(package / "base.stl")
    shape = '<mesh filename="package://gripper/base.stl"/>'
    parts = link("a", None), link("b", shape), joint("a", "b")
    with pytest.raises(jrl.UsageError, match="no mesh package://gripper"):
        load(*parts, place="arm/r.urdf")
    monkeypatch.setenv("ROS_PACKAGE_PATH", str(tmp_path / "src"))
    assert np.ptp(load(*parts, place="arm/r.urdf").mesh_vert) == pytest.approx(0.05)


def test_the_mujoco_elements_settings_apply(load):
    settings = '<option integrator="RK4"/><default><joint damping="3"/></default>'
    damped = link("c"), joint("b", "c", inside=LIMIT + '<dynamics damping="0"/>')
    model = load(*ARM, *damped, f"<mujoco>{settings}</mujoco>")
    assert model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4
    assert model.dof_damping.tolist() == [3, 0]


@pytest.mark.parametrize("height", [None, 1.0])
@pytest.mark.parametrize("self_collisions", [False, True])
def test_self_collisions_can_be_chosen(load, height, self_collisions):
    folded = link("c"), joint("b", "c", x=-0.25)
    model = load(*ARM, *folded, height=height, self_collisions=self_collisions)
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    assert data.ncon == self_collisions


@pytest.mark.parametrize(
    ("head", "encoding"),
    [
        ("", "utf-8-sig"),
        ("", "utf-16"),
        ('\n<?xml version="1.0" encoding="ISO-8859-1"?>', "latin-1"),
    ],
)
def test_a_file_loads_as_people_save_it(tmp_path, head, encoding):
    text = head + urdf(link("a"), link("Fuß"), joint("a", "Fuß"), "<gazebo><sensor:ray/></gazebo>")
    (file := tmp_path / "röbot").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert from_urdf(file, kp=1).compile().actuator(0).name == "Fuß"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('name="r"', 'name="\udcdf"', "cannot be read as XML.*line 1.*UTF-8"),
        (BALL, '<mesh filename="package://bot/a.stl"/>', "no mesh package://bot/a.stl.*ROS_"),
        (INERTIAL, "", "joint 'b' moves no mass"),
        ('izz=".01"', 'izz="5"', "No body can have the inertia of the link 'a'"),
        ('upper="2"', 'upper="${pi}"', "xacro"),
        (INERTIAL, '<xacro:inertial mass="1"/>', "xacro template"),
        ('upper="2"', 'upper="2,5"', 'upper="2,5"> must be a number'),
        ('upper="2"', 'upper="-2"', "lower limit of the joint 'b'"),
        ('<child link="b"/>', '<child link="c"/>', "names 'c', which is no link"),
        ("</joint>", '<mimic joint="c"/></joint>', "mimics 'c'"),
        ("revolute", "hinge", "type 'hinge'"),
        ("</robot>", '<link name="c"/></robot>', "No joint leads to: c"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, old, new, message):
    (file := tmp_path / "robot.urdf").write_text(
        urdf(*ARM).replace(old, new), errors="surrogateescape"
    )
    with pytest.raises(jrl.UsageError, match=f"robot.urdf: .*{message}"):
        from_urdf(file, kp=1)
