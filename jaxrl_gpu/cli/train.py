"""`jaxrl-gpu train`, which is also `python train.py`."""

from __future__ import annotations

import dataclasses
import os
import secrets
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl_gpu.cli import flags, process
from jaxrl_gpu.cli.cluster import Cluster, joined
from jaxrl_gpu.cli.display import Display, ranking_lines
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.training.monitor import Monitor, score

if TYPE_CHECKING:
    from jaxrl_gpu.config import Config

_HELP = """Train an agent. Start from one of these, and override any setting below:

  --config FILE_OR_NAME     a config file, or a bundled one such as ant_ppo
  --resume DIR              continue a run; --total-steps extends it
  --env NAME [--agent NAME] an environment, with the defaults of a built-in agent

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


def main(args: list[str]) -> None:
    cluster, args = flags.take(Cluster, flags.split(args))
    config, config_file, resume = parse(args)

    from jaxrl_gpu import api, devices, project
    from jaxrl_gpu.training.launch import launch

    process.cache_compilations()
    with joined(cluster, config.num_devices):
        if cluster:
            config = config.replace(run_dir=devices.from_leader(str(config.run_dir)))
        if cluster and not devices.is_leader():
            api.run(launch(config, resume, Monitor(), config_file), process.STARTED, Monitor())
            return
        display = Display(process.STARTED)
        try:
            with display.showing():
                with project.pointing_into(config_file, flags.settings_in(args)):
                    launched = launch(config, resume, display, config_file)
                result = api.run(launched, process.STARTED, display)
        except KeyboardInterrupt:
            _say_how_to_resume(display.run_dir or str(config.run_dir), cluster)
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


def parse(args: list[str], also: Sequence[str] = ()) -> tuple[Config, Path | None, bool]:
    """The run's config, the file that it came from, and whether to resume.

    `also` has the flags that another command has already taken from `args`.
    """
    from jaxrl_gpu import project

    start, args = flags.take(_Start, args)
    options, sweep = flags.take_options(args), flags.take_sweep(args)
    eval_options = flags.take_options(args, "--eval-env-options.")
    base, config_file = _base(start)
    with project.pointing_into(config_file, flags.settings_in(args)):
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
    return config, config_file, start.resume is not None


def _source(env: object) -> str:
    return str(env).lower().partition("/")[0]


def _base(start: _Start) -> tuple[Config, Path | None]:
    from jaxrl_gpu import Config, agents, project
    from jaxrl_gpu.storage.directory import RunDirectory

    config_file = None if start.config is None else project.find_config(start.config)
    if config_file is not None:
        base = project.load_config(config_file)
    elif start.resume is not None:
        base = RunDirectory(start.resume).read_settings().to_config(trust=True)
    else:
        base = Config(env="")
    if start.agent is not None:
        name = choose("agent", start.agent, ["PPO", "SAC", "FlashSAC", "PQN", "Distill"])
        base = base.replace(agent=getattr(agents, name)())
    return base, config_file


def _overridden(base: Config, args: list[str], also: Sequence[str]) -> Config:
    """tyro is shown only what a flag can spell: paths as text, and no objects."""
    from jaxrl_gpu.agents.base import field_types
    from jaxrl_gpu.loop import check_settings

    check_settings(base.agent)
    agent = flags.for_flags(base.agent, field_types(type(base.agent)))
    paths = {name: getattr(base, name) for name in ("run_dir", "init_from")}
    shown = base.replace(agent=agent, **{k: path and os.fspath(path) for k, path in paths.items()})
    types: dict[str, object] = dict.fromkeys(paths, str | None)
    types |= {"agent": type(agent), "num_envs": int | None}
    types |= dict.fromkeys(("env_options", "eval_env_options", "sweep", "curriculum"))
    if "--env" in args:
        shown = shown.replace(env="")
    if "--eval-env" in args:
        shown = shown.replace(eval_env=None)
    types["env"] = str if isinstance(shown.env, str) else None
    types["eval_env"] = str | None if isinstance(shown.eval_env, str | None) else None
    config = flags.override(shown, args, _HELP, also, **types)
    return config.replace(agent=base.agent.replace(**vars(config.agent)))


def new_run_dir(label: str) -> str:
    """The random ending keeps apart runs that a script starts in the same second."""
    return f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
