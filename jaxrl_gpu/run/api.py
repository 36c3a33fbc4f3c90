"""`train`, the library's way in."""

from __future__ import annotations

import os
import time
from typing import Any

from jaxrl_gpu.agents import Agent
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.run.config import Config
from jaxrl_gpu.run.directory import RunDirectory
from jaxrl_gpu.run.launch import launch
from jaxrl_gpu.run.result import Result
from jaxrl_gpu.run.session import Callback
from jaxrl_gpu.run.settings import config_of


def train(
    agent: Agent | Config | None = None,
    env: Any = None,
    *,
    resume: bool | str | os.PathLike[str] = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Result:
    """Trains `agent` on `env`, or trains as a `Config` says.

    Args:
        env: Anything that `make` takes or returns.
        resume: True continues the run in `run_dir`, or starts it if there is none yet. A path
            continues the run there. What is not given again comes from the run's settings.
        callback: Called as `callback(row, policy)` with each row of metrics. If it returns True,
            the run saves and stops.
        **settings: Any field of `Config`, such as `total_steps`, `num_envs`, `seed` and `run_dir`.
    """
    started = time.monotonic()
    given: dict[str, Any] = {} if agent is None else {"agent": agent}
    given = dict(vars(agent)) if isinstance(agent, Config) else given
    given |= settings if env is None else {"env": env, **settings}
    if resume and resume is not True:
        given["run_dir"] = resume
    elif resume and given.get("run_dir") is None:
        raise UsageError("resume=True needs the run_dir to continue.")
    elif resume:
        resume = RunDirectory(given["run_dir"]).holds_run()

    if resume:
        config = config_of(RunDirectory(given["run_dir"]).read_settings(), trust=True, **given)
    elif "env" in given:
        config = Config(env=None).replace(**given)
    else:
        raise UsageError("train needs an environment, as in train(PPO(), 'brax/ant').")
    return launch(config, started, bool(resume), callback)
