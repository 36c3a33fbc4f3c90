"""A run directory: its lock, `config.json` and `metrics.jsonl`."""

import contextlib
import errno
import fcntl
import json
import os
from collections.abc import Iterator

from jaxrl_gpu.errors import UsageError, check_int
from jaxrl_gpu.storage.format.migrations import FORMAT, check_format, upgrade_settings
from jaxrl_gpu.storage.record.run_record import RunRecord, blamed
from jaxrl_gpu.storage.rows import RowFile
from jaxrl_gpu.support.files import absolute, accessing, why_unwritable, write_whole


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = absolute(path)
        self._record_file, self.rows = (
            self.path / "config.json",
            RowFile(self.path / "metrics.jsonl"),
        )

    def holds_run(self) -> bool:
        """Whether there is anything to lose. A start that failed leaves only its record."""
        with accessing(self.path, "read"):
            if any(self.path.glob("checkpoints/[!.]*")) or not self.rows.is_empty():
                return True
            try:
                return self._record_file.exists() and not self.read_record()
            except UsageError:  # it may be some other program's
                return True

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
        if self.holds_run():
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

    def read_record(self) -> RunRecord:
        if not os.path.isfile(self._record_file):
            raise UsageError(
                f"{self.path} is not a run directory: it has no config.json. Check the path."
            )
        with accessing(self._record_file, "read"):
            content = self._record_file.read_bytes()
        with blamed(self._record_file):
            entries = json.loads(content)
            version = check_int("format", entries.pop("format"))
        check_format(version, self._record_file)
        with blamed(self._record_file):
            record = RunRecord(upgrade_settings(entries, version), self._record_file)
            record.validate()
        return record

    def read_run_record(self) -> RunRecord:
        """`read_record`, which also refuses a folder that holds a policy alone."""
        record = self.read_record()
        record.require_run()
        return record

    def write_record(self, record: RunRecord) -> None:
        text = json.dumps({"format": FORMAT, **record.entries}, indent=2, allow_nan=False)
        write_whole(self._record_file, text + "\n")
