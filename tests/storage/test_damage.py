"""Damaged files, failing disks and live runs: nothing is lost, and one message names the file."""

import errno
import json
import os
import random
import resource
import shutil
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO
from jaxrl_gpu.storage import loading
from jaxrl_gpu.storage.checkpoints import store
from jaxrl_gpu.storage.checkpoints.store import Checkpoints, Progress
from jaxrl_gpu.training.resolve import resolve
from tests import probes
from tests.commands import here, rows, weights

AGENT = PPO(hidden_sizes=(), num_minibatches=1, rollout_length=4)
ENV = jrl.make("classic/Pendulum-v1", episode_length=5)
SIZES = dict(num_envs=4, total_steps=48, eval_episodes=2, report=False, checkpoint_every=16)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return jrl.train(AGENT, ENV, run_dir=tmp_path_factory.mktemp("run"), **SIZES).run_dir


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def edit(path, old, new):
    assert old in (content := path.read_bytes())
    path.write_bytes(content.replace(old, new, 1))


def save(saves, step, score):
    saves.save({"agent": {"w": np.ones(2)}}, Progress(step, 0, score, 0, []))
    saves.wait()
    return sorted(saves.steps())


@pytest.mark.parametrize("fault", ["passing", "manifest", "arrays"])
def test_pruning_removes_only_what_is_shown_to_be_superseded(tmp_path, monkeypatch, fault):
    save(Checkpoints(tmp_path, keep=2), 1, score=5)
    save(Checkpoints(tmp_path, keep=2), 2, score=9)
    saves, best = Checkpoints(tmp_path, keep=1), tmp_path / "checkpoints/2"
    if fault == "passing":
        read = Path.read_bytes

        def stale(path):
            if path.parent == best:
                raise OSError(errno.ESTALE, "Stale file handle")
            return read(path)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", stale)
            assert save(saves, 3, None) == [1, 2, 3]
        assert save(saves, 4, None) == [2, 4]
    elif fault == "manifest":
        edit(best / "manifest.json", b"9", b"8")
        assert save(saves, 3, None) == [1, 2, 3]
    else:
        next(best.glob("arrays/agent/d/*")).write_bytes(b"")
        assert 1 in save(saves, 3, None)


def test_a_passing_error_sets_no_checkpoint_aside(run, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(store, "_checksum", fail)
    with pytest.raises(jrl.UsageError, match="48/arrays.* cannot be read: Input/output.*try again"):
        jrl.train(env=ENV, resume=run, total_steps=64)
    assert sorted(os.listdir(run / "checkpoints")) == ["16", "32", "48"]


def test_a_flipped_format_in_an_old_manifest_and_unreadable_rows_block_nothing(run):
    edit(run / "checkpoints/16/manifest.json", b'"format": 3', b'"format": 7')
    edit(run / "metrics.jsonl", b'"step": 32,', b'"step": 32;')
    broken = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)[1]
    assert "Line 2 of" in here("report", run, "--no-video", "--no-paper")[2]
    with pytest.warns(UserWarning, match="Line 2 of .*metrics.jsonl.*now in"):
        jrl.train(env=ENV, resume=run, total_steps=64)
    assert [row["step"] for row in rows(run)] == [16, 48, 64]
    assert [path.read_bytes() for path in run.glob("metrics-*")] == [broken]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("moment", ["verify", "read"])
def test_a_policy_loads_while_its_checkpoint_is_pruned(run, monkeypatch, moment):
    expected, method = jrl.load_policy(run, checkpoint=32), getattr(store.Checkpoint, moment)

    def pruning(self, *args):
        shutil.rmtree(run / "checkpoints/48", ignore_errors=True)
        return method(self, *args)

    monkeypatch.setattr(store.Checkpoint, moment, pruning)
    assert weights(jrl.load_policy(run)) == weights(expected)


def mutations(record):
    """Each entry renamed, and each replaced by values of other kinds."""
    for key, value in record.items():
        yield {**{k: v for k, v in record.items() if k != key}, f"{key}x": value}
        yield from (record | {key: other} for other in (None, "x", -1, [[]], {"x": 1}))
        if isinstance(value, dict) and key != "versions":
            yield from (record | {key: inner} for inner in mutations(value))


