import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PQN, Rollout, Spec
from tests import probes

ONE = jax.ShapeDtypeStruct((1,), jnp.float32)
KEY = jax.random.key(0)


def linear(agent, spec, kernel, bias):
    state, _ = jax.jit(agent.init)(KEY, spec)
    output = {"kernel": np.float32(kernel), "bias": np.float32(bias)}
    return state._replace(params={"critic": {"params": {"head": {"output": output}}}})


def test_the_targets_are_q_lambda_returns_over_the_allowed_actions():
    """Q = (s, 2s), and at s = 3 the second action is ruled out. A time limit ends step 1."""
    settings = dict(gamma=0.5, q_lambda=0.25, reward_scale=1.0, learning_rate=0.0)
    agent = PQN(hidden_sizes=(), actor_keys=("s",), rollout_length=4, num_minibatches=1, **settings)
    spec = Spec({"s": ONE, "action_mask": jax.ShapeDtypeStruct((2,), bool)}, jrl.Discrete(2), 1, 1)
    state = linear(agent, spec, [[1, 2]], [0, 0])

    def seen(*s):
        s = np.float32(s).reshape(4, 1, 1)
        return {"s": s, "action_mask": np.concatenate([s > 0, s != 3], axis=2)}

    action, reward = np.int32([[0], [1], [0], [1]]), np.float32([[1], [2], [3], [4]])
    terminated, truncated = np.arange(4)[:, None] == 3, np.arange(4)[:, None] == 1
    steps = seen(1, 2, 4, 5), action, reward, seen(2, 3, 5, 9), terminated, truncated
    metrics = jax.jit(agent.learn)(state, None, KEY, Rollout(*steps, np.ones((4, 1), bool)))[2]
    second, last = 2 + 0.5 * 3, 4
    returns = [
        1 + 0.5 * (0.25 * second + 0.75 * 4),
        second,
        3 + 0.5 * (0.25 * last + 0.75 * 10),
        last,
    ]
    q = np.array([1, 4, 4, 10])
    assert metrics["critic_loss"] == pytest.approx(np.mean((q - returns) ** 2) / 2)


def test_it_explores_among_the_allowed_actions_less_and_less():
    agent = PQN(hidden_sizes=(), actor_keys=("s",), final_epsilon=0.2)
    spec = Spec(
        {"s": ONE, "action_mask": jax.ShapeDtypeStruct((3,), bool)}, jrl.Discrete(3), 1, 100
    )
    state = linear(agent, spec, [[0, 0, 0]], [1, 2, 3])
    obs = {"s": np.zeros((4000, 1)), "action_mask": np.tile([True, True, False], (4000, 1))}
    act = jax.jit(lambda state, obs: agent.act(state, KEY, None, obs, True)[1])
    for updates, epsilon in (0, 1), (5, 0.6), (50, 0.2):
        counts = np.bincount(act(state._replace(updates=np.int32(updates)), obs), minlength=3)
        np.testing.assert_allclose(counts[:2] / 4000, [epsilon / 2, 1 - epsilon / 2], atol=0.03)
        assert counts[2] == 0


@pytest.mark.slow
def test_a_gru_recalls_a_cue():
    agent = PQN(
        hidden_sizes=(16,), gru_size=8, num_minibatches=2, learning_rate=1e-2, reward_scale=1.0
    )
    result = jrl.train(agent, probes.batch(probes.Recall(), 1).env, total_steps=60_000, num_envs=32)
    assert result.history[-1]["eval/return"] == 1


@pytest.mark.parametrize(
    "agent, space, message",
    [
        (PQN(), jrl.Box(-1, 1, (1,)), "needs discrete actions.*Use PPO"),
        (PQN(critic_keys=("s",)), jrl.Discrete(2), "one network. Set actor_keys"),
        (PQN(exploration_fraction=0.0), jrl.Discrete(2), "exploration_fraction"),
    ],
)
def test_what_cannot_work_is_refused(agent, space, message):
    with pytest.raises(jrl.UsageError, match=message):
        agent.check(Spec({"s": ONE}, space, 32, 1))
