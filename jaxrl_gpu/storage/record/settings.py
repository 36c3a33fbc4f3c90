"""The one rule for settings: a config, then overrides; and for a resume, the run's record first.

Flags and keyword arguments override a config. A run records which settings they changed, so that
resuming with the same config does not undo them. Some settings cannot change at all.
"""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Literal

from jaxrl_gpu.agents.base import Agent, float_fields
from jaxrl_gpu.config import Config
from jaxrl_gpu.envs.host.base import AnyTask
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.storage.format import encoding
from jaxrl_gpu.storage.format.encoding import Json, JsonObject
from jaxrl_gpu.storage.record.run_record import RunRecord
from jaxrl_gpu.storage.record.trust import OwnProject

_OF_TASKS = "env", "env_options", "episode_length", "action_repeat", "eval_env", "eval_env_options"
_FIXED = *_OF_TASKS, "num_envs", "seed", "num_seeds"
"""A resumed run cannot change these, nor any hyperparameter that is not a float."""
_NAMING_CODE = "agent", "$class", "$import", "$opaque"


Settings = Mapping[str, Any]
"""Some or all of the fields of a `Config`, by name."""

_OF_AGENT = "agent."


def merge(
    given: Settings, overrides: Settings, previous: RunRecord | None, trust: bool
) -> tuple[Config, JsonObject]:
    """The config to train, and two entries for its record.

    "overridden" has the config's own value of each setting that does not follow it.
    "overridden_known" is false for runs of formats 1 and 2, in which any default may be overridden.

    Args:
        given: The settings of a config, or only its agent and its environment.
        previous: The record of the run to resume, which supplies the rest.
        trust: Let that record import code from outside the user's project.
    """
    if previous is None:
        base = Config(env=None).replace(**given)
        config = base.replace(**overrides)
        return config, {"overridden": _overridden(vars(base), config), "overridden_known": True}

    config = _resumed(given, overrides, previous, trust)
    earlier = _overridden(previous.config, config) | previous.entries["overridden"]
    not_given = {name: value for name, value in earlier.items() if name not in _flat(given)}
    is_whole_config = "total_steps" in given
    return config, {
        "overridden": not_given | _overridden(given, config),
        "overridden_known": previous.entries["overridden_known"] or is_whole_config,
    }


def _overridden(given: Settings, config: Config) -> JsonObject:
    final = _flat(vars(config))
    return {name: value for name, value in _flat(given).items() if final.get(name, value) != value}


def _resumed(given: Settings, overrides: Settings, previous: RunRecord, trust: bool) -> Config:
    allowed = trust or previous.is_own() or OwnProject(previous.folder)
    kept = _still_overridden(given, previous)
    settings = {name: value for name, value in given.items() if name not in kept}
    if isinstance(agent := settings.get("agent"), Agent):
        recorded = previous.config["agent"]
        names = [name for name in vars(agent) if _OF_AGENT + name in kept and name in recorded]
        plain = {name: recorded[name] for name in names if encoding.is_data(recorded[name])}
        settings["agent"] = agent.replace(**encoding.decode(plain, trust=False))
    if isinstance(keep := settings.get("keep_checkpoints"), int | float):
        settings["keep_checkpoints"] = max(keep, previous.config["keep_checkpoints"])
    settings |= overrides

    # An environment that is already built brings its own options, time limit and action repeat.
    by_flags = kept & previous.entries["overridden"].keys()
    for name in ("env", "eval_env"):
        env, options = settings.get(name), f"{name}_options"
        if env is None or isinstance(env, str) or callable(env):
            continue
        if name == "env":
            settings = dict.fromkeys({"episode_length", "action_repeat"} - by_flags) | settings
        built_with = env.options if isinstance(env, AnyTask) else {}
        flagged = previous.decode(options, allowed) if options in by_flags else {}
        lacking = {k: v for k, v in flagged.items() if built_with.get(k, ...) != v}
        settings.setdefault(options, lacking)
    return previous.to_config(allowed, **settings)


