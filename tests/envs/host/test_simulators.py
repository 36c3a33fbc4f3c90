"""Our agents on simulators that are not JAX."""

import multiprocessing
from unittest import mock

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, SAC
from jaxrl_gpu.envs.host.base import HostVectorize
from jaxrl_gpu.training import resolve
from tests import probes
from tests.commands import here, saved_arrays
from tests.envs.host.simulators import Counter, TorchCamera, TorchCounter


class Watching(probes.Fixed):
    """Keeps its last rollout in a state whose shapes never change."""

    rollout_length: int = 8

    def init(self, key, spec):
        shape = self.rollout_length, spec.num_envs
        obs = jax.tree.map(lambda s: jnp.zeros(shape + s.shape, s.dtype), spec.obs)
        flags = dict.fromkeys(("terminated", "truncated", "valid"), jnp.zeros(shape, bool))
        return {"spec": spec, "obs": obs, "next_obs": obs, **flags}, None

    def learn(self, state, memory, key, rollout):
        return {k: getattr(rollout, k, v) for k, v in state.items()}, None, {}


def watch(env, num_envs=2, length=8, **settings):
    sizes = dict(total_steps=length * num_envs, num_envs=num_envs, eval_every=0) | settings
    result = jrl.train(Watching(rollout_length=length), env, **sizes)
    return jax.device_get(result.policy.state), result.history[-1]


def drive(env, num_envs=2, length=8, seed=0):
    """The rollout that `watch` gives, from stepping the simulator with no training around it."""
    envs, key = HostVectorize(jrl.make(env), num_envs), np.uint32([0, seed])
    action = jnp.zeros((num_envs, *envs.action_space.shape), envs.action_space.dtype)
    (state, obs), rows = envs.reset(key), []
    for _ in range(length):
        state, step = envs.step(key, state, action)
        rows.append(step._replace(obs=obs))
        obs = step.obs
    return jax.tree.map(lambda *arrays: np.stack(arrays), *rows)._asdict()


def pairs(seen, env=0, key=None):
    obs, next_obs = (seen[k] if key is None else seen[k][key] for k in ("obs", "next_obs"))
    valid = seen["valid"][:, env]
    return list(zip(obs[valid, env, 0].tolist(), next_obs[valid, env, 0].tolist(), strict=True))


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_reset_step_is_never_learned_from(mode):
    def copying():
        return gymnasium.wrappers.TransformObservation(Counter(), np.copy, None)

    env = Counter if mode is None else SyncVectorEnv([copying] * 2, autoreset_mode=mode)
    seen, row = watch(env)
    assert pairs(seen)[:6] == [(0, 1), (1, 2), (2, 3)] * 2
    assert (row["train/return"], row["train/length"], row["train/diverged"]) == (3, 3, 0)
    assert row["train/episodes"] == 4 and not seen["terminated"].any()


def test_neighbouring_seeds_share_no_start_and_a_seed_repeats():
    starts = [set(watch(Counter, seed=seed)[0]["obs"][..., 1].ravel()) for seed in (0, 1, 0)]
    assert len(starts[0]) == 6 and not starts[0] & starts[1] and starts[0] == starts[2]


def test_action_repeat_time_limit_and_evaluation():
    seen, row = watch(Counter, action_repeat=2, eval_every=16, eval_episodes=6)
    assert pairs(seen)[:3] == [(0, 2), (2, 3), (0, 2)]
    assert (row["train/return"], row["eval/return"], row["eval/length"]) == (3, 3, 3)
    assert watch(Counter, episode_length=2)[1]["train/length"] == 2


class InJax(jrl.Env):
    action_space = jrl.Box(-3, 5, (1,))

    def reset(self, key):
        return None, jnp.zeros(2)

    def step(self, key, state, action):
        return None, jrl.Outcome(jnp.zeros(2), -1.0, True)


