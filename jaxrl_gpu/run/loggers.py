"""Copies of the metrics for other tools. A logger that fails is dropped, and the run goes on."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxrl_gpu.run.directory import Row


class TensorBoard:
    """Writes events as they come, so a failure shows at once and a crash loses none."""

    def __init__(self, run_dir: Path, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2

        self._events = event_pb2
        self._writer = EventsWriter(str(run_dir / "events"), f".{os.getpid()}.{time.time_ns()}")
        # Tells TensorBoard to forget what an earlier process logged past the checkpoint.
        self._write(step + 1, session_log={"status": event_pb2.SessionLog.START})

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(self._events.Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()

    def log(self, row: Row) -> None:
        values = [{"tag": k, "simple_value": v} for k, v in row.items() if k != "step"]
        self._write(row["step"], summary={"value": values})

    def close(self) -> None:
        self._writer.close()


class Guarded:
    """A logger that starts with its first row, and after a failure only warns once."""

    def __init__(self, name: str, start: Callable[[], Any]) -> None:
        self._name, self._start, self._failed = name, start, False
        self._logger: Any = None

    def log(self, row: Row) -> None:
        if self._failed:
            return
        try:
            self._logger = self._logger or self._start()
            self._logger.log(row)
        except Exception as error:
            self._failed = True
            message = f"Logging to {self._name} failed, and the run goes on without it: {error}"
            warnings.warn(message, stacklevel=2)

    def close(self) -> None:
        if self._logger is not None:
            with contextlib.suppress(Exception):
                self._logger.close()