@pytest.mark.parametrize("share", [0.05, pytest.param(1, marks=pytest.mark.slow)])
def test_damaged_settings_give_one_message_that_names_the_file(run, share):
    damaged = list(mutations(json.loads((run / "config.json").read_text())))
    for record in random.Random(0).sample(damaged, int(share * len(damaged))):
        (run / "config.json").write_text(json.dumps(record))
        status, _, err = here("report", run, "--no-video", "--no-paper")
        if status == 0:
            try:
                jrl.load_policy(run)
                loading.load_task(run, trust=False)
                continue
            except jrl.UsageError as error:
                err = str(error)
        assert "config.json" in err and err.strip().count("\n") == 0


@contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("train --resume", "metrics.jsonl"),
        ("report --no-video", "report.html"),
        pytest.param("export", "policy.onnx", marks=pytest.mark.slow),
        pytest.param("render", "policy.mp4", marks=pytest.mark.slow),
    ],
)
def test_a_full_disk_is_named_and_changes_nothing(run, command, file):
    before = {path: path.read_bytes() for path in run.glob("*") if path.is_file()}
    with full_disk():
        status, _, err = here(*command.split(), run)
    assert status == 2 and f"{file} cannot be written" in err and "disk" in err
    assert before == {path: path.read_bytes() for path in run.glob("*") if path.is_file()}


def test_gymnasiums_module_before_an_id_is_imported_only_when_trusted(run, monkeypatch):
    monkeypatch.syspath_prepend(run)
    (run / "registering.py").touch()
    edit(run / "config.json", b"classic/Pendulum-v1", b"gymnasium/registering:Pendulum-v1")
    status, _, err = here("eval", run, "--episodes", 2)
    assert status == 2 and "--trust" in err and "registering" not in sys.modules
    assert here("eval", run, "--episodes", 2, "--trust")[0] == 0


def test_a_start_that_fails_leaves_the_directory_free_but_a_strangers_file_stays(tmp_path):
    class Typo(PPO):
        def learn(self, state, memory, key, rollout):
            return rollout.rewrd

    for resume in (False, True):
        with pytest.raises(jrl.UsageError, match="rewrd"):
            jrl.train(Typo(), ENV, run_dir=tmp_path, resume=resume, **SIZES)
    assert jrl.train(AGENT, ENV, run_dir=tmp_path, resume=True, **SIZES).steps == 48
    (other := tmp_path / "other").mkdir()
    (other / "config.json").write_text("{}")
    with pytest.raises(jrl.UsageError, match="already holds"):
        jrl.train(AGENT, ENV, run_dir=other, **SIZES)


@pytest.mark.parametrize("path", ["gs://bucket/run", Path("s3://bucket/run")])
def test_a_url_is_refused(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for attempt in (lambda: jrl.train(AGENT, ENV, run_dir=path), lambda: jrl.load_policy(path)):
        with pytest.raises(jrl.UsageError, match="is a URL"):
            attempt()
    assert not os.listdir()


class Paying(probes.Echo):
    def __init__(self, pay):
        self.pay, self.hidden = pay, [0.0]

    def step(self, key, state, action):
        return None, jrl.Outcome(action, self.pay + self.hidden[0])


@pytest.mark.parametrize("change", ["pay from 1.0 to 2.0", "its code or its data", None])
def test_a_resume_notices_a_changed_environment_object(tmp_path, change):
    config = jrl.Config(env=Paying(1.0), agent=AGENT, run_dir=tmp_path, **SIZES)
    first = resolve(config)
    first.directory.write_record(first.record)
    env = Paying(2.0 if "pay" in str(change) else 1.0)
    env.hidden[0] += "code" in str(change)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        resolve(config.replace(env=env), resume=True)
    expected = [f"The run continues in a changed environment: {change}."] if change else []
    assert [str(warning.message) for warning in caught] == expected
