import shutil

import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.training import loggers
from tests.training.test_train import AGENT, ENV, SIZES


@pytest.mark.slow
def test_tensorboard_reads_the_rows_back_after_a_resume(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_dir = jrl.train(AGENT, ENV, run_dir=tmp_path, report=False, **SIZES).run_dir
    shutil.rmtree(run_dir / "checkpoints/1024")  # as if it had been killed before that save
    history = jrl.train(env=ENV, resume=run_dir, total_steps=1280, report=False).history
    events = reader.EventAccumulator(str(run_dir)).Reload().Scalars("train/return")
    assert [(e.step, e.value) for e in events] == [
        (r["step"], np.float32(r["train/return"])) for r in history
    ]


@pytest.mark.slow
def test_a_failing_logger_does_not_end_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(loggers.TensorBoard, "log", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="TensorBoard failed") as caught:
        result = jrl.train(AGENT, ENV, run_dir=tmp_path, report=False, **SIZES)
    assert result.steps == 1024 and len(caught) == 1


@pytest.mark.slow
def test_weights_and_biases_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    result = jrl.train(AGENT, ENV, run_dir=tmp_path, wandb="trial", report=False, **SIZES)
    wandb.teardown()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    data = log.read_bytes()
    assert b"trial" in data and b"num_minibatches" in data
    assert all(f"{row['train/return']:.6f}"[:-2].encode() in data for row in result.history)
