from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxrl_gpu as jrl
from agents.td3 import TD3
from jaxrl_gpu.agents import SAC, Spec
from jaxrl_gpu.agents.base import ACTIVE
from jaxrl_gpu.replay import Sample
from tests import probes

SMALL = SAC(hidden_sizes=(16,), batch_size=32, buffer_size=1000, warmup_steps=0, learning_rate=1e-2)
SPEC = Spec(jax.ShapeDtypeStruct((1,), jnp.float32), jrl.Box(-1, 1, (1,)), 4, 10)


@dataclass(frozen=True)
class Steady(probes.Constant):
    action_space = jrl.Box(-1.0, 1.0, (1,))


@dataclass(frozen=True)
class Count(probes.Counter):
    action_space = jrl.Box(-1.0, 1.0, (1,))


def trained(agent, env, updates, num_envs=4):
    envs = probes.batch(env, num_envs)

    def run(agent):
        return jrl.train_steps(agent, envs, jrl.init(agent, envs, jax.random.key(0), 1), updates)

    return jax.jit(run)(agent)


def q_values(agent, state, obs):
    return np.asarray(
        jax.jit(probes.critic_values)(agent, state.agent, np.float32(obs), np.zeros((len(obs), 1)))
    )


def zero_state(agent):
    shapes = jax.eval_shape(lambda: agent.init(jax.random.key(0), SPEC)[0])
    return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)


def linear(kernel, bias):
    return {
        "params": {"head": {"output": {"kernel": np.float32(kernel), "bias": np.float32(bias)}}}
    }


def test_the_critics_target_and_the_actors_loss_are_the_papers():
    """Linear networks, whose every value is worked out here in NumPy and SciPy."""
    agent, key = SAC(hidden_sizes=()), jax.random.key(0)
    state = zero_state(agent)
    # The mean is s / 2, and the std's raw output of -0.9 is halfway from e⁻⁵ to e².
    # Q = (s + a, 2·s - a), and the targets are (3·s + a + 10, s - 4·a + 12).
    params = state.params | {
        "log_alpha": np.log(np.float32(0.2)),
        "actor": linear([[0.5, 0]], [0, -0.9]),
        "critics": linear([[[1], [1]], [[2], [-1]]], [[0], [0]]),
    }
    targets = {"critics": linear([[[3], [1]], [[1], [-4]]], [[10], [12]])}
    state = state._replace(params=params, targets=targets)
    s, a, reward, after = np.float32([[1, 0, -1, 9], [0.5, 0, -1, 9], [1, 2, 3, 9], [-1, 2, 1, 9]])
    discount, valid = np.float32([0.9, 0.81, 0, 0.9]), np.bool_([1, 1, 1, 0])
    batch = Sample(s[:, None], a[:, None], reward, after[:, None], discount, valid)

    def draw(s):
        u = s / 2 + np.exp(-1.5) * np.float64(jax.random.normal(key, (4, 1)))[:, 0]
        return np.tanh(u), stats.norm.logpdf(u, s / 2, np.exp(-1.5)) + 2 * np.log(np.cosh(u))

    b, log_prob = draw(after)
    first, second = 3 * after + b + 10, after - 4 * b + 12
    assert first[0] < second[0] and second[1] < first[1]  # so that each is once the smaller
    y = reward + discount * (np.minimum(first, second) - 0.2 * log_prob)
    errors = (np.array([s + a, 2 * s - a]) - y)[:, valid]
    (loss, _), grads = jax.jit(jax.value_and_grad(agent.critic_loss, has_aux=True))(
        params, state, batch, key
    )
    assert loss == pytest.approx(np.mean(errors**2), rel=1e-5)
    bias = grads["critics"]["params"]["head"]["output"]["bias"]
    np.testing.assert_allclose(bias[:, 0], errors.mean(1), rtol=1e-5)

    b, log_prob = draw(s)
    expected = (0.2 * log_prob - np.minimum(s + b, 2 * s - b))[valid].mean()
    excess = -log_prob[valid].mean() + 1
    (loss, _), grads = jax.jit(jax.value_and_grad(agent.actor_loss, has_aux=True))(
        params, state, batch, key
    )
    assert loss == pytest.approx(expected + np.log(0.2) * excess, rel=1e-5)
    assert grads["log_alpha"] == pytest.approx(excess, rel=1e-5)


@pytest.fixture(scope="module")
def steady():
    """An agent with every option, and its 49 updates of warm-up and 400 of learning."""
    agent = SMALL.replace(
        gamma=0.9, tau=0.2, initial_alpha=1e-6, reward_scale=0.5, buffer_size=4000
    )
    agent = agent.replace(n_steps=3, layer_norm=True, warmup_steps=400)
    agent = agent.replace(updates_per_step=1.5, rollout_length=2, actor_every=3)
    return agent, *trained(agent, Steady(), 449)


def test_the_critics_bootstrap_through_a_time_limit(steady):
    agent, state, _ = steady
    assert q_values(agent, state, [[0.0]]) == pytest.approx(10, abs=0.3)


@pytest.mark.slow
def test_termination_drops_the_bootstrap():
    agent = SMALL.replace(gamma=0.5, tau=0.2, initial_alpha=1e-6, n_steps=2, activation="tanh")
    state, _ = trained(agent, Count(terminate_at=3), 800)
    for q in q_values(agent, state, [[0.0], [1.0], [2.0]]):
        assert q == pytest.approx([1.75, 1.5, 1], abs=0.1)


