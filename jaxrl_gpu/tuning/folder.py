"""A study's directory: `study.json` holds its command, so that it continues with nothing else."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxrl_gpu.config import Config
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.storage.format import encoding
from jaxrl_gpu.storage.format.encoding import JsonObject
from jaxrl_gpu.storage.format.migrations import FORMAT, check_format
from jaxrl_gpu.storage.record import resuming
from jaxrl_gpu.storage.record.run_record import RunRecord
from jaxrl_gpu.support.files import accessing, write_whole

FILE = "study.json"
_OF_TASK = "environment", "evaluation", "versions"


class Command(NamedTuple):
    """The flags that a study began with, where they were typed, and the settings that they gave.

    Attributes:
        task: What a run records of environments of the user's own, to tell when they have changed.
    """

    args: list[str]
    cwd: str
    settings: dict[str, str]
    task: JsonObject
    format: int = FORMAT


def command_of(args: Sequence[str], config: Config, run: RunRecord) -> Command:
    encoded = {name: encoding.encode(value) for name, value in vars(config).items()}
    task = {name: run.record[name] for name in _OF_TASK}
    return Command(list(args), os.getcwd(), dict(encoding.as_text(encoded)), task)


def write(folder: Path, command: Command) -> None:
    write_whole(folder / FILE, json.dumps(command._asdict(), indent=2) + "\n")


def read(folder: Path) -> Command:
    if not (path := folder / FILE).is_file():
        raise UsageError(f"{folder} is not a study: it has no {FILE}. Check the path.")
    with accessing(path, "read"):
        content = path.read_bytes()
    try:
        record = json.loads(content)
        version = int(record["format"])
        args, settings = [*map(str, record["args"])], dict(record["settings"])
        if version < 3:
            args, record["task"] = args + _older_defaults(settings), dict.fromkeys(_OF_TASK, {})
        task = {name: dict(record["task"][name]) for name in _OF_TASK}
        command = Command(args, str(record["cwd"]), settings, task, version)
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Restore it from a backup.") from error
    check_format(version, path)
    return command


def _older_defaults(settings: dict[str, str]) -> list[str]:
    """Flags that keep new trials comparable with those of format 2."""
    flags = ["--stagger" if settings["stagger"] == "true" else "--no-stagger"]
    return flags + ["--agent.no-center-entropy"] * (settings["agent"] == "jaxrl_gpu.agents:SAC")


def check_unchanged(before: Command, now: Command) -> None:
    """A setting that a later release has added is absent from the earlier ones."""
    for name, value in before.settings.items():
        if now.settings.get(name) != value:
            raise UsageError(
                f"{name} was {value} and is now {now.settings.get(name)}, so new trials could not be "
                "compared with the old. Set it back in the config, or start a new study."
            )
    changes = resuming.changes_to("environment", before.task, now.task)
    changes += resuming.changes_to("evaluation", before.task, now.task)
    if changes:
        raise UsageError(
            f"The environment has changed ({'; '.join(changes)}), so new trials could not be "
            "compared with the old. Set it back, or start a new study."
        )
