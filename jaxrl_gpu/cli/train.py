"""`jaxrl-gpu train`, which is also `python train.py`."""

from __future__ import annotations

import os
import secrets
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl_gpu.cli import flags, hosts, process
from jaxrl_gpu.cli.display import Display, ranking_lines, score
from jaxrl_gpu.errors import UsageError, choose

if TYPE_CHECKING:
    from jaxrl_gpu.run.config import Config

_HELP = """Train an agent. Start from one of these, and override any setting below:

  --config FILE_OR_NAME     a config file, or a bundled one such as ant_ppo
  --resume DIR              continue a run; --total-steps extends it
  --env NAME [--agent NAME] an environment, with the defaults of a built-in agent

--env-options.NAME VALUE passes an option to the environment, as in --env-options.backend mjx.
--sweep.NAME VALUE ... trains each value of a float setting, as in --sweep.learning-rate 1e-3 3e-3.
--distributed joins the other processes of a Slurm job or TPU pod. Elsewhere, give each process
--coordinator HOST:PORT --num-processes N --process-id I.
With --config, the defaults shown are that config's."""


def main(args: list[str]) -> None:
    started, args = process.started(), flags.split(args)
    cluster = hosts.take_flags(args)
    config, config_file, resume = _parse(args)

    from jaxrl_gpu import devices
    from jaxrl_gpu.run.launch import launch

    process.cache_compilations()
    with hosts.joined(cluster, config.num_devices):
        if cluster is not None:
            config = config.replace(run_dir=devices.from_leader(str(config.run_dir)))
        if cluster is not None and not devices.is_leader():
            launch(config, started, resume, config_file=config_file)
            return
        try:
            with Display(started) as display:
                result = launch(config, started, resume, None, display, config_file)
        except KeyboardInterrupt:
            if os.path.exists(Path(str(config.run_dir)).expanduser() / "config.json"):
                script = sys.argv[0].endswith("train.py")
                command = ["python", sys.argv[0]] if script else ["jaxrl-gpu", "train"]
                command += ["--resume", display.run_dir or str(config.run_dir)]
                command += ["--distributed"] * (cluster == {})
                again = " (on every host, with its cluster flags)" if cluster else ""
                print(f"Stopped. Continue{again} with: {shlex.join(command)}", flush=True)
            raise
    returns = [row["eval/return"] for row in result.history if "eval/return" in row]
    ending = f" Evaluation return: {score(returns[-1])}." if returns else ""
    if len(result.members) > 1:
        ending = ""
        print(*ranking_lines(result.ranking), sep="\n")
    print(f"Finished {result.steps:,} steps.{ending} The run is in {result.run_dir}")


def _parse(args: list[str]) -> tuple[Config, Path | None, bool]:
    """The run's config, the file that it came from, and whether to resume."""
    from jaxrl_gpu import agents
    from jaxrl_gpu.loop import check_settings, field_types
    from jaxrl_gpu.run import project, settings
    from jaxrl_gpu.run.config import Config
    from jaxrl_gpu.run.directory import RunDirectory

    name, resume, agent = (flags.take(args, flag) for flag in ("--config", "--resume", "--agent"))
    prefix = "--env-options."
    options = {
        flag.removeprefix(prefix).replace("-", "_"): flags.literal(flags.take(args, flag) or "")
        for flag in dict.fromkeys(arg for arg in args if arg.startswith(prefix))
    }
    sweep = flags.take_sweep(args)
    config_file = None if name is None else project.find_config(name)
    if config_file is not None:
        base = project.load_config(config_file)
    elif resume is not None:
        base = settings.config_of(RunDirectory(resume).read_settings(), trust=True)
    else:
        base = Config(env="")
    if agent is not None:
        base = base.replace(agent=getattr(agents, choose("agent", agent, ["PPO", "SAC"]))())
    check_settings(base.agent)

    paths = {name: getattr(base, name) for name in ("run_dir", "init_from")}
    base = base.replace(**{name: path and os.fspath(path) for name, path in paths.items()})
    types: dict[str, Any] = dict.fromkeys(paths, str | None)
    shown = flags.for_flags(base.agent, field_types(type(base.agent)))
    types |= {"agent": type(shown), "env_options": None, "sweep": None, "num_envs": int | None}
    named = isinstance(base.env, str) or "--env" in args
    default = base.replace(env="") if named and not isinstance(base.env, str) else base
    config = flags.override(
        default.replace(agent=shown), args, _HELP, env=str if named else None, **types
    )
    config = config.replace(agent=base.agent.replace(**vars(config.agent)))
    if config.env == "":
        raise UsageError(
            "Say what to train: --config configs/ant_ppo.py, --env NAME or --resume DIR."
        )
    if str(config.env).lower().partition("/")[0] == str(base.env).lower().partition("/")[0]:
        options = base.env_options | options
    config = config.replace(env_options=options, sweep=sweep or config.sweep)
    if resume is not None and "--run-dir" in args:
        raise UsageError("--resume continues a run in place, so it takes no --run-dir.")
    label = config_file.stem if config_file else str(config.env).replace("/", "-")
    run_dir = resume or config.run_dir or _new_run_dir(label)
    return config.replace(run_dir=run_dir), config_file, resume is not None


def _new_run_dir(label: str) -> str:
    """The random ending keeps apart runs that a script starts in the same second."""
    return f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
