"""A resume is the run's record plus what was given, and runs only code that the user has chosen."""

import copy
import json
import shutil
import sys

import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import SAC
from jaxrl_gpu.envs.wrappers import ActionDelay
from jaxrl_gpu.storage.config_files import CONFIG_MODULE
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.storage.record.settings import merge
from jaxrl_gpu.training.resolve import resolve
from tests.commands import ROOT, elsewhere, here, parsed
from tests.core.test_curriculum import AGENT, SMALL, Paid

CONFIG = """\
from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

agent = PPO(hidden_sizes=(), num_minibatches=1, rollout_length=4, gamma=0.9, clip=0.3)
config = Config(
    env="classic/Pendulum-v1", agent=agent, num_envs=2, total_steps=8, eval_every=0, keep_checkpoints=4
)
"""
FLAGS = "--total-steps 16 --agent.gamma 0.5 --keep-checkpoints 50 --no-report --no-tensorboard"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    (config := tmp_path_factory.mktemp("project") / "mine.py").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        run_dir = config.parent / "runs/a"
        assert here("train", "--config", config, "--run-dir", run_dir, *FLAGS.split())[0] == 0
    return config.parent


@pytest.fixture
def project(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "project"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path / "project"


def resumed(given=""):
    return parsed("--resume", "runs/a", *given.split())


def said(config):
    return config.total_steps, config.agent.gamma, config.agent.clip, config.keep_checkpoints


@pytest.mark.parametrize(
    ("given", "edit", "expected"),
    [
        ("", ("0.3", "0.1"), (16, 0.5, 0.3, 50)),
        ("--agent ppo", ("", ""), (16, 0.5, 0.3, 50)),
        ("--config mine.py", ("", ""), (16, 0.5, 0.3, 50)),
        ("--config mine.py", ("0.3", "0.1"), (16, 0.5, 0.1, 50)),
        ("--config mine.py", ("0.9", "0.8"), (16, 0.8, 0.3, 50)),
        ("--config mine.py", ("checkpoints=4", "checkpoints=1"), (16, 0.5, 0.3, 50)),
        ("--config mine.py --agent.gamma 0.9 --keep-checkpoints 2", ("", ""), (16, 0.9, 0.3, 2)),
    ],
)
def test_a_config_that_is_given_again_undoes_no_flag(project, given, edit, expected):
    (project / "mine.py").write_text(CONFIG.replace(*edit))
    assert said(resumed(given)) == expected


@pytest.mark.slow
def test_python_follows_the_same_rule(project):
    result = jrl.train(jrl.load_config("mine.py"), resume="runs/a", total_steps=24)
    assert result.steps == 24 and said(resumed("--config mine.py")) == (24, 0.5, 0.3, 50)


def test_a_run_that_did_not_record_its_flags_keeps_what_a_config_leaves_out():
    run_dir = ROOT / "tests/fixtures/format-2/sac"
    previous = RunDirectory(run_dir).read_record()
    recorded, _ = merge({}, {}, previous, trust=False)
    agent = SAC(gamma=0.5, optimizer=recorded.agent.optimizer)
    config, _ = merge(vars(jrl.Config(env=recorded.env, agent=agent)), {}, previous, trust=False)
    assert config == recorded.replace(agent=recorded.agent.replace(gamma=0.5))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--eval-env classic/Pendulum-v1", "eval_env was None"),
        ("--eval-env-options.episode-length 5", "eval_env_options was"),
    ],
)
def test_another_evaluation_task_is_refused(project, given, message):
    assert message in here("train", "--resume", "runs/a", *given.split())[2]


class Priced(Paid):
    def __init__(self, prices, level="easy:1"):
        self.wage, self.prices, self.level = 1, np.array(prices), level

    def step(self, key, x, action):
        return x, jrl.Outcome(x, self.prices[0])


@pytest.mark.parametrize(
    ("first", "other", "message"),
    [
        (Paid(7), Paid(8), "wage from 7 to 8"),
        (Priced([1.0]), Priced([2.0]), "its code or its data"),
        (Priced([1.0]), Priced([1.0], level="hard:1"), "level from easy:1 to hard:1"),
        (ActionDelay(Paid(), 1), ActionDelay(Priced([1.0]), 1), "its class from Paid to Priced"),
    ],
)
def test_an_evaluation_object_that_has_changed_is_refused(first, other, message, tmp_path):
    config = jrl.Config(env=Paid(), eval_env=first, agent=AGENT, run_dir=tmp_path, **SMALL)
    run = resolve(config)
    run.directory.write_record(run.record)
    resolve(config.replace(eval_env=copy.deepcopy(first)), resume=True)
    with pytest.raises(jrl.UsageError, match=f"eval_env has changed.*{message}"):
        resolve(config.replace(eval_env=other), resume=True)


MODULE = """\
import pathlib
from jaxrl_gpu import Config
pathlib.Path("ran").touch()
def rule(values, progress, episodes): ...
config = Config(env="classic/Pendulum-v1", curriculum=rule)
"""


@pytest.mark.parametrize(
    ("place", "named_by", "is_own"),
    [
        ("project", "module", True),
        ("project", "config", True),
        ("elsewhere", "module", False),
        ("elsewhere", "config", False),
        ("project/runs", "config", False),
        ("project/runs/a", "module", False),
    ],
)
def test_code_from_outside_the_project_runs_only_when_trusted(project, place, named_by, is_own):
    (folder := project.parent / place).mkdir(exist_ok=True)
    name = f"rules_{place.replace('/', '_')}"
    (folder / f"{name}.py").write_text(MODULE)
    record = json.loads((file := project / "runs/a/config.json").read_text())
    module = name if named_by == "module" else CONFIG_MODULE
    record["config"]["curriculum"] = {"$import": f"{module}:rule"}
    record |= {"project": str(folder), "config_file": str(folder / f"{name}.py")}
    file.write_text(json.dumps(record))
    if not is_own:
        assert "--trust" in here("train", "--resume", "runs/a")[2]
        assert not (project / "ran").exists()
    assert resumed("" if is_own else "--trust").curriculum.__name__ == "rule"


@pytest.mark.parametrize("name", ["os:system", "optax:os.system", "tests.commands:subprocess.call"])
def test_a_record_cannot_name_a_librarys_function(project, name):
    record = json.loads((file := project / "runs/a/config.json").read_text())
    record["config"]["curriculum"] = {"$import": name}
    file.write_text(json.dumps(record))
    with pytest.raises(jrl.UsageError, match="--trust|cannot be imported"):
        jrl.train(resume="runs/a")


@pytest.mark.slow
def test_ones_own_run_resumes_from_any_folder(project, tmp_path):
    (project / "mine.py").write_text(
        f"{CONFIG}class Own(PPO): ...\nconfig = config.replace(agent=Own(**vars(agent)))"
    )
    assert elsewhere("--config", "mine.py", "--run-dir", "runs/b", "--no-report")[0] == 0
    (other := tmp_path / "other").mkdir()
    assert elsewhere("--resume", project / "runs/b", "--total-steps", 16, cwd=other)[::2] == (0, "")
