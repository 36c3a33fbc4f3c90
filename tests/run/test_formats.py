"""Runs that earlier releases wrote. They are never written again, and must always open."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxrl_gpu as jrl
from tests.commands import ROOT, here, rows

RUNS = sorted(path.parent for path in ROOT.glob("tests/fixtures/*/*/config.json"))


def test_every_kind_of_run_is_kept():
    kept = {f"{path.parent.name}/{path.name}" for path in RUNS}
    assert kept >= {f"format-1/{name}" for name in ("ppo", "sac", "population", "recurrent")}


@pytest.mark.parametrize("run_dir", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
@pytest.mark.filterwarnings("error::UserWarning")  # a warning would mean that a part was lost
def test_it_loads_and_resumes(run_dir, tmp_path):
    """expected.json has each member's actions, and the next row, from the release that wrote it."""
    expected = json.loads((run_dir / "expected.json").read_text())
    for member, actions in enumerate(expected["actions"]):
        policy = jrl.load_policy(run_dir, member=member)
        found = policy.step(policy.initial_carry(), np.float32(expected["obs"]))[1]
        np.testing.assert_allclose(jax.device_get(found), actions, atol=1e-5)

    copy, last = shutil.copytree(run_dir, tmp_path / "run"), expected["next_row"]
    history = jrl.train(resume=copy, total_steps=last["step"]).history
    assert history[: len(rows(run_dir))] == rows(run_dir)
    assert {name: history[-1][name] for name in last} == pytest.approx(last, rel=0.01, abs=1e-3)
    assert here("report", copy, "--no-video")[0] == 0
