"""The forms that loops and branches take on a GPU, run on the CPU beside its own."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import io_callback

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, SAC, Rollout, Spec
from jaxrl_gpu.agents.parts import gradients
from jaxrl_gpu.replay import Replay
from jaxrl_gpu.support import control
from tests.commands import saved_arrays
from tests.kernels.backends.cuda.emulator import emulated
from tests.kernels.compare import assert_same, normal
from tests.test_replay import NUMBER, steps


@contextlib.contextmanager
def gpu_forms():
    with (
        mock.patch.object(jax.lax, "platform_dependent", lambda cuda, **_: cuda()),
        mock.patch.object(control, "waits_for_the_host", lambda device: True),
        mock.patch.object(gradients, "_ONE_STAGE", 1),
    ):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("gru_size", [0, 4])
def test_ppo_learns_the_same(gru_size):
    agent = PPO(hidden_sizes=(8,), num_minibatches=3, rollout_length=20, gru_size=gru_size)
    envs = jrl.Vectorize(jrl.make("classic/Pendulum-v1", episode_length=7), 12)

    def learned():
        state = jrl.init(agent, envs, jax.random.key(0), 10)
        # Diverged environments give rows that are not valid, which the shares must weigh rightly.
        state = state._replace(envs=state.envs._replace(finite=np.arange(12) > 4))
        return jrl.train_step(agent, envs, state)

    with gpu_forms():
        found = jax.jit(lambda: learned())()
    assert_same(found, jax.jit(learned)(), rtol=2e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("updates, actor_steps", [(4, [0, 2, 4]), (3, [0, 2, 3])])
def test_sac_waits_out_its_warm_up_and_keeps_the_actors_turns(updates, actor_steps):
    agent = SAC(hidden_sizes=(8,), batch_size=4, buffer_size=8, warmup_steps=2, actor_every=2)
    agent = agent.replace(updates_per_step=updates)
    spec = Spec(jax.ShapeDtypeStruct((3,), np.float32), jrl.Box(-1, 1, (2,)), 1, 10)
    yes = np.ones((1, 1), bool)  # every row is the same, so it does not matter which are drawn
    row = Rollout(normal(1, 1, 3), normal(1, 1, 2), normal(1, 1), normal(1, 1, 3), ~yes, yes, yes)

    def history():
        def learn(before, key):
            state, memory, metrics = agent.learn(*before, key, row)
            return (state, memory), (state, metrics)

        key = jax.random.key(0)
        return jax.lax.scan(learn, agent.init(key, spec), jax.random.split(key, 3))[1]

    with gpu_forms():
        states, metrics = jax.jit(lambda: history())()
    assert states.opt_state["actor"][0].count.tolist() == actor_steps
    assert metrics["active"].tolist() == [0, 1, 1]
    assert_same((states, metrics), jax.jit(history)(), rtol=1e-4)


def test_a_callback_in_a_scan_still_runs_under_vmap():
    seen = []

    def step(carry, x):
        io_callback(lambda x: seen.append(int(x)), None, x)
        return carry, x

    jax.block_until_ready(
        jax.vmap(lambda xs: control.scan(step, 0, xs))(np.int32([[1, 2], [3, 4]]))
    )
    jax.effects_barrier()
    assert sorted(seen) == [1, 2, 3, 4]


def test_replay_draws_valid_rows_uniformly():
    replay = Replay.create(NUMBER, NUMBER, 6, 2).add(steps([[1, 2], [3, 4]], invalid=[2]))
    with gpu_forms():
        sample = jax.device_get(
            jax.jit(lambda key: replay.sample(key, 3000, 0.5))(jax.random.key(0))
        )
    drawn, counts = np.unique(sample.obs, return_counts=True)
    assert sample.valid.all() and drawn.tolist() == [1, 3, 4]
    assert counts == pytest.approx(1000, abs=100)


@pytest.mark.slow
def test_a_population_trains_and_resumes_exactly_with_all_that_a_gpu_would_run(tmp_path):
    def train(name, **more):
        env = jrl.make("classic/CartPole-v1", episode_length=100)
        sizes = dict(total_steps=25_000, num_envs=40, num_seeds=2, eval_episodes=8, report=False)
        return jrl.train(PPO(), env, run_dir=tmp_path / name, log_every=12_800, **sizes, **more)

    with gpu_forms(), emulated():
        whole = train("whole")
        assert train("parts", callback=lambda *_: True).steps < whole.steps
        train("parts", resume=True)
    assert "fused kernel" in whole.stepping
    assert all(member.history[-1]["eval/return"] > 80 for member in whole.members)
    assert saved_arrays(tmp_path / "parts") == saved_arrays(tmp_path / "whole")
