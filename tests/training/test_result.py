"""What a researcher does with a run: tables, figures, videos, saved policies and trajectories."""

import base64
import dataclasses
import io
import json
import pickle
import shutil
import subprocess

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO
from jaxrl_gpu.storage.record import git
from tests import probes
from tests.commands import here, weights

AGENT = PPO(hidden_sizes=(8,), num_minibatches=2)
ENV = jrl.make("classic/Pendulum-v1", episode_length=10)
SIZES = {"total_steps": 512, "num_envs": 8, "eval_episodes": 4}
RATES = [1e-3, 1e-2, 1e38]  # the last makes its members fail


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    with pytest.warns(UserWarning, match="NaN or infinite"):
        run_dir, sweep = tmp_path_factory.mktemp("run"), {"learning_rate": RATES}
        return jrl.train(AGENT, ENV, run_dir=run_dir, seed=5, num_seeds=3, sweep=sweep, **SIZES)


def test_a_run_loads_as_it_was_returned(result):
    def plain(each):
        members = [
            dataclasses.replace(m, policy=m.policy and (m.policy.agent, weights(m.policy)))
            for m in each.members
        ]
        return dataclasses.replace(each, policy=weights(each.policy), members=members)

    assert [member.failed for member in result.members] == [False] * 6 + [True] * 3
    assert plain(jrl.load_run(result.run_dir)) == plain(result)
    assert plain(pickle.loads(pickle.dumps(result))) == plain(result)


def test_the_table_has_the_seed_and_the_swept_settings(result):
    table = result.table()
    assert list(table.columns[:3]) == ["seed", "learning_rate", "step"] and len(table) == 9 * 4
    last = table[(table.seed == 6) & (table.learning_rate == 1e-2) & (table.step == 512)]
    assert last["eval/return"].item() == result.members[4].history[-1]["eval/return"]


def test_the_plot_has_a_line_and_a_band_for_each_point_of_the_sweep(result):
    (axes,) = result.plot(label="_$x^").axes
    returns = np.array([[row["eval/return"] for row in m.history] for m in result.members[:3]])
    np.testing.assert_allclose(
        axes.lines[0].get_xydata().T, [[128, 256, 384, 512], returns.mean(0)]
    )
    band = axes.collections[0].get_paths()[0].vertices
    ends = np.unique(band[band[:, 0] == 512, 1])
    np.testing.assert_allclose(ends, stats.ttest_1samp(returns[:, -1], 0).confidence_interval())

    assert result.plot("learn/entropy", across="seconds", ax=axes) is axes.figure
    axes.figure.savefig(io.BytesIO())
    assert axes.get_legend().texts[0].get_text() == "_$x^, learning_rate=0.001"
    assert len({line.get_color() for line in axes.lines}) == len(axes.lines)
    with pytest.raises(jrl.UsageError, match="Did you mean 'eval/return'"):
        result.plot("eval/retrun")


def test_a_video_plays_in_place_and_saves(result, tmp_path):
    html = jrl.load_run(result.run_dir).video(1, member=2)._repr_html_()
    with Image.open(io.BytesIO(base64.b64decode(html.split(",")[1].rstrip('">')))) as shown:
        assert shown.is_animated and shown.size == (480, 360)
    result.video(None).save(tmp_path / "new/a.GIF")
    with Image.open(tmp_path / "new/a.GIF") as gif:
        assert gif.n_frames == 10
    with pytest.raises(jrl.UsageError, match="member 8 became NaN"):
        result.video(member=8)


def test_a_members_policy_is_saved_and_read_wherever_a_runs_is(result, tmp_path):
    path, policy = tmp_path / "my policy é", result.members[4].policy
    result.members[0].policy.save(path)
    (path / "notes.txt").write_text("mine")
    policy.save(path)
    loaded = jrl.load_policy(path)
    assert weights(loaded) == weights(policy) and loaded.agent.learning_rate == 1e-2
    assert (path / "notes.txt").exists() and not [*path.glob(".partial*")]
    assert here("eval", path, "--env", "classic/Pendulum-v1", "--episodes", 2)[0] == 0

    for command in (["eval", path], ["train", "--resume", path], ["report", path]):
        status, _, err = here(*command)
        assert status == 2 and "holds a policy alone" in err
    with pytest.raises(jrl.UsageError, match="already holds a run"):
        policy.save(result.run_dir)


