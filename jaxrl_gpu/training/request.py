"""What a user asks for, and the one rule for a resume: the run's record, plus what was given.

Flags and keyword arguments override a config. A run remembers which settings they did that for, so
that the same config, given again, does not undo them.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_gpu.agents import Agent
from jaxrl_gpu.config import Config
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.storage.format import encoding
from jaxrl_gpu.storage.format.encoding import JsonObject
from jaxrl_gpu.storage.record import trust

_OF_AGENT = "agent."


class Overrides(NamedTuple):
    """Entries of `config.json`.

    Attributes:
        overridden: For each setting that does not follow the run's config, what that said of it.
        overridden_known: Formats 1 and 2 did not record that. Any default may have been overridden.
    """

    overridden: JsonObject
    overridden_known: bool = True

    @classmethod
    def between(cls, said: Mapping[str, object], config: Config) -> "Overrides":
        """From the settings that a config `said`, to the `config` that is to train."""
        final = _flat(_encoded(vars(config)))
        return cls({k: v for k, v in _flat(_encoded(said)).items() if final.get(k, v) != v})


class Request(NamedTuple):
    config: Config
    config_file: Path | None = None
    resume: bool = False
    overrides: Overrides = Overrides({})


class Resume:
    """Continues the run in `run_dir`.

    Args:
        said: The settings of a config that is given again, or only its agent and its environment.
        trusted: Lets the record name code from outside the user's project.
    """

    def __init__(self, run_dir: str | Path, said: Mapping[str, Any], trusted: bool) -> None:
        directory = RunDirectory(run_dir)
        self._before = before = directory.read_record()
        before.require_run()
        self._said = {name: value for name, value in said.items() if name != "run_dir"}
        self._recorded = _flat(before.config)
        trusted = trusted or trust.is_own(directory.path, before.naming_code)
        self._trust = trusted or trust.OwnProject(directory.path)

    def config(self, **explicit: object) -> Config:
        """With those settings in place of the record's and the config's."""
        kept = self._kept()
        given = {name: value for name, value in self._said.items() if name not in kept}
        if isinstance(agent := given.get("agent"), Agent):
            given["agent"] = self._with_kept_fields(agent, kept)
        if isinstance(given.get("keep_checkpoints"), int | float):  # a config never deletes any
            given["keep_checkpoints"] = max(
                given["keep_checkpoints"], self._recorded["keep_checkpoints"]
            )
        given |= explicit
        for name in ("env", "eval_env"):
            if name in given:
                given = self._beside_built(name, given[name], kept) | given
        return self._before.to_config(self._trust, **given)

    def overrides(self, config: Config) -> Overrides:
        """For the `config` that goes on training."""
        before, said = self._before.record, _flat(_encoded(self._said))
        earlier = Overrides.between(self._before.config, config).overridden | before["overridden"]
        unsaid = {name: value for name, value in earlier.items() if name not in said}
        known = before["overridden_known"] or "total_steps" in said  # which a whole config has
        return Overrides(unsaid | Overrides.between(self._said, config).overridden, known)

    def _kept(self) -> set[str]:
        """The overridden settings, of which the config says what it did before."""
        overridden, agent = self._before.record["overridden"], self._said.get("agent")
        if not self._before.record["overridden_known"]:
            overridden = _flat(_encoded(_defaults(Config))) | overridden
            if isinstance(agent, Agent):
                defaults = _encoded(_defaults(type(agent)))
                overridden = {_OF_AGENT + k: v for k, v in defaults.items()} | overridden
        said = _flat(_encoded(self._said))
        return {name for name, value in overridden.items() if said.get(name, value) == value}

    def _with_kept_fields(self, agent: Agent, kept: set[str]) -> Agent:
        recorded = self._before.config["agent"]
        names = [name for name in vars(agent) if _OF_AGENT + name in kept and name in recorded]
        plain = [name for name in names if encoding.is_data(recorded[name])]
        return agent.replace(**{name: encoding.decode(recorded[name], False) for name in plain})

    def _beside_built(self, name: str, env: object, kept: set[str]) -> JsonObject:
        """An environment that is already built says its own options, time limit and action repeat."""
        if env is None or isinstance(env, str) or callable(env):
            return {}
        options = f"{name}_options"
        own: JsonObject = {"episode_length": None, "action_repeat": None} if name == "env" else {}
        own = {setting: None for setting in own if self._follows_env(setting, kept)}
        if self._follows_env(options, kept):
            return own | {options: {}}
        built_with = env.options if isinstance(env, Task | HostTask) else {}
        recorded = self._before.decode(options, self._before.config[options], self._trust)
        return own | {options: {k: v for k, v in recorded.items() if built_with.get(k, ...) != v}}

    def _follows_env(self, setting: str, kept: set[str]) -> bool:
        return setting not in kept or setting not in self._before.record["overridden"]


def _defaults(cls: Any) -> dict[str, object]:
    """Of a dataclass, but for a config's agent."""
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    empty: JsonObject = {
        field.name: {} for field in dataclasses.fields(cls) if field.default_factory is dict
    }
    return {k: v for k, v in defaults.items() if v is not dataclasses.MISSING} | empty


def _encoded(settings: Mapping[str, object]) -> JsonObject:
    return {name: encoding.encode(value) for name, value in settings.items() if name != "run_dir"}


def _flat(config: JsonObject) -> JsonObject:
    """With the agent's class under "agent", and each of its settings under "agent.NAME"."""
    if not isinstance(agent := config.get("agent"), dict) or "$class" not in agent:
        return config
    fields = {_OF_AGENT + name: value for name, value in agent.items() if name != "$class"}
    return config | {"agent": agent["$class"]} | fields
