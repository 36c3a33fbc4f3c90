"""Where rows of metrics go. A logger that fails is dropped, and the run goes on."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxrl_gpu.envs.loading import require
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.run.config import Config
from jaxrl_gpu.run.directory import Row, RunDirectory
from jaxrl_gpu.run.monitor import Monitor


def check(config: Config) -> None:
    if config.wandb is not None:
        require("wandb", "wandb")
        if config.run_dir is None:
            raise UsageError("Logging to Weights & Biases needs a run_dir.")


class Log(contextlib.ExitStack):
    """The history of a run, and the copies of it."""

    def __init__(self, monitor: Monitor) -> None:
        super().__init__()
        self.monitor, self.history = monitor, list[Row]()
        self._sinks: list[Callable[[list[Row]], None]] = [self.history.extend, monitor.log]

    def write_to(self, directory: RunDirectory, step: int, config: Config, record: Any) -> None:
        """Goes on from the rows up to `step` that the directory holds."""
        self.history.extend(directory.keep_rows(step))
        self._sinks.append(directory.append_rows)
        starts: dict[str, Callable[[], Any]] = {}
        if config.tensorboard:
            starts["TensorBoard"] = functools.partial(TensorBoard, directory.path, step)
        if (project := config.wandb) is not None:
            starts["Weights & Biases"] = functools.partial(WandB, directory.path, project, record)
        for name, start in starts.items():
            self._sinks.append(self.enter_context(contextlib.closing(Guarded(name, start))).log)

    def add(self, rows: list[Row]) -> None:
        for sink in self._sinks:
            sink(rows)


def _values(rows: list[Row]) -> dict[str, float]:
    """All members' values in one mapping."""
    values: dict[str, float] = {}
    for row in rows:
        own = f"/member_{row['member']}" if "member" in row else ""
        values |= {
            k + own * (k not in ("seconds", "steps_per_second")): v
            for k, v in row.items()
            if k not in ("step", "member")
        }
    return values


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

    def log(self, rows: list[Row]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in _values(rows).items()]
        self._write(rows[0]["step"], summary={"value": values})

    def close(self) -> None:
        self._writer.close()


class WandB:
    """A resumed run goes on under the same id. Steps are a metric, since they can go back."""

    def __init__(self, run_dir: Path, project: str, record: Any) -> None:
        wandb, name = require("wandb", "wandb"), run_dir / "wandb-id"
        if not name.exists():
            name.write_text(secrets.token_hex(6))
        self._run = wandb.init(
            project=project,
            dir=run_dir,
            id=name.read_text().strip(),
            name=run_dir.name,
            config=record["config"],
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("*", step_metric="step")

    def log(self, rows: list[Row]) -> None:
        self._run.log({"step": rows[0]["step"], **_values(rows)})

    def close(self) -> None:
        self._run.finish()


class Guarded:
    """A logger that starts with its first row, and after a failure only warns once."""

    def __init__(self, name: str, start: Callable[[], Any]) -> None:
        self._name, self._start, self._failed = name, start, False
        self._logger: Any = None

    def log(self, rows: list[Row]) -> None:
        if self._failed:
            return
        try:
            self._logger = self._logger or self._start()
            self._logger.log(rows)
        except Exception as error:
            self._failed = True
            message = f"Logging to {self._name} failed, and the run goes on without it: {error}"
            warnings.warn(message, stacklevel=2)

    def close(self) -> None:
        if self._logger is not None:
            with contextlib.suppress(Exception):
                self._logger.close()
