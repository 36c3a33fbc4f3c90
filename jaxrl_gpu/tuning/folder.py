"""A study's directory: `study.json` holds its command, so that it continues with nothing else."""

import json
import os
from typing import NamedTuple, Self

from jaxrl_gpu.config import Config
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.storage.format.encoding import JsonObject, as_text, encode
from jaxrl_gpu.storage.format.migrations import FORMAT, check_format
from jaxrl_gpu.storage.record import trust
from jaxrl_gpu.storage.record.run_record import RunRecord
from jaxrl_gpu.storage.record.settings import changes_to
from jaxrl_gpu.support.files import AnyPath, accessing, write_atomic

_OF_TASK = "environment", "evaluation", "versions"


class Command(NamedTuple):
    """The flags that a study began with, where they were typed, and the settings that they gave."""

    args: list[str]
    cwd: str
    settings: dict[str, str]
    task: JsonObject
    """A run's record of the user's own environments, to tell when they have changed."""
    format: int = FORMAT

    @classmethod
    def of(cls, args: list[str], config: Config, record: RunRecord) -> Self:
        encoded = {name: encode(value) for name, value in vars(config).items()}
        task = {name: record.entries[name] for name in _OF_TASK}
        return cls(args, os.getcwd(), dict(as_text(encoded)), task)

    def check_unchanged(self, now: "Command") -> None:
        """A setting that a later release has added is absent here, and is not compared."""
        for name, value in self.settings.items():
            if now.settings.get(name) != value:
                raise UsageError(
                    f"{name} was {value} and is now {now.settings.get(name)}, so new trials could not "
                    "be compared with the old. Set it back in the config, or start a new study."
                )
        changes = changes_to("environment", self.task, now.task)
        changes += changes_to("evaluation", self.task, now.task)
        if changes:
            raise UsageError(
                f"The environment has changed ({'; '.join(changes)}), so new trials could not be "
                "compared with the old. Set it back, or start a new study."
            )


class StudyFolder:
    def __init__(self, path: AnyPath) -> None:
        self.directory = RunDirectory(path)
        self.path = self.directory.path
        self.database, self.table = self.path / "study.db", self.path / "trials.csv"
        self._command = self.path / "study.json"

    def holds_study(self) -> bool:
        return self._command.is_file()

    def is_own(self, command: Command) -> bool:
        return trust.is_own(self.path, [command.args, command.cwd])

    def write_command(self, command: Command) -> None:
        write_atomic(self._command, json.dumps(command._asdict(), indent=2) + "\n")
        trust.note_as_own(self.path, [command.args, command.cwd])

    def read_command(self) -> Command:
        if not self.holds_study():
            raise UsageError(f"{self.path} is not a study: it has no study.json. Check the path.")
        with accessing(self._command, "read"):
            content = self._command.read_bytes()
        try:
            stored = json.loads(content)
            version = int(stored["format"])
            args, settings = [*map(str, stored["args"])], dict(stored["settings"])
            if version < 3:
                args, stored["task"] = _upgrade_flags(args, settings), dict.fromkeys(_OF_TASK, {})
            task = {name: dict(stored["task"][name]) for name in _OF_TASK}
            command = Command(args, str(stored["cwd"]), settings, task, version)
        except (ValueError, LookupError, TypeError) as error:
            raise UsageError(f"{self._command} is damaged: {error!r}. Restore a backup.") from error
        check_format(version, self._command)
        return command


def _upgrade_flags(args: list[str], settings: dict[str, str]) -> list[str]:
    """A format 2 study's flags, with those that keep new trials comparable with its own."""
    upgraded, flag = [], ""
    for arg in args:  # it could spell `--sweep.NAME VALUE` as `--sweep NAME=VALUE ...`
        flag = arg if arg.startswith("--") else flag
        upgraded += [arg] if flag != "--sweep" else f"--sweep.{arg}".split("=") * (arg != flag)
    upgraded.append("--stagger" if settings["stagger"] == "true" else "--no-stagger")
    return upgraded + ["--agent.no-center-entropy"] * (settings["agent"] == "jaxrl_gpu.agents:SAC")