def test_a_rollout_agrees_with_the_policy_and_the_physics(result):
    played = jrl.rollout(result.policy, "classic/Pendulum-v1", episodes=3)
    assert played.obs.shape == (600, 3) and played["action"].shape == (600, 1)
    np.testing.assert_allclose(played.action, result.policy(played.obs), atol=1e-5)
    angle, speed = np.arctan2(played.obs[:, 1], played.obs[:, 0]), played.obs[:, 2]
    cost = angle**2 + 0.1 * speed**2 + 0.001 * played.action[:, 0] ** 2
    np.testing.assert_allclose(played.reward, -cost, atol=1e-3)
    np.testing.assert_allclose(played.returns, -cost.reshape(3, 200).sum(1), rtol=1e-4)
    assert len(np.unique(played.obs[played.step == 0], axis=0)) == 3
    with pytest.raises(jrl.UsageError, match="observations of classic/CartPole-v1"):
        jrl.rollout(result.policy, "classic/CartPole-v1")


def counting_policy():
    agent, envs = PPO(hidden_sizes=(4,), num_minibatches=1), jrl.Vectorize(probes.Counter(3), 1)
    return jrl.init(agent, envs, jax.random.key(0), 1).policy(agent)


@pytest.mark.parametrize("terminates", [False, True])
def test_a_rollout_has_whole_episodes_and_their_true_last_observations(terminates):
    env = probes.Counter(terminate_at=3) if terminates else probes.Counter(3)
    played = jrl.rollout(counting_policy(), env, episodes=257)  # one more than are played at once
    assert played.episode.tolist() == np.repeat(range(257), 3).tolist()
    assert played.obs[:, 0].tolist() == played.step.tolist() == [0, 1, 2] * 257
    assert played.next_obs[:, 0].tolist() == [1, 2, 3] * 257
    assert played.terminated.tolist() == [False, False, terminates] * 257
    assert played.truncated.tolist() == [False, False, not terminates] * 257
    assert played.metrics["twos"].tolist() == [2] * 771


def test_a_rollout_on_the_host_leaves_out_the_steps_that_only_reset(result):
    gymnasium = pytest.importorskip("gymnasium")
    envs = gymnasium.make_vec("Pendulum-v1", 2, max_episode_steps=4)
    played = jrl.rollout(result.policy, envs, episodes=5)
    assert played.step.tolist() == [0, 1, 2, 3] * 5 and (played.reward < 0).all()
    np.testing.assert_array_equal(played.obs[played.step > 0], played.next_obs[played.step < 3])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_run_records_the_commits_of_its_project(tmp_path, monkeypatch):
    def run_git(*args):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *args]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    monkeypatch.syspath_prepend(tmp_path)  # as for a script there
    assert git.versions_of(tmp_path) == []
    (tmp_path / "task.py").write_text("speed = 1")
    run_git("init", "-q"), run_git("add", "."), run_git("commit", "-qm", "Start")
    clean = {"commit": run_git("rev-parse", "HEAD"), "changed": False}

    def recorded(steps):
        sizes = SIZES | {"total_steps": steps, "eval_every": 0}
        jrl.train(AGENT, ENV, run_dir=tmp_path / "run", resume=True, report=False, **sizes)
        return json.loads((tmp_path / "run/config.json").read_text())["git"]

    assert recorded(128) == recorded(128) == [clean]  # the run's own files are no change
    (tmp_path / "task.py").write_text("speed = 2")
    assert recorded(128) == [clean, clean | {"changed": True}]
    run_git("checkout", "task.py")
    (tmp_path / "new.py").touch()
    assert git.versions_of(tmp_path) == [clean | {"changed": True}]
