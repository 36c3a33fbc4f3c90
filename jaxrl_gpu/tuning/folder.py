"""A study's directory: `study.json` holds its command, so that it continues with nothing else."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxrl_gpu.config import Config
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.files import accessing, write_whole
from jaxrl_gpu.storage import records
from jaxrl_gpu.storage.migrations import FORMAT, check_format

FILE = "study.json"


class Command(NamedTuple):
    """The flags that a study began with, where they were typed, and the settings that they gave."""

    args: list[str]
    cwd: str
    settings: dict[str, str]


def command_of(args: Sequence[str], config: Config) -> Command:
    encoded = {name: records.encode(value) for name, value in vars(config).items()}
    return Command(list(args), os.getcwd(), dict(records.as_text(encoded)))


def write(folder: Path, command: Command) -> None:
    write_whole(folder / FILE, json.dumps({"format": FORMAT, **command._asdict()}, indent=2) + "\n")


def read(folder: Path) -> Command:
    if not (path := folder / FILE).is_file():
        raise UsageError(f"{folder} is not a study: it has no {FILE}. Check the path.")
    with accessing(path, "read"):
        content = path.read_bytes()
    try:
        record = json.loads(content)
        version = int(record["format"])
        command = Command([*map(str, record["args"])], str(record["cwd"]), dict(record["settings"]))
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Restore it from a backup.") from error
    check_format(version, path)
    return command


def check_unchanged(before: Command, now: Command) -> None:
    """A setting that a later release has added is absent from the earlier ones."""
    for name, value in before.settings.items():
        if now.settings.get(name) != value:
            raise UsageError(
                f"{name} was {value} and is now {now.settings.get(name)}, so new trials could not be "
                "compared with the old. Set it back in the config, or start a new study."
            )
