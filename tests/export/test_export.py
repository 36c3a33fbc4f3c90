import importlib.util
import json
import pickle
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_gpu as jrl
from agents.td3 import TD3
from envs.pup_joystick import with_real_sensors
from jaxrl_gpu.agents import PPO, SAC, Spec
from jaxrl_gpu.core import loop
from jaxrl_gpu.export import to_onnx, to_torch
from jaxrl_gpu.networks import ConvEncoder
from tests import probes
from tests.commands import ROOT, here

torch = pytest.importorskip("torch")
onnxruntime = pytest.importorskip("onnxruntime")


class Own(nn.Module):
    @nn.compact
    def __call__(self, obs):
        image = nn.Conv(2, (3, 3))(obs["image"] / 255)
        image = nn.max_pool(image, (2, 2), (2, 2)) + nn.avg_pool(image, (3, 3), (2, 2), "SAME")
        x = nn.LayerNorm()(nn.Dense(8)(image.reshape(len(image), -1)))
        return nn.gelu(x, approximate=False) + nn.softmax(x) + nn.softplus(x)


VECTOR = jax.ShapeDtypeStruct((5,), np.float32)
DICT = {
    "image": jax.ShapeDtypeStruct((6, 6, 2), np.uint8),
    "joint/pos": VECTOR,
    "privileged": VECTOR,
}
BOX = jrl.Box([-3, 0, -1], [3, 10, 1])
SMALL = {"hidden_sizes": (8, 8)}
CASES = {
    "discrete, GELU": (PPO(activation="gelu", **SMALL), VECTOR, jrl.Discrete(4)),
    "SAC, dict, convolutions": (
        SAC(activation="elu", encoder=ConvEncoder((3,), (3,), (2,)), buffer_size=1, **SMALL),
        DICT,
        BOX,
    ),
    "recurrent": (
        PPO(gru_size=4, activation="silu", squash=True, state_dependent_std=True, **SMALL),
        DICT,
        jrl.Box(-1, 2, (2, 2)),
    ),
    "own network": (PPO(encoder=Own(), activation="tanh", **SMALL), DICT, BOX),
    "own agent, tuple": (
        TD3(buffer_size=1, **SMALL),
        (VECTOR, jax.ShapeDtypeStruct((), np.int32)),
        BOX,
    ),
}


def observations(like, size, scale=1.0):
    random = np.random.default_rng(size)

    def draw(s):
        return (
            random.integers(256, size=(size, *s.shape))
            if s.dtype == np.uint8
            else scale * random.normal(size=(size, *s.shape))
        ).astype(s.dtype)

    return jax.tree.map(draw, like)


def policy_of(agent, like, space):
    """With every weight and statistic moved off its first value, as training does."""
    spec, random = Spec(like, space, 1, 1), np.random.default_rng(0)
    state = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec)[0])
    state = jax.tree.map(lambda s: (0.3 * random.normal(size=s.shape)).astype(s.dtype), state)
    if hasattr(state, "normalizer"):
        variance = jax.tree.map(np.exp, state.normalizer.variance)
        state = state._replace(
            normalizer=state.normalizer._replace(count=np.float32(9), variance=variance)
        )
    return jrl.Policy(agent, jax.device_put(state), spec)


def run_onnx(path, carry, obs):
    session = onnxruntime.InferenceSession(path)
    named = (
        obs
        if isinstance(obs, dict)
        else {f"obs/{k}": a for k, a in enumerate(obs)}
        if isinstance(obs, tuple)
        else {"obs": obs}
    )
    assert "privileged" not in [port.name for port in session.get_inputs()]
    return session.run(
        None, {port.name: (named | {"carry": carry})[port.name] for port in session.get_inputs()}
    )[::-1]


@pytest.mark.parametrize("name", CASES)
def test_both_forms_match_on_ordinary_and_saturating_inputs(name, tmp_path):
    policy = policy_of(*CASES[name])
    to_onnx(policy, tmp_path / "p.onnx")
    module = to_torch(policy, tmp_path / "p.pt")
    assert isinstance(module, torch.nn.Module) and list(module.parameters())
    for size, scale in ((1, 1), (7, 1), (7, 1e4)):
        obs = observations(policy.spec.obs, size, scale)
        carry = jax.tree.map(lambda a: np.asarray(a) + np.float32(0.3), policy.initial_carry(size))
        expected = jax.tree.leaves(policy.step(carry, obs))
        args = jax.tree.map(torch.tensor, (obs,) if carry is None else (carry, obs))
        results = [
            run_onnx(tmp_path / "p.onnx", carry, obs),
            module(*args),
            torch.jit.load(tmp_path / "p.pt")(*args),
        ]
        for found in results:
            for a, b in zip(jax.tree.leaves(found), expected, strict=True):
                np.testing.assert_allclose(a, b, atol=1e-5, rtol=0)
                assert a.shape == b.shape
    alone = jax.tree.leaves(module(*jax.tree.map(lambda a: a[0], args)))[-1]
    assert alone.shape == policy.spec.action_space.shape


