"""Tests that need four devices. `test_sharding.py` runs them in a process that has them."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, SAC, Spec
from jaxrl_gpu.agents.parts import Gaussian
from jaxrl_gpu.agents.parts.on_policy import Batch
from jaxrl_gpu.core import population
from jaxrl_gpu.engines import programs
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.replay import Sample
from tests import probes
from tests.agents.test_contract import AGENTS as CONTRACT
from tests.commands import saved_arrays, untimed
from tests.core.test_curriculum import AGENT, SMALL, Paid, column, raise_wage
from tests.engines.test_accelerators import calls_out, lower

MESH = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))
ENV = jrl.make("classic/Pendulum-v1", episode_length=5)
AGENTS = {
    "PPO": PPO(hidden_sizes=(8,), num_minibatches=2, rollout_length=4, gru_size=2),
    "SAC": SAC(hidden_sizes=(8,), batch_size=16, buffer_size=100, warmup_steps=16, n_steps=2),
}
SIZES = dict(num_envs=8, log_every=64, eval_every=128, eval_episodes=2, report=False)


def over_devices(function, *specs):
    return jax.jit(
        jax.shard_map(function, mesh=MESH, in_specs=specs, out_specs=jax.P(), check_vma=False)
    )


def test_statistics_merge_globally():
    def update(rows):
        return Normalizer.create(rows[0]).update(rows, jnp.ones(1, bool), "devices")

    merged = over_devices(update, jax.P("devices"))(np.float32([0, 0, 10, 10]))
    assert tuple(merged) == (4, 5, 25)


def test_ppos_gradient_equals_the_one_device_gradient():
    agent, random = PPO(hidden_sizes=(8,)), np.random.default_rng(0)
    spec = Spec(jax.ShapeDtypeStruct((3,), np.float32), jrl.Box(-1, 1, (2,)), 4, 1)
    state, valid = agent.init(jax.random.key(0), spec)[0], np.arange(16) > 4
    obs, action, *labels = (
        np.float32(random.normal(size=s)) for s in ((16, 3), (16, 2), 16, 16, 16)
    )
    batch = Batch(obs, action, valid, valid, *labels)

    def gradient(batch, spec):
        own = state._replace(spec=spec)
        return spec.mean(jax.grad(lambda p: agent.loss(p, own, batch)[0])(state.params))

    shared = Spec(spec.obs, spec.action_space, 1, 1, "devices", 4)
    found = over_devices(lambda batch: gradient(batch, shared), jax.P("devices"))(batch)
    for a, b in zip(*map(jax.tree.leaves, (found, gradient(batch, spec))), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["SAC", "FlashSAC"])
def test_a_critics_gradient_equals_the_one_device_gradient(name, monkeypatch):
    agent, random = CONTRACT[name], np.random.default_rng(0)
    monkeypatch.setattr(Gaussian, "sample", lambda self, key: self.mean)  # noise goes by the row
    columns = (np.float32(random.normal(size=s)) for s in ((16, 3), (16, 2), 16, (16, 3)))
    batch = Sample(*columns, np.zeros(16, np.float32), np.arange(16) > 4)

    def first_moments(batch, *axis):
        spec = Spec(jax.ShapeDtypeStruct((3,), np.float32), jrl.Box(-1, 1, (2,)), 1, 1, *axis)
        state = agent.init(jax.random.key(0), spec)[0]
        return agent._update(state, jax.random.key(1), batch, False)[0].opt_state["critics"][0].mu

    found = over_devices(lambda batch: first_moments(batch, "devices", 4), jax.P("devices"))(batch)
    for a, b in zip(*map(jax.tree.leaves, (found, jax.jit(first_moments)(batch))), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("name", [*AGENTS, "FlashSAC", "PQN", "Distill"])
def test_replicas_stay_equal_and_a_population_lowers_for_accelerators(name):
    env = jrl.make("classic/CartPole-v1", episode_length=5) if name == "PQN" else ENV
    layout = programs.Layout(jrl.Vectorize(env, 2), 10, population=True, mesh=MESH)
    jitted, agent = programs.Programs(layout), (CONTRACT | AGENTS)[name]
    if name == "Distill":
        agent = agent.replace(teacher=probes.untrained(AGENTS["PPO"], layout.envs))
    agent, seed, values = population.stack(agent, population.members_of(0, 2, {}))
    state = jitted.init(agent, seed, values)
    totals = jax.tree.map(jnp.zeros_like, jitted.totals_shape(agent, state))
    state, totals = jitted.chunk(agent, state, totals, 10)
    assert jitted.finite(state.agent).all()
    assert (totals.episodes == 8 * 10 * agent.rollout_length // 5).all()
    assert len(np.unique(np.asarray(state.obs)[..., 2])) == 16
    for leaf in jax.tree.leaves(state.agent):
        assert len({np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards}) == 1
    for platform in ("cuda", "tpu"):
        text = lower(lambda *args: jitted.chunk(*args, 1), platform, agent, state, totals)
        assert "all_reduce" in text and calls_out(text) <= {"cu_threefry2x32_ffi"}


@pytest.mark.parametrize("name", AGENTS)
def test_a_checkpoint_from_four_devices_resumes_on_four_and_on_fewer(name, tmp_path):
    agent, half = AGENTS[name], tmp_path / "half"
    whole = jrl.train(
        agent, ENV, total_steps=256, num_devices=4, run_dir=tmp_path / "whole", **SIZES
    )
    assert "over 4 devices" in whole.stepping
    jrl.train(
        agent, ENV, total_steps=256, num_devices=4, run_dir=half, callback=lambda *_: True, **SIZES
    )
    for count in (4, 2 if name == "SAC" else 1):
        run_dir = shutil.copytree(half, tmp_path / str(count))
        result = jrl.train(env=ENV, resume=run_dir, num_devices=count)
        assert [row["train/episodes"] for row in result.history] == [
            row["train/episodes"] for row in whole.history
        ]
    assert saved_arrays(tmp_path / "4") == saved_arrays(whole.run_dir)
    if name == "SAC":  # an environment's steps follow one another across the resume
        jrl.train(env=ENV, resume=half, num_devices=2, callback=lambda *_: False, total_steps=96)
        saved = saved_arrays(half)
        obs, after = (
            np.frombuffer(saved[f"memory/rows/{k}"], np.float32).reshape(-1, 8, 3)
            for k in ("obs", "next_obs")
        )
        np.testing.assert_array_equal(obs[8], after[7])


def test_a_curriculum_sees_all_devices_episodes_and_resumes_on_fewer(tmp_path):
    settings = SMALL | dict(curriculum=raise_wage, sweep={"env.wage": [1, 11]}, eval_every=0)
    stop = dict(run_dir=tmp_path, callback=lambda row, _: row["step"] == 64)
    jrl.train(AGENT, Paid, num_devices=4, **settings, **stop)
    low, high = jrl.train(resume=tmp_path, num_devices=2).members
    assert column(low.history, "env/start/1") == pytest.approx([8, 16, 24, 32, 40])
    assert column(high.history, "train/return") == [44, 48, 52, 56, 60]


def test_environments_step_on_another_device_and_resume_exactly(tmp_path):
    agent, sizes = AGENTS["PPO"], SIZES | {"total_steps": 256}
    together = jrl.train(agent, ENV, **sizes)
    apart = jrl.train(agent, ENV, env_device="cpu:1", run_dir=tmp_path / "whole", **sizes)
    assert "fused kernel" in apart.stepping and str(jax.devices()[1]) in apart.stepping
    assert all(leaf.devices() == {jax.devices()[0]} for leaf in jax.tree.leaves(apart.policy.state))
    assert untimed(apart.history)[2] == pytest.approx(
        untimed(together.history)[2], rel=1e-3, abs=1e-5
    )
    jrl.train(
        agent,
        ENV,
        env_device="cpu:1",
        run_dir=tmp_path / "parts",
        callback=lambda *_: True,
        **sizes,
    )
    jrl.train(env=ENV, resume=tmp_path / "parts")
    assert saved_arrays(tmp_path / "parts") == saved_arrays(apart.run_dir)


def test_ppos_step_passes_shard_maps_check_of_varying_values():
    agent, envs = PPO(hidden_sizes=(8,), num_minibatches=1), jrl.Vectorize(ENV, 512)

    def update(key):
        return jrl.train_step(agent, envs, jrl.init(agent, envs, key, 1, "devices"))[1].episodes

    checked = jax.shard_map(update, mesh=MESH, in_specs=jax.P(), out_specs=jax.P())
    assert jax.jit(checked)(jax.random.key(0)) == 4 * 512 * (16 // 5)


def test_sizes_that_devices_do_not_divide_are_refused():
    for settings, message in (
        ({"num_devices": 3}, "must divide num_envs"),
        ({"num_devices": 8}, "JAX sees 4"),
    ):
        with pytest.raises(jrl.UsageError, match=message):
            jrl.train(AGENTS["PPO"], probes.Aim(), **SIZES | settings)
