"""`config.json`: a run's resolved settings, shapes, versions and commits."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import jax

import jaxrl_gpu
from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.agents.distill import Teacher
from jaxrl_gpu.config import Config, checked
from jaxrl_gpu.core import population
from jaxrl_gpu.core.loop import check_settings
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.envs.adjustable import values_of
from jaxrl_gpu.envs.episodes import Episodes
from jaxrl_gpu.envs.host.base import AnyTask, HostTask
from jaxrl_gpu.envs.loading import traits_of
from jaxrl_gpu.envs.tracing.trace import PHYSICS_PRECISION
from jaxrl_gpu.errors import CannotLearn, UsageError, check_int
from jaxrl_gpu.storage import config_files
from jaxrl_gpu.storage.format import encoding
from jaxrl_gpu.storage.format.encoding import Json, JsonObject
from jaxrl_gpu.storage.format.names import BUILT_IN
from jaxrl_gpu.storage.record import git
from jaxrl_gpu.storage.record.trust import OwnProject, is_own

_LIBRARIES = "jax jaxlib flax optax orbax-checkpoint llvmlite numpy brax mujoco mujoco-mjx"


_ON_BAD_JSON = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError


def installed(packages: str) -> dict[str, str]:
    found = {}
    for name in packages.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def versions() -> dict[str, str]:
    ours = {"jaxrl-gpu": jaxrl_gpu.__version__, "python": platform.python_version()}
    return ours | installed(_LIBRARIES)


@contextlib.contextmanager
def as_damage(path: Path) -> Iterator[None]:
    """Wraps code that can fail only if the record at `path` is damaged."""
    try:
        yield
    except _ON_BAD_JSON as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise UsageError(
            f"{path} cannot be read as a run's settings: {cause}. Correct the file, or restore it "
            "from a backup."
        ) from error


class RunRecord:
    """The `entries` of the `config.json` at `path`. That named `config` has a `Config`'s fields."""

    def __init__(self, entries: JsonObject, path: Path = Path("config.json")) -> None:
        self.entries, self.config = entries, entries["config"]
        self.path, self.folder = path, path.parent

    @classmethod
    def of(
        cls,
        config: Config,
        spec: Spec,
        config_file: Path | None,
        task: AnyTask | None = None,
        eval_task: AnyTask | None = None,
    ) -> Self:
        script = Path(sys.path[0]).absolute()
        project = config_files.project_of(config_file) if config_file else script
        entries = {
            "config": {k: encoding.encode(v) for k, v in vars(config).items() if k != "run_dir"},
            "config_file": encoding.encode(config_file),
            "project": str(project),
            "git": git.versions_of(project),
            "spec": encoding.encode_spec(spec),
            "environment": _fingerprint(config.env, task),
            "evaluation": _fingerprint(config.eval_env, eval_task),
            "overridden": {},
            "overridden_known": True,
            "device": jax.local_devices()[0].device_kind,
            "physics_precision": PHYSICS_PRECISION,
            "versions": versions(),
        }
        return cls(entries)

    @classmethod
    def of_policy(cls, policy: Policy) -> Self:
        """A record with no environment. Its networks may be classes of the last config file."""
        spec, agent = policy.spec, policy.agent
        config = Config(env=None, agent=agent, num_envs=spec.num_envs, fuse=spec.fuse)
        needs_file = _names_config_file(encoding.encode(agent))
        return cls.of(config, spec, config_files.last_loaded() if needs_file else None)

    def with_entries(self, **entries: object) -> Self:
        return type(self)(self.entries | entries, self.path)

    def continuing(self, previous: Self) -> Self:
        """A resumed run lists every commit that has trained it, and keeps its config file."""
        commits = previous.entries.get("git", [])
        entries = {"git": commits + [v for v in self.entries["git"] if [v] != commits[-1:]]}
        if self.entries["config_file"] is None:  # its classes may still need that file
            entries |= {name: previous.entries[name] for name in ("config_file", "project")}
        return self.with_entries(**entries)

    @property
    def is_policy_alone(self) -> bool:
        return self.config["env"] is None

    def require_run(self) -> None:
        if self.is_policy_alone:
            raise UsageError(
                f"{self.path} names no environment, so its folder holds a policy alone. Read it with "
                "load_policy, evaluate it with --env, or start a new run from it with init_from."
            )

    def validate(self) -> None:
        """Uses every part that needs no import, so that damage shows here and not midway."""
        for part in (self.entries["project"], self.entries["config_file"] or ""):
            os.fspath(part)
        for part in ("environment", "evaluation"):
            dict(self.entries[part].get("traits", {}))
        dict(self.entries["overridden"])
        bool(self.entries["overridden_known"])
        _require_fields(Config, [*self.config, "run_dir"])
        plain = {k: v for k, v in self.config.items() if k not in ("env", "agent")}
        config = checked(Config(env=None, **plain))
        check_int("num_envs", config.num_envs)
        spec, members = self.spec, self.members
        jax.eval_shape(spec.blank_obs)
        for member in members[:: config.num_seeds]:
            population.label(member.settings)
        self.as_text()
        for name in ("env", "agent"):
            encoding.short_name(self.config[name])
        agent = self.config["agent"]
        if (built_in := BUILT_IN.get(agent["$class"])) is not None:
            _require_fields(built_in, agent.keys() - {"$class"})
            plain = {k: v for k, v in agent.items() if k != "$class" and encoding.is_data(v)}
            data = encoding.decode(plain, trust=False)
            # Networks and optimisers may be the user's own, which only trust can build.
            checkable: Any = built_in(**data | members[0].agent_settings)
            check_settings(checkable)
            # Older formats trained on more than this one does, and a teacher is not plain data.
            with contextlib.suppress(CannotLearn):
                checkable.check(spec)

    @property
    def code_references(self) -> JsonObject:
        """The entries that decide which code a resume runs."""
        return {name: self.entries[name] for name in ("config", "config_file", "project")}

    def is_own(self) -> bool:
        """Whether this user wrote this very record here, so that it names their own code."""
        return is_own(self.folder, self.code_references)

    @property
    def commits(self) -> str:
        return git.in_words(self.entries.get("git", []))

    @property
    def stepping(self) -> str:
        return str(self.entries.get("path", ""))

    @property
    def failed(self) -> bool:
        """Whether the run ended because all its members' weights or physics became non-finite."""
        return "failed_after" in self.entries

    @functools.cached_property
    def spec(self) -> Spec:
        spec = encoding.decode_spec(self.entries["spec"], self.config["num_envs"])
        return dataclasses.replace(spec, fuse=bool(self.config["fuse"]))

    @functools.cached_property
    def members(self) -> list[population.Member]:
        config = self.config
        return population.members_of(config["seed"], config["num_seeds"], config["sweep"])

    def as_text(self) -> dict[str, str]:
        """All that a reader may want to compare between runs."""
        facts = {k: self.entries.get(k, {}) for k in ("device", "physics_precision", "versions")}
        noted: JsonObject = {"stepping": self.stepping or {}, "git commit": self.commits or {}}
        return dict(encoding.as_text(self.config | noted | facts))

    def to_config(self, trust: bool | OwnProject, **given: Any) -> Config:
        """The recorded settings, except those `given`."""
        if "env" not in given:
            self.require_run()
        rest = {k: self.decode(k, trust) for k in self.config if k not in given}
        return Config(env=None).replace(**rest, **given)

    def acting_agent(self, trust: bool) -> Agent:
        """The agent for a policy, which needs neither a teacher nor a user's own optimiser."""
        agent = dict(self.config["agent"])
        teacher = agent.get("teacher")
        if isinstance(teacher, dict) and BUILT_IN.get(teacher.get("$class", "")) is Teacher:
            agent["teacher"] = None
        if "critic_hidden_sizes" in agent:  # an `ActorCritic`, whose optimiser has a default
            try:
                encoding.decode(agent.get("optimizer"), trust=False)
            except (UsageError, TypeError):
                del agent["optimizer"]
        return self.with_entries(config={"agent": agent}).decode("agent", trust)

    def decode(self, name: str, trust: bool | OwnProject) -> Any:
        """One setting. With `trust`, the run's own classes are imported: any, or that project's."""
        value = self.config[name]
        try:
            return self._rebuild(name, value, trust=False)
        except encoding.Unavailable:
            if not trust:
                raise
        recorded = self.entries["config_file"]
        folders, source = [Path.cwd(), Path(self.entries["project"])], recorded and Path(recorded)
        allowed: encoding.Trust = True
        if isinstance(trust, OwnProject):
            folders, allowed = trust.folders[::-1], trust.allows
            source = source and trust.config_file(source)
        for folder in folders:
            config_files.enter(folder)
        if recorded is not None and _names_config_file(value):
            if source is None:
                raise encoding.untrusted(recorded)
            if config_files.last_loaded() != source:
                config_files.load_config(source)
        try:
            return self._rebuild(name, value, allowed)
        except encoding.Unavailable:
            if source is None or not source.is_file():
                raise
            # A lambda or a closure cannot be imported, but the config file builds it again.
            found = getattr(config_files.load_config(source), name)
            is_same = encoding.code_in(value) <= encoding.code_in(encoding.encode(found))
            if not (is_same or trust is True):
                raise
        if name == "agent":  # flags may have overridden what the file says
            for field in value.keys() - {"$class"}:
                with contextlib.suppress(UsageError):
                    found = found.replace(**{field: encoding.decode(value[field], trust=False)})
        return found

    def _rebuild(self, name: str, value: Json, trust: encoding.Trust) -> Any:
        try:
            if name.endswith("env"):
                require_importable(value, trust)
            return encoding.decode(value, trust)
        except encoding.Unavailable as error:
            raise encoding.Unavailable(f"{self.path}: {error}") from error.__cause__
        except Exception:
            with as_damage(self.path):
                raise


def require_importable(env: object, trust: encoding.Trust) -> None:
    """Building `gymnasium/MODULE:ID` imports that module."""
    if isinstance(env, str) and ":" in env:
        if not encoding.may_import(env.partition("/")[2].rpartition(":")[0], trust):
            raise encoding.untrusted(env)


def _require_fields(cls: Any, names: Iterable[str]) -> None:
    wanted = {field.name for field in dataclasses.fields(cls)}
    for name in sorted(set(names) - wanted):
        raise ValueError(f"{cls.__name__} has no setting '{name}'")
    for name in sorted(wanted - set(names)):
        raise KeyError(name)


def _names_config_file(value: Json) -> bool:
    return f"{config_files.CONFIG_MODULE}:" in str(value)


def _fingerprint(env: object, task: AnyTask | None) -> JsonObject:
    """Tells whether an environment of the user's own, which no name describes, is still the same."""
    if task is None or env is None or isinstance(env, str):
        return {}
    if isinstance(task, HostTask):
        return {"traits": encoding.encode(task.traits)}
    values = {name: value.tolist() for name, value in values_of(task.env).items()}
    return {
        "traits": encoding.encode(values | traits_of(task.env)),
        "digest": Episodes.of(task).traced.digest(),
    }
