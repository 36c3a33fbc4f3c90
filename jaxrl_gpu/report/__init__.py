"""`report.html`: one file that needs no network and runs no script."""

import warnings
from pathlib import Path

from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.files import write_whole
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.report.page import Run, page
from jaxrl_gpu.report.video import Film, can_film
from jaxrl_gpu.storage import saved
from jaxrl_gpu.storage.directory import RunDirectory

_SECONDS, _FPS = 4, 20


def read_run(
    path: Path, video: bool, trust: bool = False, live: tuple[Policy, Task | HostTask] | None = None
) -> Run:
    """The video shows `live`, or else the run's newest policy. The report survives its failure."""
    directory = RunDirectory(path)
    run = Run(directory.path.name, directory.read_settings(), directory.rows.read())
    if not video:
        return run
    try:
        policy, task = live or (saved.load_policy(path, trust=trust), saved.load_task(path, trust))
        if not can_film(task):
            return run._replace(note="There is no video: this environment cannot be drawn.")
        film = Film(policy, task, _SECONDS, _FPS)
        return run._replace(video=film.animation("WEBP", quality=60, method=0))
    except Exception as error:
        warnings.warn(note := f"The report has no video. {error}", stacklevel=2)
        return run._replace(note=note)


def write_final_report(path: Path, policy: Policy, task: Task | HostTask) -> None:
    try:
        write_whole(path / "report.html", page([read_run(path, True, live=(policy, task))]))
    except UsageError as error:
        warnings.warn(f"The run has no report. {error}", stacklevel=2)