def _still_overridden(given: Settings, previous: RunRecord) -> set[str]:
    """The overridden settings whose value in the config has not been edited since."""
    overridden = previous.entries["overridden"]
    if not previous.entries["overridden_known"]:
        overridden = _flat(_defaults(Config)) | overridden
        if isinstance(agent := given.get("agent"), Agent):
            defaults = _flat(_defaults(type(agent)))
            overridden = {_OF_AGENT + name: value for name, value in defaults.items()} | overridden
    now = _flat(given)
    return {name for name, value in overridden.items() if now.get(name, value) == value}


def _defaults(cls: Any) -> dict[str, object]:
    """A dataclass's defaults, except a config's agent."""
    fields = dataclasses.fields(cls)
    plain = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
    return plain | {f.name: {} for f in fields if f.default_factory is dict}


def _flat(settings: Settings) -> JsonObject:
    """As JSON, with the agent's class under "agent", and its hyperparameters under "agent.NAME"."""
    flat = {name: encoding.encode(value) for name, value in settings.items() if name != "run_dir"}
    if not isinstance(agent := flat.get("agent"), dict) or "$class" not in agent:
        return flat
    fields = {_OF_AGENT + name: value for name, value in agent.items() if name != "$class"}
    return flat | {"agent": agent["$class"]} | fields


def check_resumable(before: RunRecord, now: RunRecord, agent: Agent) -> None:
    """Refuses, by name, a changed setting that the saved state depends on."""
    floats = float_fields(agent)
    current = _fixed(now, floats)
    # A setting that a later release added is absent from the saved ones.
    for name, value in _fixed(before, floats).items():
        if not _agrees(value, current.get(name), name):
            raise UsageError(
                f"{name} was {value!r} and is now {current.get(name)!r}, which a resumed run "
                f"cannot change. Set it back as in {before.path}, or start a new run with init_from."
            )
    if changed := "; ".join(changes_to("evaluation", before.entries, now.entries)):
        raise UsageError(
            f"eval_env has changed ({changed}), so its returns could not be compared with the "
            "earlier ones. Set it back, or start a new run with init_from."
        )
    before.spec.check_actions(now.spec.action_space, now.spec.actuators, "the environment")
    if changed := "; ".join(changes_to("environment", before.entries, now.entries)):
        warnings.warn(f"The run continues in a changed environment: {changed}.", stacklevel=2)


def changes_to(
    part: Literal["environment", "evaluation"], before: JsonObject, now: JsonObject
) -> list[str]:
    """How a user's own environment, for training or for evaluation, differs between two records."""
    then, here = before[part], now[part]
    if named := _differences(then.get("traits", {}), here.get("traits", {})):
        return named
    # Other versions of the libraries trace the same code into other operations.
    comparable = before.get("versions") == now["versions"]
    digests = {each.get("digest") for each in (then, here)} - {None}
    return ["its code or its data"] if comparable and len(digests) > 1 else []


def _differences(before: JsonObject, now: JsonObject) -> list[str]:
    changed = [name for name in before if name in now and not _agrees(before[name], now[name])]
    return [f"{name} from {before[name]} to {now[name]}" for name in changed]


def _fixed(record: RunRecord, floats: list[str]) -> JsonObject:
    config, spec = record.config, record.entries["spec"]
    agent = {f"agent.{k}": value for k, value in config["agent"].items() if k not in floats}
    return {
        "agent": agent.pop("agent.$class"),
        **{name: config[name] for name in _FIXED},
        "sweep": [[name, values] for name, values in config["sweep"].items()],  # in order
        "The observation": spec["obs"],
        "The action space": spec["action_space"],
        **agent,
    }


def _agrees(before: Json, now: Json, key: str = "") -> bool:
    """Whether two records, each an entry under that `key`, may stand for the same thing."""
    if key in _NAMING_CODE and isinstance(before, str) and isinstance(now, str):
        # Classes count by name alone: a script's are in `__main__` only when it is run.
        return before.rpartition(":")[2] == now.rpartition(":")[2]
    if not (isinstance(before, dict) and isinstance(now, dict)):
        return before == now
    if before.get("$opaque") == "functools:partial":  # as format 1 recorded any of them
        return "$partial" in now or before == now
    # A class may have gained a field since.
    names = (before.keys() | (set() if "$class" in before else now.keys())) - {"subprocesses"}
    return all(k in before and k in now and _agrees(before[k], now[k], k) for k in names)
