import os
import socket
import subprocess
import sys
import time

import jax
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import SAC
from jaxrl_gpu.engines.compiled import CompiledEngine
from tests import probes
from tests.commands import ROOT, TINY, elsewhere, here, rows, saved_arrays, spawn, untimed, wait_for


@pytest.mark.slow
def test_on_four_devices():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/engines/on_four_devices.py",
    ]
    done = subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_the_flag_makes_virtual_devices(tmp_path):
    status, out, err = elsewhere(
        *TINY, "--total-steps", 128, "--num-devices", 2, "--run-dir", tmp_path, "--eval-every", 0
    )
    assert (status, err) == (0, "") and "over 2 devices" in out


def cluster(*args):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return [
        spawn(*args, "--coordinator", address, "--num-processes", 2, "--process-id", k)
        for k in (0, 1)
    ]


def finish(processes):
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


@pytest.mark.slow
def test_two_hosts_train_fail_together_and_resume(tmp_path):
    args = *TINY, "--total-steps", 6400, "--checkpoint-every", 1280, "--no-report", "--run-dir"
    statuses, outputs = finish(cluster(*args, tmp_path / "whole"))
    assert statuses == [0, 0], outputs
    assert "over 2 devices" in outputs[0][0] and "steps" not in outputs[1][0]

    parts = tmp_path / "parts"
    processes = cluster(*args, parts)
    wait_for(lambda: (parts / "checkpoints/1280").exists(), processes[0])
    processes[1].kill()
    killed = time.monotonic()
    statuses, outputs = finish(processes)
    assert statuses[0] != 0 and time.monotonic() - killed < 150, outputs

    statuses, outputs = finish(cluster("--resume", parts))
    assert statuses == [0, 0], outputs
    assert saved_arrays(parts) == saved_arrays(tmp_path / "whole")
    assert untimed(rows(parts)) == untimed(rows(tmp_path / "whole"))


@pytest.mark.slow
def test_two_hosts_train_on_mujoco_and_resume(tmp_path):
    sizes = *TINY[2:], "--agent.rollout-length", 8, "--no-report", "--run-dir", tmp_path
    for args, steps in ((("--config", "pup_ppo", *sizes), 128), (("--resume", tmp_path), 256)):
        statuses, outputs = finish(cluster(*args, "--total-steps", steps))
        assert statuses == [0, 0], outputs
        assert "fused kernel on the CPU, over 2 devices" in outputs[0][0]
    assert "from step 128" in outputs[0][0]
    assert sum(row["train/episodes"] for row in rows(tmp_path)) >= 8 * 32 // 10 - 8
    assert [row["step"] for row in rows(tmp_path)] == [64, 128, 192, 256]


def test_half_of_the_cluster_flags_is_refused():
    status, _, err = here("train", *TINY, "--num-processes", 2)
    assert status == 2 and "--coordinator HOST:PORT" in err


def test_running_out_of_memory_names_the_setting(monkeypatch):
    def start(self, step, stage):
        return jax.numpy.zeros(2**50).block_until_ready()

    monkeypatch.setattr(CompiledEngine, "start", start)
    with pytest.raises(jrl.TrainingError, match="ran out of memory.*Lower num_envs.*or num_seeds"):
        jrl.train(SAC(buffer_size=100), probes.batch(probes.Aim(), 1).env, num_envs=4, num_seeds=2)


def test_doctor_reports_and_finds_a_gpu_that_jax_does_not_see(tmp_path, monkeypatch):
    status, out, _ = here("doctor")
    assert status == 0 and f"jax {jax.__version__}" in out and "vector width of" in out
    if jax.default_backend() == "cpu":
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA RTX 4090\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        status, _, err = here("doctor")
        assert status == 1 and "RTX 4090. Install the 'cuda' extra" in err


@pytest.mark.slow
def test_two_hosts_resume_from_one_checkpoint_or_stop_with_one_message(tmp_path):
    flags = "--total-steps", 256, "--checkpoint-every", 128, "--eval-every", 0, "--no-report"
    assert here("train", *TINY, *flags, "--run-dir", tmp_path)[0] == 0
    (tmp_path / "checkpoints/256/manifest.json").write_text("{")
    statuses, outputs = finish(cluster("--resume", tmp_path))
    assert statuses == [0, 0] and "from step 128" in outputs[0][0], outputs

    for manifest in tmp_path.glob("checkpoints/*/manifest.json"):
        manifest.write_text("{")
    statuses, outputs = finish(cluster("--resume", tmp_path))
    first, second = ([line for line in err.splitlines() if "Error" in line] for _, err in outputs)
    assert statuses == [2, 2] and first == second and "No intact one is left" in first[0]
