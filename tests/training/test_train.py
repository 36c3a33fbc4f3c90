import dataclasses
import gc
import json
import os
import pickle
import re
import subprocess
import sys
import weakref
from typing import NamedTuple
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO
from jaxrl_gpu.engines import budget
from jaxrl_gpu.kernels.backends.cpu.kernel import CpuKernel
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.training.loggers import Log
from jaxrl_gpu.training.progress import Monitor
from jaxrl_gpu.training.resolve import resolve
from jaxrl_gpu.training.session import Session
from tests import probes
from tests.commands import rows, untimed, weights

AGENT = PPO(hidden_sizes=(8,), num_minibatches=2)
ENV = jrl.make("classic/Pendulum-v1", episode_length=10)
SIZES = {"total_steps": 1000, "num_envs": 8, "eval_episodes": 4}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jrl.train(AGENT, ENV, run_dir=tmp_path_factory.mktemp("run é") / "new", **SIZES)


def test_a_setting_counts_however_it_is_spelled(tmp_path):
    result = jrl.train(AGENT, ENV, runDir=tmp_path, report=False, **SIZES)
    assert result.run_dir == tmp_path and rows(tmp_path)


class Editable(jrl.Env):
    action_space, episode_length, reward = jrl.Discrete(2), 3, 1.0

    def reset(self, key):
        return None, jnp.zeros(1)

    def step(self, key, state, action):
        return None, jrl.Outcome(jnp.zeros(1), self.reward)


@pytest.mark.slow
def test_an_edit_during_a_run_does_not_stop_its_evaluations():
    env = Editable()
    sizes = {"num_envs": 8, "total_steps": 384, "eval_every": 128, "eval_episodes": 2}

    def edit(row, policy):
        env.reward = 5.0

    result = jrl.train(AGENT, env, env_device="cpu", callback=edit, **sizes)
    assert [row["eval/return"] for row in result.history] == [3, 3, 3]


def test_the_budget_is_rounded_up_once(run):
    assert run.steps == 1024
    assert [row["step"] for row in run.history] == list(range(128, 1025, 128))


def test_a_resolved_run_is_frozen_has_no_default_left_and_has_compiled_nothing(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(CpuKernel, "__init__", None)
    monkeypatch.setattr(jax.stages.Lowered, "compile", None)
    config = jrl.Config(env="classic/Pendulum-v1", run_dir=tmp_path / "run", total_steps=2**33 + 1)
    run = resolve(config, {"num_seeds": 2})
    assert (run.config.num_envs, run.config.episode_length, run.config.stagger) == (1024, 200, True)
    assert run.spec.num_updates == 2**19 + 1 and run.config.eval_every == 9 * run.config.log_every
    assert [member.seed for member in run.members] == [0, 1] and not os.listdir(tmp_path)
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.config = config


def test_steps_are_exact_past_32_bits():
    run = resolve(jrl.Config(env=ENV, num_envs=2**20 + 1, total_steps=2**40))
    engine = mock.Mock(longest_chunk=1, advance=lambda *_: (None, None, np.array([True])))
    rest = dict.fromkeys(("state", "totals", "checkpoints", "origin", "callback"))
    session = Session(
        run=run, engine=engine, step=300 * 16 * (2**20 + 1), log=Log(Monitor()), **rest
    )
    session._advance(1)
    assert session.step == 301 * 16 * (2**20 + 1) > 2**32


def test_the_directory_holds_the_history_and_the_resolved_settings(run):
    assert rows(run.run_dir) == run.history
    for row in run.history:
        assert row["seconds"] > 0 and row["steps_per_second"] > 0
        assert row["train/length"] == row["eval/length"] == 10
    record = json.loads((run.run_dir / "config.json").read_text())
    assert record["format"] == 3
    assert record["versions"]["jax"] == jax.__version__
    assert record["physics_precision"] == "highest"
    assert record["path"] == run.stepping == "fused kernel on the CPU"
    assert record["config"]["episode_length"] == 10
    assert record["config"]["agent"]["hidden_sizes"] == [8]


def test_the_directory_holds_no_pickle(run):
    for path in run.run_dir.rglob("*"):
        assert not (path.is_file() and re.match(rb"\x80[\x02-\x05]", path.read_bytes()[:2])), path
    assert re.match(rb"\x80[\x02-\x05]", pickle.dumps(0))


@pytest.mark.slow
def test_a_policy_loads_without_an_environment(run):
    obs = np.random.default_rng(0).normal(size=(2, 5, 3))
    script = (
        "import json, sys, jaxrl_gpu as jrl\n"
        f"print(json.dumps(jrl.load_policy(sys.argv[1])({obs.tolist()}).tolist()))\n"
        "assert 'brax' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", script, run.run_dir])
    np.testing.assert_array_equal(np.float32(json.loads(output)), run.policy(obs))


