"""Runs that earlier releases wrote. They are never written again, and must always open."""

import contextlib
import functools
import json
import shutil

import jax
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, Spec
from jaxrl_gpu.agents.distill import Carries, StudentState
from jaxrl_gpu.agents.flash_sac import FlashMemory, HeldNoise
from jaxrl_gpu.agents.parts import OffPolicyState
from jaxrl_gpu.agents.parts.on_policy import OnPolicyState
from jaxrl_gpu.agents.parts.returns import ReturnScale
from jaxrl_gpu.agents.ppo import PPOState
from jaxrl_gpu.core.curriculum import CurriculumState
from jaxrl_gpu.core.loop import Totals
from jaxrl_gpu.envs.episodes import EnvState, Episode
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.replay import Replay, Rows
from jaxrl_gpu.storage.format import migrations, names
from tests.commands import ROOT, here, rows

RUNS = sorted(path.parent for path in ROOT.glob("tests/fixtures/*/*/config.json"))
WARNINGS = {
    "format-2/nested": ["trained to read the privileged robot.privileged_wind"],
    "format-2/td3": ["trained to read the privileged robot.privileged_wind"],
    "format-2/host": ["episodes", "trained to ignore the action mask"],
}
SINCE_CHANGED = {
    "format-2/flash_sac": ["learn/q"],  # its range of values grows
    "format-2/nested": ["train/return", "learn/value_loss"],  # its progress does not go back
}


def test_every_kind_of_run_is_kept():
    kept = {f"{path.parent.name}/{path.name}" for path in RUNS}
    assert kept >= {
        f"format-1/{name}" for name in "ppo sac td3 population recurrent codes bounds".split()
    }
    assert kept >= {
        f"format-2/{name}" for name in "sac recurrent flash_sac pqn distill population".split()
    }
    assert kept >= {f"format-2/{name}" for name in "nested frames td3 host".split()}
    assert {name.partition("/")[0] for name in kept} == {
        f"format-{version}" for version in range(1, migrations.FORMAT + 1)
    }


@pytest.mark.parametrize(
    "run_dir",
    [pytest.param(run, marks=() if run.name in ("ppo",) else pytest.mark.slow) for run in RUNS],
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
@pytest.mark.filterwarnings("error::UserWarning")  # a warning would mean that a part was lost
def test_it_loads_and_resumes(run_dir, tmp_path):
    """expected.json has each member's actions, and the next row, from the release that wrote it."""
    expected = json.loads((run_dir / "expected.json").read_text())
    has_own_class = run_dir.name in ("td3", "nested")
    for member, actions in enumerate(expected["actions"]):
        policy = jrl.load_policy(run_dir, member=member, trust=has_own_class)
        found = policy.step(policy.initial_carry(), expected["obs"])[1]
        np.testing.assert_allclose(jax.device_get(found), actions, rtol=1e-4, atol=1e-5)

    loaded = jrl.load_run(run_dir, trust=has_own_class)
    assert loaded.history == rows(run_dir) and len(loaded.table()) == len(loaded.history)
    loaded.members[-1].policy.save(tmp_path / "policy")
    policy = jrl.load_policy(tmp_path / "policy", trust=has_own_class)
    np.testing.assert_array_equal(policy.step(policy.initial_carry(), expected["obs"])[1], found)

    copy, last = shutil.copytree(run_dir, tmp_path / "run"), expected["next_row"]
    with contextlib.ExitStack() as stack:
        for warning in WARNINGS.get(label := f"{run_dir.parent.name}/{run_dir.name}", ()):
            stack.enter_context(pytest.warns(UserWarning, match=warning))
        history = jrl.train(resume=copy, total_steps=last["step"]).history
    assert history[: len(rows(run_dir))] == rows(run_dir)
    # TD3 draws its random numbers in another order than in format 1, and codes are now standardised.
    if run_dir.name in ("td3", "codes"):
        last = {name: last[name] for name in ("step", "train/episodes", "train/length")}
    for name in SINCE_CHANGED.get(label, ()):
        del last[name]
    assert {name: history[-1][name] for name in last} == pytest.approx(last, rel=0.01, abs=1e-3)
    assert here("report", copy, "--no-video", "--no-paper")[0] == 0


def test_a_policy_that_was_saved_alone_loads():
    run_dir = ROOT / "tests/fixtures/format-2/population"
    expected = json.loads((run_dir / "expected.json").read_text())
    found = jrl.load_policy(run_dir / "policy")(expected["obs"])
    np.testing.assert_allclose(found, expected["actions"][-1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("cls", "stored"),
    [
        (
            PPOState,
            "spec params optimizer normalizer value_normalizer rate_factor updates obeys_mask",
        ),
        (OffPolicyState, "spec params optimizer targets normalizer gradient_steps"),
        (OnPolicyState, "spec params optimizer normalizer updates"),
        (StudentState, "spec params optimizer normalizer updates teacher"),
        (Carries, "student teacher"),
        (FlashMemory, "replay returns"),
        (HeldNoise, "noise steps_left"),
        (ReturnScale, "normalizer largest"),
        (Normalizer, "count mean variance"),
        (functools.partial(Replay, capacity=1), "rows position steps"),
        (Rows, "obs action reward next_obs terminated truncated valid"),
        (EnvState, "state episode sound head_start"),
        (Episode, "reward length metrics"),
        (CurriculumState, "values progress at_level"),
        (Totals, "updates episodes episode diverged learner"),
    ],
)
def test_stored_names_stay_as_checkpoints_have_them(cls, stored):
    """A field that is renamed in the code needs an entry in `names._RENAMED`."""
    stored = stored.split()
    assert list(names.arrays(cls(*range(len(stored))))) == stored


def test_a_built_in_state_is_migrated_inside_a_users_own():
    spec = Spec(jax.ShapeDtypeStruct((3,), np.float32), jrl.Discrete(2), 4, 1)
    inner, _ = jax.eval_shape(PPO().init, jax.random.key(0), spec)
    like = {"adam": {"count": 0}, "ppo": inner}
    upgraded = migrations.upgrade_agent({"adam/count": 1, "ppo/adam/count": 2}, 1, like)
    assert (upgraded["adam/count"], upgraded["ppo/optimizer/0/count"]) == (1, 2)
