"""What a run shows: a progress bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from jaxrl_gpu.training.progress import Monitor, format_return

if TYPE_CHECKING:
    from jaxrl_gpu.config import Config
    from jaxrl_gpu.core.population import MetricsRow

_LINE_SECONDS = 5.0  # off a terminal, rows without an evaluation are shown at most this often
_SILENT_SECONDS = 6.0
"""After this long without output, the display repeats what the command is doing."""


class Display(Monitor):
    """The command's monitor. With `stderr`, it leaves the standard output to a command's result."""

    def __init__(self, started: float, stderr: bool = False) -> None:
        super().__init__()
        self._started, self._shown_at = started, started
        verbatim: dict[str, Any] = {"highlight": False, "markup": False, "emoji": False}
        self._console = Console(stderr=stderr, soft_wrap=True, **verbatim)
        columns = SpinnerColumn(), BarColumn(16), TextColumn("{task.description}", markup=False)
        self._live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("", total=None)
        self._doing, self._silenced = "", threading.Event()

    @contextlib.contextmanager
    def heartbeat(self, doing: str) -> Iterator[None]:
        """Within the block, a thread breaks any long silence, such as a compilation's."""

        def beat() -> None:
            while not self._silenced.wait(0.25):
                is_silent = time.monotonic() - self._shown_at > _SILENT_SECONDS
                if is_silent and not self._bar.live.is_started:
                    self.line(f"{self._doing} ...")

        self._doing, self._shown_at = doing, time.monotonic()
        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            self.fall_silent()
            thread.join()

    def fall_silent(self) -> None:
        self._silenced.set()

    def showing(self, is_leader: bool = True) -> contextlib.AbstractContextManager[object]:
        return self._bar if self._live and is_leader else contextlib.nullcontext()

    def line(self, text: str) -> None:
        self._shown_at = time.monotonic()
        self._console.print(f"[{self._shown_at - self._started:6.1f} s] {text}")

    def _update(self, text: str, done: int | None = None) -> None:
        self._doing = text
        self._bar.update(self._task, description=text, completed=done, total=self.total or None)

    def stage(self, text: str) -> None:
        self._update(text)
        if not self._live:
            self.line(text)

    def begin(self, config: Config, stepping: str, step: int, total: int) -> None:
        super().begin(config, stepping, step, total)
        self.line(self.headline)
        self.line(f"Training from step {step:,} to {total:,} in {config.run_dir}")

    def advance(self, step: int) -> None:
        super().advance(step)
        self._update(self.status(), done=step)

    def log(self, rows: list[MetricsRow]) -> None:
        super().log(rows)
        if diverged := self.latest["train/diverged"]:
            self.line(f"The physics diverged {diverged:,} times; those episodes restarted")
        due = not self._live and time.monotonic() - self._shown_at > _LINE_SECONDS
        if "eval/return" in self.latest:
            self.line(f"{self.status()}  eval {format_return(self.latest['eval/return'])}")
        elif due or self.step == self.total:
            self.line(self.status())
