"""`report.html`: one file that needs no network and runs no script."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxrl_gpu.files import write_whole
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.report.page import Run, page
from jaxrl_gpu.run.directory import RunDirectory
from jaxrl_gpu.video import Film, can_film

_SECONDS, _FPS = 4, 20


def read_run(path: Path, load: Callable[[], tuple[Policy, Any]] | None) -> Run:
    """`load` gives the policy and the environment for a video. The report survives its failure."""
    directory = RunDirectory(path)
    run = Run(directory.path.name, directory.read_settings(), directory.read_rows())
    if load is None:
        return run
    try:
        policy, task = load()
        if not can_film(task):
            return run._replace(note="There is no video: this environment cannot be drawn.")
        return run._replace(
            video=Film(policy, task, _SECONDS, _FPS).animation("WEBP", quality=60, method=0)
        )
    except Exception as error:
        warnings.warn(note := f"The report has no video. {error}", stacklevel=2)
        return run._replace(note=note)


def write_final_report(path: Path, policy: Policy, task: Any) -> None:
    try:
        write_whole(path / "report.html", page([read_run(path, lambda: (policy, task))]))
    except OSError as error:
        warnings.warn(f"The report could not be written: {error}", stacklevel=2)
