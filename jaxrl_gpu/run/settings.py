"""What `config.json` records, and which settings a resumed run may change."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import platform
import sys
from pathlib import Path
from typing import Any

import jax

import jaxrl_gpu
from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.agents.base import is_float_field
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.envs.registry import make
from jaxrl_gpu.envs.trace import PHYSICS_PRECISION
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.run import population, project, records
from jaxrl_gpu.run.config import Config

Record = dict[str, Any]

_LIBRARIES = "jax jaxlib flax optax orbax-checkpoint llvmlite numpy brax mujoco mujoco-mjx"
_FIXED = ("env", "env_options", "episode_length", "action_repeat", "num_envs", "seed", "num_seeds")
"""With the agent's settings other than floats, these cannot change in a resumed run."""


def make_task(config: Config) -> Task | HostTask:
    settings = {"episode_length": config.episode_length, "action_repeat": config.action_repeat}
    settings["fuse"] = None if config.fuse else False
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    return make(config.env, **config.env_options | given)


def describe_task(config: Config, task: Task | HostTask) -> Config:
    """`config` with the environment spelled as the data that builds it again."""
    built = task.num_envs if isinstance(task, HostTask) else None
    return config.replace(
        num_envs=config.num_envs or built or (8 if isinstance(task, HostTask) else 1024),
        eval_every=0 if built and config.eval_every is None else config.eval_every,
        env=task.source,
        env_options=dict(task.options),
        episode_length=task.episode_length,
        action_repeat=task.action_repeat,
        fuse=task.fuse,
    )


def installed(packages: str) -> dict[str, str]:
    found = {}
    for name in packages.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def versions() -> dict[str, str]:
    ours = {"jaxrl-gpu": jaxrl_gpu.__version__, "python": platform.python_version()}
    return ours | installed(_LIBRARIES)


def record(config: Config, spec: Spec, config_file: Path | None) -> Record:
    names = [field.name for field in dataclasses.fields(config) if field.name != "run_dir"]
    return {
        "config": {name: records.encode(getattr(config, name)) for name in names},
        "config_file": records.encode(config_file),
        "project": str(
            project.project_of(config_file) if config_file else Path(sys.path[0]).absolute()
        ),
        "spec": {
            "obs": records.encode_shapes(spec.obs),
            "action_space": records.encode_space(spec.action_space),
            "num_updates": spec.num_updates,
        },
        "device": jax.local_devices()[0].device_kind,
        "physics_precision": PHYSICS_PRECISION,
        "versions": versions(),
    }


def spec_of(saved: Record) -> Spec:
    spec = saved["spec"]
    obs, space = records.decode_shapes(spec["obs"]), records.decode_space(spec["action_space"])
    return Spec(obs, space, saved["config"]["num_envs"], spec["num_updates"])


def members_of(saved: Record) -> list[population.Member]:
    config = saved["config"]
    return population.members_of(config["seed"], config["num_seeds"], config["sweep"])


def decode(saved: Record, name: str, trust: bool) -> Any:
    """One setting of a saved run. With `trust`, the run's own classes are imported."""
    value = saved["config"][name]
    try:
        return records.decode(value, trust=False)
    except UsageError:
        if not trust:
            raise
    for folder in (Path.cwd(), Path(saved["project"])):
        project.enter(folder)
    source, loaded = saved["config_file"], sys.modules.get(project.CONFIG_MODULE)
    if f"{project.CONFIG_MODULE}:" in str(value) and getattr(loaded, "__file__", 0) != source:
        project.load_config(Path(source))
    try:
        return records.decode(value, trust)
    except UsageError:
        if source is None or not Path(source).is_file():
            raise
    # A lambda or a closure has no import path, but the config file builds it again.
    found = getattr(project.load_config(Path(source)), name)
    for field, setting in value.items() if name == "agent" else ():
        with contextlib.suppress(UsageError):
            found = (
                found
                if field == "$class"
                else found.replace(**{field: records.decode(setting, False)})
            )
    return found


def config_of(saved: Record, trust: bool, **given: Any) -> Config:
    """The saved settings, but for those `given`."""
    if "env" in given:
        given = {"env_options": {}, "episode_length": None, "action_repeat": None} | given
    rest = {name: decode(saved, name, trust) for name in saved["config"] if name not in given}
    return Config(env=None).replace(**rest, **given)


def check_resumable(saved: Record, now: Record, agent: Agent) -> None:
    """Refuses, by name, a changed setting that the saved state depends on."""
    floats = {field.name for field in dataclasses.fields(agent) if is_float_field(field)}  # type: ignore[arg-type]

    def fixed(record: Record) -> Record:
        config = record["config"]
        own = {f"agent.{k}": v for k, v in config["agent"].items() if k not in floats}
        return {
            "agent": own.pop("agent.$class"),
            **{k: config[k] for k in _FIXED if k in config},
            "sweep": [[name, values] for name, values in config["sweep"].items()],  # in order
            "The observation": record["spec"]["obs"],
            "The action space": record["spec"]["action_space"],
            **own,
        }

    # A setting that a later release added is absent from the saved ones.
    current = fixed(now)
    for name, before in fixed(saved).items():
        if _unplaced(before) != _unplaced(current.get(name)):
            raise UsageError(
                f"{name} was {before!r} and is now {current.get(name)!r}, which a resumed run "
                "cannot change. Set it back, or start a new run with init_from."
            )


def changes(saved: Record, now: Record) -> list[str]:
    """The settings that differ, in words."""
    before, after = (
        record["config"]
        | {f"agent.{k}": v for k, v in record["config"]["agent"].items()}
        | {"agent": 0}
        for record in (saved, now)
    )
    return [
        f"{k} from {v} to {after[k]}"
        for k, v in before.items()
        if _unplaced(v) != _unplaced(after.get(k, v))
    ]


def _unplaced(value: Any) -> Any:
    """A record with classes by name alone: a script's are in `__main__` only when it is run."""
    if isinstance(value, dict):
        return {key: _unplaced(item) for key, item in value.items() if key != "subprocesses"}
    return value.rpartition(":")[2] if isinstance(value, str) else value
