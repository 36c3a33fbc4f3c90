"""`jaxrl-gpu train`, which is also `python train.py`."""

from __future__ import annotations

import dataclasses
import os
import secrets
import shlex
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrl_gpu.cli.common import flags, process
from jaxrl_gpu.cli.common.cluster import Cluster, joined
from jaxrl_gpu.cli.common.display import Display, ranking_lines
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.training.progress import Monitor, score

if TYPE_CHECKING:
    from jaxrl_gpu.config import Config
    from jaxrl_gpu.training.request import Request

_HELP = """Train an agent. Start from one of these, and override any setting below:

  --config FILE_OR_NAME     a config file, or a bundled one such as ant_ppo
  --resume DIR              continue a run; --total-steps extends it
  --env NAME [--agent NAME] an environment, with the defaults of a built-in agent

--trust lets a run that you did not start here import code from outside your project as it resumes.
--env-options.NAME VALUE passes an option to the environment, as in --env-options.backend mjx.
--eval-env-options.NAME VALUE does so for evaluation alone.
--sweep.NAME VALUE ... trains each value of a float setting, as in --sweep.learning-rate 1e-3 3e-3,
or of an environment's adjustable value, as in --sweep.env.push 0 50.
--distributed joins the other processes of a Slurm job or TPU pod. Elsewhere, give each process
--coordinator HOST:PORT --num-processes N --process-id I.
With --config, the defaults shown are that config's."""


@dataclasses.dataclass(frozen=True)
class _Start:
    """The flags that say what the others override."""

    config: str | None = None
    resume: str | None = None
    agent: str | None = None
    trust: bool = False


def main(args: list[str], display: Display) -> None:
    cluster, args = flags.take(Cluster, flags.split(args))
    request = parse(args)

    from jaxrl_gpu import api
    from jaxrl_gpu.engines import devices
    from jaxrl_gpu.storage import config_files
    from jaxrl_gpu.training.resolve import launch

    process.cache_compilations()
    with joined(cluster, request.config.num_devices):
        if cluster:
            run_dir = devices.from_leader(str(request.config.run_dir))
            request = request._replace(config=request.config.replace(run_dir=run_dir))
        if cluster and not devices.is_leader():
            display.fall_silent()
            api.run(launch(request, Monitor()), process.STARTED, Monitor())
            return
        try:
            with display.showing():
                with config_files.pointing_into(request.config_file, flags.settings_in(args)):
                    launched = launch(request, display)
                result = api.run(launched, process.STARTED, display)
        except KeyboardInterrupt:
            _say_how_to_resume(display.run_dir or str(request.config.run_dir), cluster)
            raise
    last = result.history[-1] if result.history else {}
    ending = f" Evaluation return: {score(last['eval/return'])}." if "eval/return" in last else ""
    if len(result.members) > 1:
        ending = ""
        print(*ranking_lines(result.ranking), sep="\n")
    print(f"Finished {result.steps:,} steps.{ending} The run is in {result.run_dir}")


def _say_how_to_resume(run_dir: str, cluster: Cluster) -> None:
    from jaxrl_gpu.storage.directory import RunDirectory

    if not RunDirectory(run_dir).holds_run():
        return
    script = sys.argv[0].endswith("train.py")
    command = ["python", sys.argv[0]] if script else ["jaxrl-gpu", "train"]
    command += ["--resume", run_dir]
    if cluster and not cluster.coordinator:
        command.append("--distributed")
    again = " (on every machine, with its cluster flags)" if cluster.coordinator else ""
    print(f"Stopped. Continue{again} with: {shlex.join(command)}", flush=True)


def parse(args: list[str], also: Sequence[str] = ()) -> Request:
    """`also` has the flags that another command has already taken from `args`."""
    from jaxrl_gpu import Config
    from jaxrl_gpu.storage import config_files
    from jaxrl_gpu.training.request import Overrides, Request, Resume

    start, args = flags.take(_Start, args)
    options, sweep = flags.take_options(args), flags.take_sweep(args)
    eval_options = flags.take_options(args, "--eval-env-options.")
    config_file = None if start.config is None else config_files.find_config(start.config)
    said = Config(env="") if config_file is None else config_files.load_config(config_file)
    base, resumed = said, None
    if start.resume is not None:
        resumed = Resume(start.resume, vars(said) if config_file else {}, start.trust)
        base = resumed.config()
    base = _with_agent(base, start.agent, keep_settings=resumed is not None)
    with config_files.pointing_into(config_file, flags.settings_in(args)):
        config = _overridden(base, args, also)
    if config.env == "":
        raise UsageError("Say what to train: --config FILE, --env NAME or --resume DIR.")
    if _source(config.env) == _source(base.env):  # the options of another would mean nothing
        options = base.env_options | options
    if _source(config.eval_env or config.env) == _source(base.eval_env or base.env):
        eval_options = base.eval_env_options | eval_options
    if start.resume is not None and "--run-dir" in args:
        raise UsageError("--resume continues a run in place, so it takes no --run-dir.")
    label = config_file.stem if config_file else str(config.env).replace("/", "-")
    run_dir = start.resume or config.run_dir or new_run_dir(label)
    config = config.replace(env_options=options, eval_env_options=eval_options)
    config = config.replace(sweep=sweep or config.sweep, run_dir=run_dir)
    if resumed is not None:
        return Request(config, config_file, True, resumed.overrides(config))
    return Request(config, config_file, False, Overrides.between(vars(said), config))


def _source(env: object) -> str:
    return str(env).lower().partition("/")[0]


def _with_agent(base: Config, given: str | None, keep_settings: bool) -> Config:
    """With that built-in agent's defaults, unless it has that agent and is to `keep_settings`."""
    from jaxrl_gpu import agents

    if given is None:
        return base
    kind = getattr(agents, choose("agent", given, ["PPO", "SAC", "FlashSAC", "PQN", "Distill"]))
    return base if keep_settings and type(base.agent) is kind else base.replace(agent=kind())


def _overridden(base: Config, args: list[str], also: Sequence[str]) -> Config:
    """tyro is shown only what a flag can spell: paths as text, and no objects."""
    from jaxrl_gpu.agents.base import field_types
    from jaxrl_gpu.core.loop import check_settings

    check_settings(base.agent)
    if "--agent.teacher" in args and hasattr(base.agent, "teacher"):
        base = base.replace(agent=base.agent.replace(teacher=None))
    agent = flags.for_flags(base.agent, field_types(type(base.agent)))
    paths = {name: getattr(base, name) for name in ("run_dir", "init_from")}
    shown = base.replace(agent=agent, **{k: path and os.fspath(path) for k, path in paths.items()})
    types: dict[str, object] = dict.fromkeys(paths, str | None)
    shown = shown.replace(stagger=base.stagger is not False)  # as a switch
    types |= {"agent": type(agent), "num_envs": int | None, "stagger": bool}
    types |= dict.fromkeys(("env_options", "eval_env_options", "sweep", "curriculum"))
    if "--env" in args:
        shown = shown.replace(env="")
    if "--eval-env" in args:
        shown = shown.replace(eval_env=None)
    types["env"] = str if isinstance(shown.env, str) else None
    types["eval_env"] = str | None if isinstance(shown.eval_env, str | None) else None
    config = flags.override(shown, args, _HELP, also, **types)
    if not {"stagger", "no_stagger"} & flags.settings_in(args):
        config = config.replace(stagger=base.stagger)
    return config.replace(agent=base.agent.replace(**vars(config.agent)))


def new_run_dir(label: str) -> str:
    """The random ending keeps apart runs that a script starts in the same second."""
    return f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
