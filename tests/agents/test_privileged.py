"""No privileged entry reaches an actor, however the observation is nested or wrapped."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import partial_eval

import jaxrl_gpu as jrl
from agents.td3 import TD3
from jaxrl_gpu import export
from jaxrl_gpu.agents import PPO, PQN, SAC, Distill, FlashSAC, Spec
from jaxrl_gpu.envs.wrappers import History, ObservationNoise
from tests import probes
from tests.agents.test_contract import oracle_for

SEEN, SECRET = jax.ShapeDtypeStruct((2,), jnp.float32), jax.ShapeDtypeStruct((7,), jnp.float32)


class Reading(NamedTuple):
    sensor: object
    privileged: object


OBS = {
    "privileged": SECRET,
    "robot": {"arm": {"critic": SECRET, "joints": SEEN}, "privileged_wind": {"speed": SECRET}},
    "pair": (SEEN, {"privileged_map": SECRET}),
    "reading": Reading(SEEN, SECRET),
}
BOX, CHOICE = Spec(OBS, jrl.Box(-1.0, 1.0, (1,)), 8, 1), Spec(OBS, jrl.Discrete(3), 8, 1)
SIZES = dict(hidden_sizes=(4,))


def secrets_read(agent, spec):
    """How many privileged arrays, which have 7 numbers, the traced action depends on at all."""

    def act(obs):
        state, _ = agent.init(jax.random.key(0), spec)
        return agent.act(state, jax.random.key(0), agent.initial_carry(1), obs, False)[1]

    jaxpr = jax.make_jaxpr(act)(spec.blank_obs(1)).jaxpr
    _, read = partial_eval.dce_jaxpr(jaxpr, [True])
    shapes = [leaf.shape for leaf in itertools.compress(jax.tree.leaves(spec.obs), read)]
    assert shapes
    return sum(7 in shape for shape in shapes)


@pytest.mark.parametrize(
    ("agent", "spec"),
    [
        (PPO(**SIZES), BOX),
        (PPO(gru_size=4, **SIZES), BOX),
        (PPO(actor_keys=("robot", "pair", "reading"), **SIZES), BOX),
        (PQN(**SIZES), CHOICE),
        (SAC(buffer_size=64, **SIZES), BOX),
        (FlashSAC(buffer_size=64, **SIZES), BOX),
        (TD3(buffer_size=64, **SIZES), BOX),
        (Distill(teacher=oracle_for(BOX), **SIZES), BOX),
    ],
    ids=["PPO", "recurrent", "actor_keys", "PQN", "SAC", "FlashSAC", "TD3", "Distill"],
)
def test_no_actor_reads_one_at_any_depth(agent, spec):
    assert secrets_read(agent, spec) == 0


def test_one_that_actor_keys_names_is_read():
    assert secrets_read(PPO(actor_keys=tuple(OBS), **SIZES), BOX) == 1


class Windy(jrl.Env):
    action_space, episode_length = jrl.Box(-1.0, 1.0, (1,)), 4

    def reset(self, key):
        robot = {"joints": jax.random.normal(key, (2,)), "privileged_wind": jnp.arange(7.0)}
        return None, {"robot": robot, "privileged": jnp.ones(7)}

    def step(self, key, state, action):
        return None, jrl.Outcome(self.reset(key)[1], 0.0)


def test_wrappers_leave_them_hidden_and_exact():
    envs = probes.batch(History(ObservationNoise(Windy(), 0.1), 3), 8)
    assert secrets_read(PPO(**SIZES), Spec(envs.obs_shape, envs.action_space, 8, 1)) == 0
    obs = envs.reset(jax.random.key(0))[1]
    assert (obs["robot"]["privileged_wind"] == np.arange(7)).all()
    envs = probes.batch(ObservationNoise(Windy(), 0.1, keep_clean=True), 8)
    assert secrets_read(PPO(**SIZES), Spec(envs.obs_shape, envs.action_space, 8, 1)) == 0


def test_an_export_has_no_input_for_one(tmp_path):
    onnx = pytest.importorskip("onnx")
    policy = probes.untrained(PPO(**SIZES), probes.batch(Windy(), 8))
    export.to_onnx(policy, tmp_path / "policy.onnx")
    assert [each.name for each in onnx.load(tmp_path / "policy.onnx").graph.input] == [
        "robot/joints"
    ]


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"critic": SECRET, "a": {"privileged": SECRET}}, "Every entry.*a.privileged, critic"),
        (
            {"a": SEEN, "critic": {"action_mask": jax.ShapeDtypeStruct((3,), bool)}},
            "action_mask is inside a privileged entry",
        ),
    ],
)
def test_an_observation_that_an_actor_cannot_act_on_is_refused(obs, message):
    with pytest.raises(jrl.UsageError, match=message):
        PPO().check(Spec(obs, jrl.Discrete(3), 8, 1))