@pytest.mark.slow
def test_a_fused_population_is_evaluated_on_a_simulator():
    sizes = dict(num_envs=2, total_steps=32, num_seeds=2, eval_every=32, eval_episodes=2)
    result = jrl.train(PPO(hidden_sizes=(4,)), InJax, eval_env=Counter, fuse=False, **sizes)
    last = [member.history[-1] for member in result.members]
    assert [(row["train/return"], row["eval/return"]) for row in last] == [(-1, 3), (-1, 3)]


def test_diverged_physics_is_counted_and_reset():
    seen, row = watch(jrl.make(Counter, fault="nan", after=2))
    assert pairs(seen)[:3] == [(0, 1), (0, 1), (1, 2)] and row["train/diverged"] == 2
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(seen))


@pytest.mark.parametrize(
    ("fault", "apart", "message"),
    [
        ("raise", False, "raised ArithmeticError: the gears jammed"),
        pytest.param("raise", True, "the gears jammed", marks=pytest.mark.slow),
        ("die", True, "worker process of Counter died"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ERROR")
@pytest.mark.slow
def test_a_failing_simulator_leaves_a_checkpoint_that_resumes(tmp_path, fault, apart, message):
    agent = SAC(hidden_sizes=(), batch_size=4, buffer_size=100, warmup_steps=0)
    env = jrl.make(Counter, fault=fault, after=11, subprocesses=apart)
    with pytest.raises(jrl.TrainingError, match=f"{message}.*saved at step 20"):
        jrl.train(agent, env, total_steps=30, num_envs=2, eval_every=0, run_dir=tmp_path)
    assert not multiprocessing.active_children()
    with pytest.warns(UserWarning, match="simulator cannot be restored"):
        result = jrl.train(env=jrl.make(Counter, fault=fault, after=11), resume=tmp_path)
    assert result.policy.state.gradient_steps == 15
    saved = saved_arrays(tmp_path)
    obs = np.frombuffer(saved["memory/rows/obs"], np.float32).reshape(-1, 2, 2)[:15, 0]
    assert obs[8:13, 0].tolist() == [2, 0, 0, 1, 2] and obs[10, 1] != obs[0, 1]
    assert np.frombuffer(saved["memory/rows/truncated"], bool).reshape(-1, 2)[9].all()


@pytest.mark.slow
def test_ppo_learns_gymnasiums_cartpole_and_eval_reads_the_run(tmp_path):
    agent = PPO(rollout_length=32, num_epochs=6, num_minibatches=2)
    jrl.train(agent, "gymnasium/cartpole-v1", total_steps=20_000, eval_every=0, run_dir=tmp_path)
    status, out, _ = here("eval", tmp_path, "--episodes", 4)
    assert status == 0 and float(out.split()[1]) > 200


def test_discrete_observations_are_one_hot():
    seen = drive("gymnasium/FrozenLake-v1")
    assert seen["obs"].shape[2:] == (16,) and seen["obs"][0, 0, 0] == 1
    assert (seen["obs"].sum(2) == 1).all()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("gymnasium/CartPol-v1", {}, "Did you mean 'gymnasium/CartPole-v1'"),
        (gymnasium.make("CartPole-v1"), {}, "Pass a function"),
        (Counter, {"num_seeds": 2}, "num_seeds needs .* runs on the host"),
        (SyncVectorEnv([Counter]), {"num_envs": 8}, "num_envs is 8, but .* has 1"),
        (SyncVectorEnv([Counter]), {"eval_every": 8}, "uses the only"),
        ("classic/CartPole-v1", {"env_device": "tpu:7"}, "no device 'tpu:7'.*cpu:0"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message):
    with pytest.raises(jrl.UsageError, match=message):
        jrl.train(PPO(), env, **settings)


def test_dm_controls_discount_tells_truncation_from_termination():
    pytest.importorskip("dm_control")
    task = jrl.make("dm_control/cartpole-swingup", time_limit=0.03)
    seen = drive(task)
    assert seen["truncated"][:6, 0].tolist() == [0, 0, 1] * 2 and not seen["terminated"].any()
    assert set(seen["obs"]) == {"position", "velocity"} and seen["episode"].length[2, 0] == 3
    assert len(set(seen["obs"]["position"][::3, :, 0].ravel())) == 6

    envs, key = HostVectorize(task, 1), np.zeros(2, np.uint32)
    state, _ = envs.reset(key)
    envs._simulator.env.envs[0].unwrapped.env.task.get_termination = lambda physics: 0.0
    transition = envs.step(key, state, np.zeros((1, 1)))[1]
    assert transition.terminated and not transition.truncated


def test_an_evaluation_simulator_is_refused_before_anything_is_written(tmp_path):
    pytest.importorskip("envpool")
    settings = {"eval_env": "envpool/CartPole-v1", "action_repeat": 2, "run_dir": tmp_path / "run"}
    with pytest.raises(jrl.UsageError, match="repeats actions itself"):
        jrl.train(PPO(), "classic/CartPole-v1", **settings)
    assert not settings["run_dir"].exists()


def test_envpools_reset_step_is_masked():
    pytest.importorskip("envpool")
    task = jrl.make("envpool/Pendulum-v1", episode_length=3)
    seen = drive(task)
    assert seen["valid"][:, 0].tolist() == [1, 1, 1, 0] * 2
    assert seen["episode"].length[:, 0].tolist() == [1, 2, 3, 0] * 2
    assert (seen["obs"][1:] == seen["next_obs"][:-1]).all()
    starts = [set(s["obs"][::4, :, 2].ravel()) for s in (seen, drive(task, seed=1))]
    assert len(starts[0] | starts[1]) == 8


@pytest.mark.parametrize("final", [True, False])
def test_a_torch_simulator_gives_true_last_observations_or_masked_rows(final):
    pytest.importorskip("torch")
    seen, row = watch(TorchCounter(final), length=6)
    assert pairs(seen, 0, "critic") == ([(0, 1), (1, 2)] + [(2, 3)] * final) * 2
    assert seen["valid"][:, 1].all() and seen["terminated"][:, 1].tolist() == [0, 1] * 3
    assert (row["train/episodes"], row["train/diverged"]) == (5, 0)


@pytest.mark.slow
def test_ppo_learns_on_a_torch_simulator():
    pytest.importorskip("torch")
    agent = PPO(hidden_sizes=(), num_minibatches=1, learning_rate=0.05, gamma=0.0)
    result = jrl.train(agent, TorchCounter(True), total_steps=3000)
    assert result.policy({"policy": [1.0]}) > 1


@pytest.mark.slow
def test_isaac_labs_images_teacher_and_infinite_bounds(tmp_path):
    pytest.importorskip("torch")
    env, agent = (
        TorchCamera(True),
        SAC(hidden_sizes=(4,), buffer_size=8, batch_size=2, warmup_steps=2),
    )
    with pytest.raises(jrl.UsageError, match="finite bounds.*single_action_space"):
        jrl.train(agent, env, total_steps=4)
    env.single_action_space = gymnasium.spaces.Box(-1, 1, (1,))
    jrl.train(agent, env, total_steps=4, run_dir=tmp_path, report=False)
    assert set(saved_arrays(tmp_path)["memory/rows/next_obs/policy"]) == {0, 80, 160}
    with pytest.warns(UserWarning, match="episodes restart"):
        jrl.train(agent, env, total_steps=8, resume=tmp_path)
    assert jrl.load_policy(tmp_path)({"policy": np.zeros((2, 3, 1))}).shape == (1,)


@pytest.mark.slow
def test_weights_that_were_trained_on_a_teachers_view_keep_it(tmp_path):
    pytest.importorskip("torch")
    env, agent = TorchCamera(True), PPO(hidden_sizes=(), num_minibatches=1, rollout_length=2)
    with mock.patch.object(
        resolve, "_with_actor_keys", lambda config, *_: config
    ):  # as in format 1
        jrl.train(agent, env, total_steps=4, run_dir=tmp_path, report=False)
    assert jrl.train(agent, env, total_steps=4, init_from=tmp_path).policy.agent.actor_keys is None
    with pytest.warns(UserWarning, match="episodes restart"):
        assert jrl.train(agent, env, total_steps=8, resume=tmp_path).policy.agent.actor_keys is None
