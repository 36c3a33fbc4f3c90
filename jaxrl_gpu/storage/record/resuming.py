"""Which settings a resumed run may change, and which changes get a warning."""

import warnings
from typing import Literal

from jaxrl_gpu.agents import Agent
from jaxrl_gpu.agents.base import float_fields
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.storage.format.encoding import Json, JsonObject
from jaxrl_gpu.storage.record.run_record import RunRecord

_FIXED = (
    *("env", "env_options", "episode_length", "action_repeat", "eval_env", "eval_env_options"),
    *("num_envs", "seed", "num_seeds"),
)
"""A resumed run cannot change these, nor any hyperparameter that is not a float."""
_NAMING_CODE = "agent", "$class", "$import", "$opaque"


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
