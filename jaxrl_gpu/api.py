"""`train`, the library's way in: a run, and then its report."""

import os
import time
from typing import Any

from jaxrl_gpu import report
from jaxrl_gpu.agents import Agent
from jaxrl_gpu.config import Config
from jaxrl_gpu.engines import devices
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.support.imports import in_notebook
from jaxrl_gpu.training import notebook, train as training
from jaxrl_gpu.training.progress import Monitor
from jaxrl_gpu.training.request import Overrides, Request, Resume
from jaxrl_gpu.training.resolve import Launch, launch
from jaxrl_gpu.training.result import Result, result_of
from jaxrl_gpu.training.session import Callback


def train(
    agent: Agent | Config | None = None,
    env: object = None,
    *,
    resume: bool | str | os.PathLike[str] = False,
    callback: Callback | None = None,
    trust: bool = False,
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
        trust: Lets a run that you did not start here import code from outside your project.
        **settings: Any field of `Config`, such as `total_steps`, `num_envs`, `seed` and `run_dir`.
    """
    started = time.monotonic()
    request = _request(agent, env, resume, trust, settings)
    if not in_notebook():
        return run(launch(request, Monitor()), started, Monitor(), callback)
    cell, how = notebook.Cell(), "Failed"
    try:
        result = run(launch(request, cell), started, cell, callback)
        how = "Finished" if result.steps >= cell.total else "Stopped"
    finally:
        cell.end(how)
    return result


def _request(
    agent: Agent | Config | None, env: object, resume: Any, trust: bool, settings: dict[str, Any]
) -> Request:
    """The agent and the environment count as a config, and the other arguments as flags."""
    said: dict[str, Any] = {}
    if agent is not None:
        said |= vars(agent) if isinstance(agent, Config) else {"agent": agent}
    if env is not None and isinstance(agent, Config):
        settings = {"env": env} | settings
    elif env is not None:
        said["env"] = env
    run_dir: Any = settings.get("run_dir", said.get("run_dir"))
    if resume and resume is not True:
        run_dir = resume
    if resume is True and run_dir is None:
        raise UsageError("resume=True needs the run_dir to continue.")
    if resume and (resume is not True or RunDirectory(run_dir).holds_run()):
        resumed = Resume(run_dir, said, trust)
        config = resumed.config(**settings | {"run_dir": run_dir})
        return Request(config, resume=True, overrides=resumed.overrides(config))
    if "env" not in said:
        raise UsageError("train needs an environment, as in train(PPO(), 'brax/ant').")
    config = (base := Config(**said)).replace(**settings)
    return Request(config, overrides=Overrides.between(vars(base), config))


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