@pytest.mark.slow
def test_the_metadata_tells_a_controller_its_inputs_period_and_actuators(tmp_path):
    task = jrl.make(with_real_sensors, action_repeat=2)
    spec = loop.spec_of(jrl.Vectorize(task, 1), 1)
    policy = policy_of(PPO(**SMALL), spec.obs, spec.action_space)
    to_onnx(jrl.Policy(policy.agent, policy.state, spec), tmp_path / "p.onnx")
    texts = onnxruntime.InferenceSession(tmp_path / "p.onnx").get_modelmeta().custom_metadata_map
    about = {name: json.loads(text) for name, text in texts.items()}
    assert about["inputs"][:2] == [
        {"name": "command", "shape": [2], "dtype": "float32"},
        {"name": "gyro", "shape": [3], "dtype": "float32"},
    ]
    assert len(about["inputs"]) == 6 and about["control_period"] == pytest.approx(0.04)
    assert about["actuators"][:3] == ["front_left_hip", "front_left_knee", "front_right_hip"]
    assert jrl.make(probes.Aim).period is None


@pytest.mark.slow
def test_the_go1_controller_runs_an_export_without_jax(tmp_path):
    if importlib.util.find_spec("mujoco_playground") is None:
        pytest.skip("needs the playground extra")
    legs, joints = ("FR", "FL", "RR", "RL"), ("hip", "thigh", "calf")
    motors = tuple(f"{leg}_{joint}" for leg in legs for joint in joints)
    obs = {"state": jax.ShapeDtypeStruct((48,), np.float32)}
    spec = Spec(obs, jrl.Box(-1, 1, (12,)), 1, 1, period=0.02, actuators=motors)
    agent = PPO(**SMALL)
    untrained = jrl.Policy(agent, agent.init(jax.random.key(0), spec)[0], spec)
    to_onnx(untrained, tmp_path / "stands.onnx")
    command = [sys.executable, "-X", "importtime", ROOT / "examples/go1_controller.py"]
    done = subprocess.run([*command, tmp_path / "stands.onnx"], capture_output=True, text=True)
    assert done.returncode == 0 and "jax" not in done.stderr
    table = {name: rest for name, *rest in map(str.split, done.stdout.splitlines()[1:])}
    assert [float(table[name][0]) for name in ("stand", "forward", "left")] == pytest.approx(
        [0, 1, 0.5], abs=0.02
    )
    assert {fell for *_, fell in table.values()} == {"no"}


def test_bfloat16_is_rounded_as_in_jax(tmp_path):
    policy, obs = policy_of(PPO(bfloat16=True, **SMALL), VECTOR, BOX), observations(VECTOR, 7)
    to_onnx(policy, tmp_path / "p.onnx")
    for found in (run_onnx(tmp_path / "p.onnx", None, obs)[0], to_torch(policy)(torch.tensor(obs))):
        np.testing.assert_allclose(found, policy(obs), atol=1e-4)


def test_an_operation_that_cannot_be_exported_is_named():
    class Sorting(nn.Module):
        def __call__(self, x):
            return jnp.sort(x)

    with pytest.raises(jrl.UsageError, match="uses 'sort'"):
        to_torch(policy_of(PPO(actor_network=Sorting()), VECTOR, BOX))


LOADER = """
import pickle, sys
sys.modules.update(jax=None, jaxlib=None, jaxrl_gpu=None)
import numpy as np, onnxruntime, torch
modules = [torch.jit.load("policy.pt"), torch.export.load("out/p.pt2").module()]
modules.append(torch.load("whole.pkl", weights_only=False))
for obs, expected in pickle.load(open("cases.pkl", "rb")):
    found = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": obs})
    for action in found + [module(torch.tensor(obs)) for module in modules]:
        np.testing.assert_allclose(action, expected, atol=1e-5, rtol=0)
"""


@pytest.mark.slow
def test_a_trained_policys_files_load_without_jax(tmp_path):
    agent = SAC(
        hidden_sizes=(8,), batch_size=8, buffer_size=100, warmup_steps=8, learning_rate=0.01
    )
    sizes = dict(total_steps=400, num_envs=4, eval_every=0, report=False)
    policy = jrl.train(agent, "classic/Pendulum-v1", run_dir=tmp_path, **sizes).policy
    for flags in ([], ["--format", "torch"], ["--output", tmp_path / "out/p.pt2"]):
        assert here("export", tmp_path, *flags)[0] == 0
    assert here("export", tmp_path, "--format", "torch", "--output", "p.onnx")[0] == 2
    torch.save(to_torch(policy), tmp_path / "whole.pkl")
    cases = [observations(policy.spec.obs, *sizes) for sizes in ((1, 1), (7, 1), (7, 1e4))]
    (tmp_path / "cases.pkl").write_bytes(
        pickle.dumps([(obs, np.asarray(policy(obs))) for obs in cases])
    )
    subprocess.run([sys.executable, "-c", LOADER], cwd=tmp_path, check=True)
