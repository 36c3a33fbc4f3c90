"""Recurrence, pixels, bfloat16 and a user's own networks."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, SAC, Spec
from jaxrl_gpu.kernels.jaxprs.traversal import equations
from jaxrl_gpu.networks import ConvEncoder
from jaxrl_gpu.storage.checkpoints.store import Checkpoints
from tests import probes

OFF_POLICY = dict(
    batch_size=64, buffer_size=2000, warmup_steps=64, initial_alpha=0.05, rollout_length=4
)


def final_return(agent, env, steps, **settings):
    task = probes.batch(env, 1).env
    result = jrl.train(agent, task, total_steps=steps, num_envs=32, eval_every=steps, **settings)
    return result.history[-1]["eval/return"]


@pytest.mark.slow
def test_only_recurrent_ppo_recalls_a_cue():
    # Rollouts of 7 cut the episodes of 5, so the carry must also cross from one to the next.
    agent = PPO(hidden_sizes=(16,), rollout_length=7, num_minibatches=2, learning_rate=0.01)
    assert final_return(agent.replace(gru_size=8), probes.Recall(), 40_000) == 1
    assert final_return(agent, probes.Recall(), 40_000) == pytest.approx(0.5, abs=0.15)


@pytest.mark.slow
def test_the_loss_replays_the_carries_that_acted():
    agent = PPO(gru_size=4, hidden_sizes=(), rollout_length=7, num_minibatches=2, learning_rate=0.0)
    envs = probes.batch(probes.Recall(), 4)

    def run(key):
        state = jrl.init(agent, envs, key, 3)
        loud = jax.tree.map(lambda a: 100 * a, state.agent.params["actor"])
        state = state._replace(
            agent=state.agent._replace(params=state.agent.params | {"actor": loud})
        )
        return jrl.train_steps(agent, envs, state, 5)

    state, totals = jax.jit(run)(jax.random.key(0))
    assert np.abs(totals.learner["kl"]).max() < 1e-6
    assert not state.carry.any()  # 35 steps end an episode


@pytest.mark.parametrize("kind", [PPO, SAC])
@pytest.mark.slow
def test_an_encoder_learns_from_pixels_and_loads_from_data_alone(kind, tmp_path):
    own = {"num_minibatches": 2, "rollout_length": 4} if kind is PPO else OFF_POLICY
    agent = kind(
        encoder=ConvEncoder((4,), (2,), (2,)), hidden_sizes=(16,), learning_rate=0.01, **own
    )
    assert final_return(agent, probes.Spot(), 12_000, run_dir=tmp_path) > 0.8
    assert jrl.load_policy(tmp_path).agent == agent
    if kind is SAC:
        shapes = Checkpoints(tmp_path).newest().shapes["memory"]
        assert shapes["rows/obs/image"][1] == shapes["rows/next_obs/image"][1] == "uint8"


class Residual(nn.Module):
    width: int = 16

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(self.width)(x)
        return x + nn.Dense(self.width)(nn.relu(nn.LayerNorm()(x)))


@pytest.mark.parametrize("kind", [PPO, SAC])
@pytest.mark.slow
def test_own_networks_and_bfloat16_learn(kind):
    own = {"num_minibatches": 2, "rollout_length": 4} if kind is PPO else OFF_POLICY
    mixed = {"actor_network" if kind is PPO else "critic_network": Residual()}
    agent = kind(hidden_sizes=(16,), bfloat16=True, learning_rate=0.01, **own, **mixed)
    assert final_return(agent, probes.Aim(), 20_000) > -0.1


def test_bfloat16_is_only_in_the_networks_products():
    agent, envs = PPO(bfloat16=True), probes.batch("classic/Pendulum-v1", 8)
    state = jax.eval_shape(lambda: jrl.init(agent, envs, jax.random.key(0), 1))
    step = jax.make_jaxpr(lambda state: jrl.train_step(agent, envs, state))(state)
    products = [e for e in equations(step) if e.primitive.name == "dot_general"]
    assert {str(e.invars[0].aval.dtype) for e in products} == {"bfloat16", "float32"}
    assert not any("bfloat16" in str(a.dtype) for a in step.out_avals)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (PPO(encoder=ConvEncoder()), "too small for ConvEncoder"),
        (PPO(encoder=ConvEncoder(), actor_keys=("speed",)), "needs a .* image"),
        (PPO(encoder=ConvEncoder), "must be an instance"),
        (PPO(gru_size=4, num_minibatches=16), r"must divide num_envs \(8\)"),
    ],
)
def test_networks_that_cannot_work_are_refused(agent, message):
    with pytest.raises(jrl.UsageError, match=message):
        jrl.train(agent, probes.batch(probes.Spot(), 1).env, num_envs=8)


def test_a_history_of_images_is_convolved_with_its_frames_as_channels():
    stack = np.float32(np.random.default_rng(0).normal(size=(2, 3, 6, 6, 2)))
    encoder, side_by_side = ConvEncoder((4,), (2,), (2,)), np.concatenate(stack.swapaxes(0, 1), -1)
    encode = jax.jit(lambda x: encoder.init_with_output(jax.random.key(0), x)[0])
    np.testing.assert_array_equal(encode(stack), encode(side_by_side))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
def test_integers_reach_an_encoder_as_they_are(dtype):
    seen = []

    class Embedding(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            seen.append(tokens)
            return nn.Embed(100, 4)(tokens)

    agent, tokens = PPO(encoder=Embedding()), np.array([[7, 99]], dtype)
    spec = Spec(jax.ShapeDtypeStruct((2,), dtype), jrl.Discrete(2), 1, 1)

    @jax.jit
    def encoder_input(key, tokens):
        state, _ = agent.init(key, spec)
        state = state._replace(normalizer=state.normalizer.update(tokens, np.ones(1, bool)))
        agent.act(state, key, None, tokens, False)
        return seen[-1]

    np.testing.assert_array_equal(encoder_input(jax.random.key(0), tokens), tokens, strict=True)


def test_the_critic_can_have_its_own_sizes():
    spec = Spec(jax.ShapeDtypeStruct((2,), np.float32), jrl.Discrete(2), 1, 1)
    agent = PPO(hidden_sizes=(3,), critic_hidden_sizes=(5, 7))
    params = jax.eval_shape(lambda key: agent.init(key, spec)[0].params, jax.random.key(0))
    shapes = {name: w["params"]["head"]["output"]["kernel"].shape for name, w in params.items()}
    assert shapes == {"actor": (3, 2), "critic": (7, 1)}