@pytest.mark.slow
def test_the_temperature_steers_the_entropy_to_its_target():
    _, totals = trained(SMALL.replace(target_entropy=-1.5), probes.Aim(), 2500)
    assert totals.learner["entropy"][-300:].mean() == pytest.approx(-1.5, abs=0.15)


def test_warm_up_is_uniform_and_then_updates_are_counted_per_step_of_the_batch(steady):
    _, state, totals = jax.device_get(steady)
    for name in ("critic_loss", ACTIVE):
        assert (totals.learner[name] > 0).tolist() == [False] * 49 + [True] * 400
    assert totals.learner["alpha"][49] == pytest.approx(1e-6, rel=0.02)
    counts = {name: int(adam.count) for name, (adam, _) in state.agent.opt_state.items()}
    assert counts == {"critics": 1200, "actor": 400, "log_alpha": 400}
    quartiles = np.percentile(state.memory.rows.action[:100], [25, 50, 75])
    assert quartiles == pytest.approx([-0.5, 0, 0.5], abs=0.12)


@pytest.mark.parametrize("num_envs", [1, 4096])
@pytest.mark.slow
def test_one_environment_and_thousands(num_envs):
    state, _ = trained(SMALL.replace(buffer_size=10_000), probes.Aim(), 3, num_envs)
    assert state.memory.size == min(3 * num_envs, 10_000)
    first, second = state.agent.params["critics"]["params"]["head"]["output"]["kernel"]
    assert np.isfinite(first).all() and not np.allclose(first, second)


@pytest.mark.slow
def test_the_training_step_needs_no_second_buffer():
    def temporary(buffer_size):
        agent, envs = SMALL.replace(buffer_size=buffer_size), probes.batch(Steady(), 4)
        state = jax.eval_shape(lambda: jrl.init(agent, envs, jax.random.key(0), 1))
        steps = jax.jit(lambda state: jrl.train_steps(agent, envs, state, 2), donate_argnums=0)
        return steps.lower(state).compile().memory_analysis().temp_size_in_bytes

    assert temporary(10**7) <= temporary(10**3) + 1000


@pytest.mark.parametrize(
    ("agent", "space", "message"),
    [
        (SAC(), jrl.Discrete(2), "continuous actions.*Use PPO"),
        (SAC(), jrl.Box(0, np.inf, (1,)), "finite bounds"),
        (SAC(updates_per_step=0.3), SPEC.action_space, "must be an integer"),
        (SAC(buffer_size=2), SPEC.action_space, "at least num_envs"),
        (SAC(batch_size=0), SPEC.action_space, "batch_size must be a positive"),
    ],
)
def test_what_cannot_work_is_refused(agent, space, message):
    with pytest.raises(jrl.UsageError, match=message):
        agent.check(Spec(SPEC.obs, space, 4, 10))


def test_a_buffer_larger_than_memory_is_refused():
    with pytest.raises(jrl.UsageError, match="replay buffer needs .* GB.*Lower buffer_size"):
        jrl.train(SAC(buffer_size=1e12), Steady(), num_envs=4)


@pytest.mark.parametrize(
    "fraction, rates", [(1.0, [1] * 6), (0.2, [1, 0.883, 0.6, 0.317, 0.2, 0.2])]
)
def test_the_learning_rate_follows_a_cosine_and_then_stays(fraction, rates):
    agent = SAC(hidden_sizes=(), learning_rate=1.0, final_rate_fraction=fraction)
    state = zero_state(agent)._replace(
        spec=replace(SPEC, num_updates=4), gradient_steps=np.arange(6)
    )
    np.testing.assert_allclose(jax.jit(agent._learning_rate)(state), rates, rtol=1e-3)


@pytest.mark.slow
def test_the_optimizer_gets_the_scheduled_rate():
    steps = [1, 0.883, 0.6]

    class Plain(SAC):
        def optimizer(self, learning_rate):
            return optax.sgd(learning_rate)

        def actor_loss(self, params, state, batch, key):
            return -params["log_alpha"].sum(), {}

    agent = Plain(hidden_sizes=(), warmup_steps=0, learning_rate=0.01, final_rate_fraction=0.2)
    envs = probes.batch(Steady(), 4)
    state, found = jax.jit(lambda key: jrl.init(agent, envs, key, 4))(jax.random.key(0)), []
    update = jax.jit(lambda state: jrl.train_steps(agent, envs, state, 1)[0])
    for _ in steps:
        found.append((state := update(state)).agent.params["log_alpha"])
    np.testing.assert_allclose(np.diff(found, prepend=0), 0.01 * np.array(steps), rtol=1e-3)


@pytest.mark.parametrize("kind", [SAC, TD3])
@pytest.mark.slow
def test_weights_from_another_run_start_their_own_schedule(kind):
    sizes = {name: getattr(SMALL, name) for name in ("hidden_sizes", "batch_size", "buffer_size")}
    agent, envs = kind(warmup_steps=0, final_rate_fraction=0.0, **sizes), probes.batch(Steady(5), 4)

    def run(key):
        fresh = jrl.init(agent, envs, key, 10)
        spent = jrl.train_steps(agent, envs, fresh, 10)[0].agent
        again = fresh._replace(agent=agent.transfer(fresh.agent, spent))
        return spent.params["critics"], jrl.train_steps(agent, envs, again, 10)[0].agent.params

    before, after = jax.jit(run)(jax.random.key(0))
    bias = [each["params"]["head"]["output"]["bias"] for each in (before, after["critics"])]
    assert (bias[1] > 1.5 * bias[0]).all()