def test_how_often_a_run_logs_evaluates_or_saves_changes_no_weight(run, tmp_path):
    rarely = jrl.train(AGENT, ENV, eval_every=0, log_every=10**6, **SIZES)
    often = jrl.train(AGENT, ENV, eval_every=300, checkpoint_every=1, run_dir=tmp_path, **SIZES)
    assert weights(rarely.policy) == weights(often.policy) == weights(run.policy)
    assert [row["step"] for row in often.history if "eval/return" in row] == [384, 640, 1024]
    assert untimed(often.history)[-1] == untimed(run.history)[-1]
    (whole,) = rarely.history
    assert whole["train/episodes"] == sum(row["train/episodes"] for row in run.history) == 96
    assert "eval/return" not in whole


def test_seeds_differ(run):
    assert weights(jrl.train(AGENT, ENV, seed=1, **SIZES).policy) != weights(run.policy)


def test_the_step_is_traced_once_across_chunks_seeds_floats_and_restores(tmp_path):
    chex.clear_trace_counter()

    class Counting(PPO):
        learn = chex.assert_max_traces(PPO.learn, n=1)

    class Counted(probes.Counter):
        step = chex.assert_max_traces(probes.Counter.step, n=1)

    agent, env = Counting(hidden_sizes=()), jrl.make(Counted(3))
    jrl.train(agent, env, run_dir=tmp_path, callback=lambda row, _: row["step"] > 300, **SIZES)
    assert jrl.train(agent, env, resume=tmp_path).steps == 1024
    jrl.train(agent.replace(gamma=0.5), env, seed=1, **SIZES)


def test_a_callback_sees_each_row_and_keeps_a_working_policy(run):
    seen = []
    result = jrl.train(AGENT, ENV, callback=lambda *both: seen.append(both), **SIZES)
    assert [row for row, _ in seen] == result.history
    assert weights(seen[0][1]) != weights(seen[-1][1]) == weights(run.policy)


def test_weights_that_go_non_finite_stop_the_run_and_the_last_good_checkpoint_stays(tmp_path):
    class Exploding(probes.Fixed):
        def init(self, key, spec):
            return {"spec": spec, "weight": jnp.float32(1)}, None

        def learn(self, state, memory, key, rollout):
            return state | {"weight": state["weight"] * 1e10}, None, {}

    with pytest.raises(jrl.TrainingError, match="NaN or infinite between steps 96 and 128"):
        jrl.train(Exploding(), ENV, run_dir=tmp_path, checkpoint_every=1, eval_every=0, **SIZES)
    policy = jrl.load_policy(tmp_path, agent=Exploding())
    assert policy.state["weight"] == pytest.approx(1e30)


class Reading(NamedTuple):
    position: jax.Array
    extras: dict


class Structured(jrl.Env):
    action_space = jrl.Box([0.0, -np.inf], [1.0, np.inf])
    episode_length = 3

    def reset(self, key):
        return None, Reading(
            jax.random.normal(key, (2,)), {"b": [jnp.int32(1)], "a": jnp.ones(2, bool)}
        )

    def step(self, key, state, action):
        return None, jrl.Outcome(self.reset(key)[1], action[0])


@pytest.mark.slow
def test_a_policy_over_a_users_pytree_loads_from_data_alone(tmp_path):
    result = jrl.train(AGENT, Structured(), run_dir=tmp_path, eval_every=0, **SIZES)
    obs = Structured().reset(jax.random.key(0))[1]
    np.testing.assert_array_equal(jrl.load_policy(tmp_path)(obs), result.policy(obs))


