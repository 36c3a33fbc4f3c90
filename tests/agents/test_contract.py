"""What every agent must do. To test your own, add it to `AGENTS`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_gpu as jrl
from agents.td3 import TD3
from jaxrl_gpu import export, interop
from jaxrl_gpu.agents import PPO, PQN, SAC, Agent, Distill, FlashSAC, Rollout, Spec
from jaxrl_gpu.core import loop
from jaxrl_gpu.networks import flatten
from tests import probes
from tests.commands import saved_arrays, weights

ENVS = 16
OBS = {"a": jax.ShapeDtypeStruct((3,), jnp.float32), "b": jax.ShapeDtypeStruct((2, 2), jnp.uint8)}
KEY = jax.random.key(0)


class Oracle(probes.Fixed):
    """A teacher that acts by the first number it sees, as is best in `Aim`."""

    def act(self, state, key, carry, obs, explore):
        x, shape = flatten(obs)[:, 0], state["spec"].action_space.shape
        return (
            None,
            jnp.broadcast_to(0.4 * x, (*shape, len(x))).transpose(-1, *range(len(shape))),
            None,
        )


def oracle_for(spec):
    return jrl.Policy(Oracle(), {"spec": spec}, spec)


BOXES = Spec(OBS, jrl.Box(-2.0, 3.0, (2, 1)), ENVS, num_updates=10)
CHOICES = Spec(OBS, jrl.MultiDiscrete([[50], [50]]), ENVS, num_updates=10)
ON_POLICY = dict(hidden_sizes=(16,), num_minibatches=2, rollout_length=4, learning_rate=1e-2)
OFF_POLICY = dict(
    hidden_sizes=(16,), batch_size=32, buffer_size=500, warmup_steps=32, rollout_length=4
)
AGENTS = {
    "PPO": PPO(**ON_POLICY),
    "recurrent PPO": PPO(
        **ON_POLICY, gru_size=4, squash=True, state_dependent_std=True, value_clip=0.2
    ),
    "SAC": SAC(learning_rate=1e-2, initial_alpha=0.1, **OFF_POLICY),
    "TD3": TD3(learning_rate=3e-3, **OFF_POLICY),
    "FlashSAC": FlashSAC(
        learning_rate=3e-3, final_rate_fraction=0.0, critic_hidden_sizes=None, **OFF_POLICY
    ),
    "PQN": PQN(**ON_POLICY),
    "Distill": Distill(teacher=oracle_for(BOXES), **ON_POLICY),
}


SLOW = dict.fromkeys(["recurrent PPO", "FlashSAC", "TD3", "PQN", "Distill"], pytest.mark.slow)


@pytest.fixture(params=[pytest.param(name, marks=SLOW.get(name, ())) for name in AGENTS])
def agent(request):
    return AGENTS[request.param]


def spec_for(agent):
    return CHOICES if isinstance(agent, PQN) else BOXES


def on_its_probe(agent):
    """The agent, a one-step task, some of its observations and the best actions for them."""
    if isinstance(agent, PQN):
        return agent, probes.batch(probes.Match(), 1).env, np.eye(3, dtype=np.float32), [0, 1, 2]
    envs, x = probes.batch(probes.Aim(), 1), np.linspace(-0.8, 0.8, 5, dtype=np.float32)[:, None]
    if isinstance(agent, Distill):
        agent = agent.replace(teacher=oracle_for(loop.spec_of(envs, 1)))
    return agent, envs.env, x, 5 + 2 * x


@functools.cache
def first_state(agent):
    return jax.jit(agent.init)(KEY, spec_for(agent))


act = jax.jit(lambda agent, *args: agent.act(*args), static_argnums=5)
learn = jax.jit(lambda agent, *args: agent.learn(*args))


def observations(seed, *batch):
    random = np.random.default_rng(seed)
    return {
        "a": np.float32(random.normal(size=(*batch, 3))),
        "b": random.integers(0, 256, (*batch, 2, 2), np.uint8),
    }


@functools.cache
def rollout_of(agent):
    state, start = first_state(agent)[0], agent.exploring_carry(spec_for(agent))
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
        carry = agent.exploring_carry(spec_for(agent)) if explore else agent.initial_carry(ENVS)
        args = jax.random.key(seed), carry, BOXES.blank_obs(ENVS), explore
        return np.asarray(act(agent, first_state(agent)[0], *args)[1])

    assert action(0, True).shape == (ENVS, 2, 1)
    drawn = np.concatenate([action(0, True), action(1, True)])
    assert len(np.unique(drawn, axis=0)) == 2 * ENVS
    assert (drawn[:, 0] != drawn[:, 1]).mean() > 0.8
    np.testing.assert_array_equal(action(0, False), action(1, False))


def test_an_action_does_not_depend_on_the_rest_of_the_batch(agent):
    policy, obs = jrl.Policy(agent, first_state(agent)[0], spec_for(agent)), observations(0, 5)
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


def test_by_default_a_new_run_keeps_an_agents_weights_and_starts_its_counts_again():
    def state(steps):
        adam = optax.adam(optax.linear_schedule(1, 0, 9)).init(jnp.zeros(2))
        return jax.tree.map(
            lambda a: np.asarray(a) + steps, {"adam": adam, "table": jnp.zeros(2, int)}
        )

    started = Agent.transfer(None, fresh=state(0), trained=state(9))
    moments, schedule = started["adam"]
    assert (moments.count, schedule.count, moments.mu[0], started["table"][0]) == (0, 0, 9, 9)


def test_the_optional_methods_describe_each_kind_of_agent():
    plain, ppo = probes.Fixed(), PPO()
    spec = Spec({"a": OBS["a"], "privileged": OBS["b"]}, jrl.Discrete(2), 1, 1)
    assert [*plain.actor_inputs(spec)] == ["a", "privileged"] and [*ppo.actor_inputs(spec)] == ["a"]
    assert plain.with_default_actor_keys(("a",)) == plain
    named = ppo.with_default_actor_keys(("a",))
    assert named.actor_keys == named.with_default_actor_keys(("b",)).actor_keys == ("a",)
    with pytest.raises(jrl.UsageError, match="init_actor_only needs PQN.transfer_actor"):
        PQN().transfer_actor(None, None)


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


@pytest.mark.slow
def test_it_takes_an_optimizer_and_sizes_for_its_critic(agent):
    def halving(rate):
        return optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.5))

    rollout, agent = rollout_of(agent), agent.replace(optimizer=halving, critic_hidden_sizes=(5, 7))
    before, memory = first_state(agent)
    after, *_ = learn(agent, before, memory, KEY, rollout)
    name = next(name for name in ("critic", "critics", "actor") if name in before.params)
    old, new = (s.params[name]["params"]["head"]["output"]["kernel"] for s in (before, after))
    steps = 4  # 2 epochs of 2 minibatches, or one for each step of the rollout
    assert old.shape[-2] == (16 if name == "actor" else 7)
    # FlashSAC gives its weights their norms back.
    np.testing.assert_allclose(
        new, old if isinstance(agent, FlashSAC) else old / 2**steps, atol=1e-6
    )
    if "actor" in before.params:
        assert before.params["actor"]["params"]["head"]["output"]["kernel"].shape[0] == 16


@pytest.mark.slow
def test_it_learns_resumes_exactly_and_its_policy_loads(agent, tmp_path):
    agent, env, obs, best = on_its_probe(agent)
    sizes = dict(total_steps=400 * 4 * ENVS, num_envs=ENVS, eval_every=0, report=False)
    whole = jrl.train(agent, env, run_dir=tmp_path / "whole", **sizes)
    action = whole.policy.step(whole.policy.initial_carry(), obs)[1]
    np.testing.assert_allclose(action, best, atol=0.4)

    parts = tmp_path / "parts"
    jrl.train(agent, env, run_dir=parts, callback=lambda row, _: row["step"] > 5000, **sizes)
    jrl.train(env=env, resume=parts)
    assert saved_arrays(parts) == saved_arrays(tmp_path / "whole")
    assert weights(jrl.load_policy(parts, trust=True)) == weights(whole.policy)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FlashSAC", "PQN", "Distill"])  # the others have suites for these
def test_it_learns_on_the_host_and_in_a_sweep_and_both_exports_act_alike(name, tmp_path):
    agent, env, obs, best = on_its_probe(AGENTS[name])
    sizes = dict(total_steps=400 * 4 * ENVS, num_envs=ENVS, eval_every=0)
    sweep = {"learning_rate": [0.0, agent.learning_rate]}
    idle, learned = jrl.train(agent, env, sweep=sweep, **sizes).members
    assert not np.allclose(idle.policy(obs), best, atol=0.4)
    policy = jrl.train(agent, lambda: interop.GymnasiumEnv(env), **sizes).policy
    for each in (learned.policy, policy):
        np.testing.assert_allclose(each(obs), best, atol=0.4)

    torch, runtime = map(pytest.importorskip, ("torch", "onnxruntime"))
    export.to_onnx(policy, tmp_path / "p.onnx")
    (from_onnx,) = runtime.InferenceSession(tmp_path / "p.onnx").run(["action"], {"obs": obs})
    for found in (from_onnx, export.to_torch(policy)(torch.tensor(obs))):
        np.testing.assert_allclose(found, policy(obs), atol=1e-5)
