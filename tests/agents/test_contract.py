"""What every agent must do. To test your own, add it to `AGENTS`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_gpu as jrl
from agents.td3 import TD3
from jaxrl_gpu.agents import PPO, SAC, Rollout, Spec
from tests import probes
from tests.commands import saved_arrays, weights

OFF_POLICY = dict(
    hidden_sizes=(16,), batch_size=32, buffer_size=500, warmup_steps=32, rollout_length=4
)
AGENTS = {
    "PPO": PPO(hidden_sizes=(16,), num_minibatches=2, rollout_length=4, learning_rate=1e-2),
    "recurrent PPO": PPO(
        hidden_sizes=(16,), num_minibatches=2, rollout_length=4, learning_rate=1e-2, gru_size=4
    ),
    "SAC": SAC(learning_rate=1e-2, initial_alpha=0.1, **OFF_POLICY),
    "TD3": TD3(learning_rate=3e-3, **OFF_POLICY),
}
ENVS = 16
OBS = {"a": jax.ShapeDtypeStruct((3,), jnp.float32), "b": jax.ShapeDtypeStruct((2, 2), jnp.uint8)}
SPEC = Spec(OBS, jrl.Box(-2.0, 3.0, (2, 1)), ENVS, num_updates=10)
KEY = jax.random.key(0)


@pytest.fixture(params=AGENTS)
def agent(request):
    return AGENTS[request.param]


@functools.cache
def first_state(agent):
    return jax.jit(agent.init)(KEY, SPEC)


act = jax.jit(lambda agent, *args: agent.act(*args), static_argnums=5)
learn = jax.jit(lambda agent, *args: agent.learn(*args))


def observations(seed, *batch):
    random = np.random.default_rng(seed)
    return {
        "a": np.float32(random.normal(size=(*batch, 3))),
        "b": random.integers(0, 256, (*batch, 2, 2), np.uint8),
    }


def rollout_of(agent):
    state, start = first_state(agent)[0], agent.initial_carry(ENVS)
    obs, shape = observations(0, 4, ENVS), (4, ENVS)
    carry, rows = start, []
    for t in range(4):
        now = jax.tree.map(lambda a, t=t: a[t], obs)
        carry, *row = act(agent, state, jax.random.key(t), carry, now, True)
        rows.append(row)
    action, extras = jax.tree.map(lambda *a: np.stack(a), *rows)
    no, reward = np.zeros(shape, bool), obs["a"][..., 0]
    return Rollout(obs, action, reward, observations(1, *shape), no, no, ~no, extras, start)


def test_exploration_depends_on_the_key_and_evaluation_does_not(agent):
    def action(seed, explore):
        args = jax.random.key(seed), agent.initial_carry(ENVS), SPEC.blank_obs(ENVS), explore
        return np.asarray(act(agent, first_state(agent)[0], *args)[1])

    assert action(0, True).shape == (ENVS, 2, 1)
    assert len(np.unique([action(0, True), action(1, True)])) == 4 * ENVS
    np.testing.assert_array_equal(action(0, False), action(1, False))


def test_an_action_does_not_depend_on_the_rest_of_the_batch(agent):
    policy, obs = jrl.Policy(agent, first_state(agent)[0], SPEC), observations(0, 5)
    alone = policy.step(policy.initial_carry(), jax.tree.map(lambda a: a[2], obs))[1]
    np.testing.assert_allclose(policy.step(policy.initial_carry(), obs)[1][2], alone, atol=1e-6)


def test_learning_keeps_the_types_and_follows_the_float_settings(agent):
    before, rollout = first_state(agent), rollout_of(agent)
    *after, metrics = learn(agent, *before, KEY, rollout)
    assert jax.tree.map(jax.typeof, tuple(after)) == jax.tree.map(jax.typeof, before)
    assert all(np.shape(value) == () and np.isfinite(value) for value in metrics.values())
    compiled = learn._cache_size()
    other = learn(agent.replace(learning_rate=0.5), *before, KEY, rollout)[0]
    assert learn._cache_size() == compiled
    assert not jax.tree.all(jax.tree.map(np.array_equal, other, after[0]))


def test_nothing_is_learned_from_an_invalid_row(agent):
    rollout, valid = rollout_of(agent), np.ones((4, ENVS), bool)
    valid[1, 3] = False
    # As for a simulator's reset step, the row before it ends an episode.
    rollout = rollout._replace(valid=valid, truncated=~valid | np.roll(~valid, -1, axis=0))

    def learned(junk):
        def spoil(a):
            a = np.array(a)
            a[1, 3] = junk if a.dtype == np.float32 else 7
            return a

        spoiled = dict(zip(Rollout._fields, jax.tree.map(spoil, rollout[:4]), strict=False))
        return learn(agent, *first_state(agent), KEY, rollout._replace(**spoiled))

    for a, b in zip(*(jax.tree.leaves(learned(junk)) for junk in (np.nan, 1e6)), strict=True):
        assert np.isfinite(a).all()
        np.testing.assert_array_equal(a, b)


def test_it_takes_an_optimizer_and_sizes_for_its_critic(agent):
    def halving(rate):
        return optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.5))

    agent = agent.replace(optimizer=halving, critic_hidden_sizes=(5, 7))
    (before, memory), rollout = first_state(agent), rollout_of(agent)
    after, *_ = learn(agent, before, memory, KEY, rollout)
    name = next(name for name in before.params if name.startswith("critic"))
    old, new = (s.params[name]["params"]["head"]["hidden_1"]["kernel"] for s in (before, after))
    steps = 4  # 2 epochs of 2 minibatches, or one for each step of the rollout
    assert old.shape[-2:] == (5, 7)
    np.testing.assert_allclose(new, old / 2**steps)
    assert before.params["actor"]["params"]["head"]["output"]["kernel"].shape[0] == 16


def test_it_learns_resumes_exactly_and_its_policy_loads(agent, tmp_path):
    env = probes.batch(probes.Aim(), 1).env
    sizes = dict(total_steps=400 * 4 * ENVS, num_envs=ENVS, eval_every=0)
    whole = jrl.train(agent, env, run_dir=tmp_path / "whole", **sizes)
    x = np.linspace(-0.8, 0.8, 5)[:, None]
    action = whole.policy.step(whole.policy.initial_carry(), x)[1]
    np.testing.assert_allclose(action, 5 + 2 * x, atol=0.4)

    parts = tmp_path / "parts"
    jrl.train(agent, env, run_dir=parts, callback=lambda row, _: row["step"] > 5000, **sizes)
    jrl.train(env=env, resume=parts)
    assert saved_arrays(parts) == saved_arrays(tmp_path / "whole")
    assert weights(jrl.load_policy(parts, trust=True)) == weights(whole.policy)
