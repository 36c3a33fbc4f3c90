"""`train`, the library's way in: a run, and then its report."""

import os
import time
from typing import Any

from jaxrl_gpu import devices, report
from jaxrl_gpu.agents import Agent
from jaxrl_gpu.config import Config
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.report import notebook
from jaxrl_gpu.result import Result, result_of
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.training import train as training
from jaxrl_gpu.training.launch import Launch, launch
from jaxrl_gpu.training.monitor import Monitor
from jaxrl_gpu.training.session import Callback


def train(
    agent: Agent | Config | None = None,
    env: object = None,
    *,
    resume: bool | str | os.PathLike[str] = False,
    callback: Callback | None = None,
    **settings: object,
) -> Result:
    """Trains `agent` on `env`, or trains as a `Config` says.

    In a notebook it shows its progress and a live curve, and an interrupt returns the result so far.

    Args:
        agent: An agent such as `PPO()`, or a whole `Config`.
        env: Anything that `make` takes or returns.
        resume: True continues the run in `run_dir`, or starts it if there is none yet. A path
            continues the run there. What is not given again comes from the run's settings.
        callback: Called as `callback(row, policy)` with each row of metrics. If it returns True,
            the run saves and stops.
        **settings: Any field of `Config`, such as `total_steps`, `num_envs`, `seed` and `run_dir`.
    """
    started = time.monotonic()
    given: dict[str, Any] = {}
    if agent is not None:
        given |= vars(agent) if isinstance(agent, Config) else {"agent": agent}
    if env is not None:
        given["env"] = env
    given |= settings
    if resume and resume is not True:
        given["run_dir"] = resume
    elif resume and given.get("run_dir") is None:
        raise UsageError("resume=True needs the run_dir to continue.")
    elif resume:
        resume = RunDirectory(given["run_dir"]).holds_run()

    if resume:
        config = RunDirectory(given["run_dir"]).read_settings().to_config(trust=True, **given)
    elif "env" in given:
        config = Config(env=None).replace(**given)
    else:
        raise UsageError("train needs an environment, as in train(PPO(), 'brax/ant').")
    if not notebook.is_open():
        return run(launch(config, bool(resume), Monitor(), None), started, Monitor(), callback)
    cell, how = notebook.Cell(), "Failed"
    try:
        result = run(launch(config, bool(resume), cell, None), started, cell, callback)
        how = "Finished" if result.steps >= cell.total else "Stopped"
    finally:
        cell.end(how)
    return result


def run(
    launched: Launch, started: float, monitor: Monitor, callback: Callback | None = None
) -> Result:
    ending = training.train(launched, started, callback, monitor)
    run_dir = launched.directory.path if launched.directory else None
    result = result_of(ending, run_dir, launched.engine.eval_task)
    if result.run_dir and launched.engine.config.report and devices.is_leader():
        monitor.stage("Writing the report")
        report.write_final_report(result.run_dir, result.policy, launched.engine.eval_task)
    return result