def test_a_recorded_class_is_imported_only_when_trusted(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "own_agent.py").write_text("from jaxrl_gpu.agents import PPO\nclass Own(PPO): ...")
    record = json.loads((run.run_dir / "config.json").read_text())
    record["config"]["agent"]["$class"], record["project"] = "own_agent:Own", str(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(record))
    (tmp_path / "checkpoints").symlink_to(run.run_dir / "checkpoints")
    with pytest.raises(jrl.UsageError, match="own_agent:Own.*trust=True"):
        jrl.load_policy(tmp_path)
    assert "own_agent" not in sys.modules
    assert type(jrl.load_policy(tmp_path, trust=True).agent).__name__ == "Own"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_envs": 0}, "num_envs must be a positive whole number"),
        ({"total_steps": 10.5}, "total_steps must be a positive whole number"),
        ({"total_steps": 1e15}, "total_steps .* updates"),
        ({"seed": -1}, "seed must be a whole number of at least 0"),
        ({"seed": 2**32}, "seed must be below"),
        ({"totl_steps": 5}, "Did you mean 'total_steps'"),
        ({"agent": PPO}, r"Write PPO\(\)"),
        ({"agent": PPO(num_minibatches=7)}, "must divide"),
        ({"agent": PPO(hidden_sizes=(10**6, 10**6))}, "GB .* Lower hidden_sizes"),
        ({"init_from": "nowhere"}, "not a run directory"),
    ],
)
def test_bad_settings_end_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(jrl.UsageError, match=message):
        jrl.train(**{"agent": AGENT, "env": ENV, "run_dir": tmp_path / "run"} | SIZES | changes)
    assert not os.listdir(tmp_path)


def test_a_run_directory_must_be_free_and_writable(run, tmp_path):
    before = (run.run_dir / "metrics.jsonl").read_bytes()
    (tmp_path / "file").touch()
    with RunDirectory(tmp_path / "busy").locked():
        for path, message in [
            (run.run_dir, "already holds a run"),
            (tmp_path / "file" / "run", "cannot be written.*not a directory"),
            (tmp_path / "busy", "in use by another process"),
        ]:
            with pytest.raises(jrl.UsageError, match=message):
                jrl.train(AGENT, ENV, run_dir=path, **SIZES)
    assert (run.run_dir / "metrics.jsonl").read_bytes() == before


def test_a_run_that_drops_every_step_stops():
    class Broken(probes.Echo):
        def step(self, key, state, action):
            return None, jrl.Outcome(action, jnp.nan)

    agent = PPO(hidden_sizes=(), num_minibatches=1, num_epochs=1)
    with pytest.raises(jrl.TrainingError, match="All of the last 224 steps were dropped.*NaN"):
        jrl.train(agent, Broken(), total_steps=2000, num_envs=2, eval_every=0, fuse=False)


@pytest.mark.slow
def test_earlier_runs_leave_no_programs_and_no_environments_behind():
    tasks, sizes = [], []
    for k in range(6):
        tasks.append(weakref.ref(task := jrl.make("classic/Pendulum-v1", episode_length=10)))
        jrl.train(AGENT, task, **SIZES | {"total_steps": 128 * (k + 1)})
        gc.collect()
        gc.collect()  # the first frees the programs, and only then do JAX's caches let go of the task
        sizes.append(len(psutil.Process().memory_maps(grouped=False)))
    assert [task() is None for task in tasks] == [True] * 4 + [False] * 2
    assert sizes[-1] - sizes[2] < 150


@pytest.mark.slow
def test_without_fuse_the_networks_use_no_kernel_either():
    def calls(fuse):
        agent, envs = PPO(), jrl.Vectorize(jrl.make("classic/Pendulum-v1", fuse=fuse), 1024)
        state = jax.eval_shape(lambda: jrl.init(agent, envs, jax.random.key(0), 1))
        step = jax.jit(lambda s: jrl.train_step(agent, envs, s)).trace(state)
        return step.lower(lowering_platforms=("cpu",)).as_text().count("custom_call @jaxrl")

    assert calls(True) > 4 and calls(False) == 0


def test_a_program_that_cannot_fit_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr(budget, "capacity", lambda: 10**4)
    with pytest.raises(jrl.UsageError, match="compiled program needs .* Lower num_envs"):
        jrl.train(AGENT, ENV, **SIZES)
