"""`metrics.jsonl`. A line that cannot be read is named and kept."""

import json
import math
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

from jaxrl_gpu.core.population import MetricsRow
from jaxrl_gpu.errors import TrainingError
from jaxrl_gpu.support.files import accessing, write_whole


class RowFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def is_empty(self) -> bool:
        with accessing(self.path, "read"):
            return not (self.path.exists() and self.path.stat().st_size)

    def read(self) -> list[MetricsRow]:
        """The complete rows. A last line with no end is being written, or was torn by a crash."""
        rows, unreadable = self._parse()
        if numbers := [n for n, line in unreadable.items() if line.endswith(b"\n")]:
            warnings.warn(f"{self._naming(numbers)} Correct or remove that.", stacklevel=2)
        return rows

    def go_back_to(self, step: int) -> list[MetricsRow]:
        """Drops the rows after `step`, which a resumed run writes again, and returns the rest."""
        rows, unreadable = self._parse()
        aside = self.path.with_stem(f"{self.path.stem}-{time.time_ns()}")
        if not step and (rows or unreadable):
            with accessing(self.path, "written"):
                self.path.rename(aside)
            message = (
                f"There is no checkpoint, so the run starts again. Its rows are now in {aside}."
            )
            warnings.warn(message, stacklevel=2)
        elif unreadable:
            write_whole(aside, b"".join(unreadable.values()))
            warnings.warn(f"{self._naming([*unreadable])} That is now in {aside}.", stacklevel=2)
        while rows and rows[-1]["step"] > step:
            rows.pop()
        write_whole(self.path, _lines(rows))
        return rows

    def append(self, rows: Sequence[MetricsRow]) -> None:
        with accessing(self.path, "written", TrainingError), self.path.open("ab") as file:
            file.write(_lines(rows))

    def _parse(self) -> tuple[list[MetricsRow], dict[int, bytes]]:
        """The rows, and the other lines by their numbers."""
        with accessing(self.path, "read"):
            lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        parsed = {n: (_row(line), line) for n, line in enumerate(lines, 1) if line.strip()}
        rows = [row for row, _ in parsed.values() if row]
        return rows, {number: line for number, (row, line) in parsed.items() if not row}

    def _naming(self, numbers: list[int]) -> str:
        listed = ", ".join(map(str, numbers[:5])) + (" and more" if len(numbers) > 5 else "")
        return f"Line {listed} of {self.path} cannot be read as a row of metrics, and is left out."


def _row(line: bytes) -> MetricsRow | None:
    try:
        row = json.loads(line)
        counts = row["step"], row.get("member", 0)
        is_valid = "seconds" in row and all(map(math.isfinite, row.values()))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    return row if is_valid and all(type(n) is int and n >= 0 for n in counts) else None


def _lines(rows: Sequence[MetricsRow]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()
