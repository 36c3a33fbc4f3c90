"""Every kind of action, from training to the bridges and the exports."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu import export, interop
from jaxrl_gpu.agents import PPO, SAC
from tests import probes

PANEL = probes.batch(probes.Panel(), 1).env
AGENT = PPO(hidden_sizes=(16,), rollout_length=4, num_minibatches=2, learning_rate=0.02)
MASKS = np.tril(np.ones((4, 4), bool))
OBS = {"bias": np.ones((4, 1), np.float32), "action_mask": {"gear": MASKS}}


def assert_best(action):
    switches, dial = action["rest"]
    assert action["gear"].tolist() == [4, 5, 6, 7]
    assert action["levers"].tolist() == [[1, -1]] * 4 and switches.tolist() == [[1, 0]] * 4
    np.testing.assert_allclose(dial, np.full((4, 1, 1), 3), atol=0.4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    sizes = dict(total_steps=20_000, num_envs=64, eval_every=0, report=False)
    return jrl.train(AGENT, PANEL, run_dir=tmp_path_factory.mktemp("panel"), **sizes)


def test_ppo_learns_every_control_and_never_takes_a_masked_action(run):
    assert_best(jrl.load_policy(run.run_dir)(OBS))
    assert {row["train/metrics/cheats"] for row in run.history} == {0}


@pytest.mark.slow
def test_so_does_a_recurrent_population_which_also_exports():
    result = jrl.train(
        AGENT.replace(gru_size=4), PANEL, total_steps=20_000, num_envs=64, num_seeds=2
    )
    for member in result.members:
        assert_best(member.policy.step(member.policy.initial_carry(), OBS)[1])
    torch = pytest.importorskip("torch")
    module = export.to_torch(result.policy)
    assert_best(module(torch.zeros(4, 4), jax.tree.map(torch.tensor, OBS))[1])


@pytest.mark.slow
def test_so_it_does_on_the_host_through_our_own_bridge():
    def build():
        return interop.GymnasiumEnv(PANEL)

    with pytest.MonkeyPatch.context() as patch:
        step = interop.GymnasiumEnv.step

        def checked(self, action):
            assert self.action_space.contains(action), action
            return step(self, action)

        patch.setattr(interop.GymnasiumEnv, "step", checked)
        agent = AGENT.replace(rollout_length=128)
        result = jrl.train(agent, build, total_steps=16_000, num_envs=2, eval_episodes=2)
    assert_best(result.policy(OBS))
    assert {row["train/return"] <= 4 for row in result.history} == {True}


def test_both_exports_give_the_policys_actions(run, tmp_path):
    torch, runtime = map(pytest.importorskip, ("torch", "onnxruntime"))
    expected = jax.tree.leaves(run.policy(OBS))
    export.to_torch(run.policy, tmp_path / "p.pt")
    from_torch = torch.jit.load(tmp_path / "p.pt")(jax.tree.map(torch.tensor, OBS))
    export.to_onnx(run.policy, tmp_path / "p.onnx")
    session = runtime.InferenceSession(tmp_path / "p.onnx")
    names = "action/gear", "action/levers", "action/rest/0", "action/rest/1"
    from_onnx = session.run(names, {"bias": OBS["bias"], "action_mask/gear": MASKS})
    for found in (jax.tree.leaves(from_torch), from_onnx):
        for ours, theirs in zip(expected, found, strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-5, strict=True)


def test_a_batch_for_gymnasium_takes_its_own_samples():
    envs = interop.GymnasiumVectorEnv(PANEL, 3, autoreset_mode="same_step")
    obs, _ = envs.reset(seed=0)
    assert envs.observation_space.contains(obs)
    action = envs.action_space.sample()
    action["gear"][:], action["levers"][:] = 7, [1, -1]
    action["rest"][0][:], action["rest"][1][:] = [1, 0], 3
    assert envs.step(action)[1].tolist() == [4, 4, 4]


def test_stable_baselines3_counts_from_0_and_is_told_what_it_lacks():
    pytest.importorskip("stable_baselines3")

    class Levers(probes.Echo):
        action_space = jrl.MultiDiscrete([[2], [3]], start=[[5], [-1]])

        def step(self, key, state, action):
            return None, jrl.Outcome(action[:, 0].astype(jnp.float32), 0.0)

    envs = interop.SB3VecEnv(Levers(), 1, fuse=False)
    assert envs.action_space == gymnasium.spaces.MultiDiscrete([2, 3])
    envs.reset()
    assert envs.step(np.array([[1, 0]]))[0].tolist() == [[6, -1]]
    with pytest.raises(jrl.UsageError, match="cannot act in Dict.*PPO"):
        interop.SB3VecEnv(PANEL, 1)


def test_what_an_agent_cannot_act_in_is_refused_with_the_one_that_can():
    class ForBoxes(probes.Fixed):
        def init(self, key, spec):
            return jnp.asarray(spec.action_space.low), None

    for agent in (SAC(), ForBoxes()):
        with pytest.raises(jrl.UsageError, match="Use PPO"):
            jrl.train(agent, PANEL)


def test_a_mask_of_the_wrong_size_is_refused():
    obs = {"action_mask": jax.ShapeDtypeStruct((4,), bool)}
    with pytest.raises(jrl.UsageError, match="has 4 elements.*needs 3"):
        PPO().check(jrl.agents.Spec(obs, jrl.Discrete(3), 8, 1))


def test_a_policy_one_hot_encodes_a_discrete_observation():
    obs = jax.ShapeDtypeStruct((3,), np.float32)
    spec = jrl.agents.Spec(obs, jrl.Discrete(3), 1, 1, one_hot=(jrl.Discrete(3),))

    class Argmax(probes.Fixed):
        def act(self, state, key, carry, obs, explore):
            return None, obs.argmax(1), None

    assert jrl.Policy(Argmax(), {}, spec)([2, 0]).tolist() == [2, 0]


@pytest.mark.slow
def test_a_stored_policy_takes_a_simulators_own_discrete_observation(tmp_path):
    sizes = dict(total_steps=16, num_envs=1, eval_every=0, report=False, run_dir=tmp_path)
    jrl.train(PPO(hidden_sizes=()), "gymnasium/FrozenLake-v1", **sizes)
    policy = jrl.load_policy(tmp_path)
    expected = policy(np.eye(16)).tolist()
    assert policy(range(16)).tolist() == expected and policy(5) == expected[5]
    with pytest.raises(jrl.UsageError, match="16 is not in Discrete"):
        policy(16)
    torch = pytest.importorskip("torch")
    assert export.to_torch(policy, one_hot=False)(torch.arange(16)).tolist() == expected
