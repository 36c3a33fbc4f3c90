"""A run directory: its lock, `config.json` and `metrics.jsonl`."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxrl_gpu.errors import TrainingError, UsageError
from jaxrl_gpu.files import absolute, why_unwritable, write_whole

FORMAT = 1
"""The version of everything in a run directory. Every later release reads this one."""

Row = dict[str, Any]


def check_format(record: Any, path: Path) -> None:
    if record["format"] > FORMAT:
        raise UsageError(
            f"{path} has format version {record['format']}, and this release reads up to "
            f"version {FORMAT}. Upgrade jaxrl-gpu."
        )


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = absolute(path)
        self._settings, self._metrics = self.path / "config.json", self.path / "metrics.jsonl"

    def holds_run(self) -> bool:
        return os.path.exists(self._settings) or os.path.exists(self.path / "checkpoints")

    def check_writable(self, fresh: bool) -> None:
        """Raises `UsageError` unless a run could be written here. Writes nothing."""
        if cause := why_unwritable(self.path):
            raise self._unwritable(cause)
        if (self.path / ".lock").exists():
            with self.locked():
                pass
        if fresh:
            self.check_fresh()

    def check_fresh(self) -> None:
        if self.holds_run() or self._metrics.exists():
            raise UsageError(
                f"{self.path} already holds a run. Continue it with --resume (in Python: "
                "resume=True), or choose another run directory."
            )

    def _unwritable(self, cause: object) -> UsageError:
        return UsageError(
            f"The run directory {self.path} cannot be written: {cause}. Choose another."
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the directory and keeps other writers out. The lock dies with the process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("a")
        except OSError as error:
            raise self._unwritable(error.strerror) from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"{self.path} is in use by another process. Stop that one, or choose another "
                    "run directory."
                ) from None
            except OSError as error:  # some cluster file systems have no locks
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            yield

    def read_settings(self) -> dict[str, Any]:
        if not os.path.isfile(self._settings):
            raise UsageError(f"{self.path} is not a run directory: it has no config.json.")
        try:
            record = json.loads(self._settings.read_bytes())
            check_format(record, self._settings)
            missing = {"config", "spec"} - set(record)
            if missing:
                raise KeyError(*missing)
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{self._settings} cannot be read as a run's settings: {error!r}"
            ) from error
        return record

    def write_settings(self, record: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT, **record}, indent=2, allow_nan=False)
        try:
            write_whole(self._settings, text + "\n")
        except OSError as error:
            raise self._unwritable(error.strerror) from error

    def read_rows(self) -> list[Row]:
        """The whole rows. One that is being written, or that a crash tore, is left out."""
        rows = []
        with contextlib.suppress(FileNotFoundError):
            for line in self._metrics.read_bytes().split(b"\n")[:-1]:
                with contextlib.suppress(ValueError):
                    rows.append(json.loads(line))
        return rows

    def keep_rows(self, step: int) -> list[Row]:
        """Drops the rows after `step`, which a resumed run writes again, and returns the rest."""
        every = self.read_rows()
        rows = [row for row in every if row["step"] <= step]
        if every and not step:
            kept = self._metrics.rename(self.path / f"metrics-{time.time_ns()}.jsonl")
            warnings.warn(
                f"There is no checkpoint, so the run starts again. Its rows are now in {kept}.",
                stacklevel=2,
            )
        write_whole(self._metrics, _lines(rows))
        return rows

    def append_rows(self, rows: Sequence[Row]) -> None:
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(_lines(rows))
        except OSError as error:
            raise TrainingError(f"{self._metrics} cannot be written: {error.strerror}.") from error


def _lines(rows: Sequence[Row]) -> str:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)
