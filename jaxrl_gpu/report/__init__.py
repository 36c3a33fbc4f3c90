"""`report.html`: one file that needs no network and runs no script."""

import warnings
from html import escape
from pathlib import Path

from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.envs.host.base import AnyTask
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.report.comparison import RunData
from jaxrl_gpu.report.page import page
from jaxrl_gpu.report.video import Video, can_render_video
from jaxrl_gpu.storage import loading
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.support.files import write_atomic

_SECONDS, _FPS = 4, 20


def read_run(path: Path) -> RunData:
    directory = RunDirectory(path)
    return RunData(directory.path.name, directory.read_run_record(), directory.rows.read())


def with_video(
    run: RunData, path: Path, trust: bool, live: tuple[Policy, AnyTask] | None = None
) -> RunData:
    """The run with a video of `live`, or else of its newest policy. A failure is only a warning."""
    try:
        policy = live[0] if live else loading.load_policy(path, trust=trust)
        task = live[1] if live else loading.load_task(path, trust)
        if not can_render_video(task):
            return run._replace(video="<p>There is no video: this environment cannot be drawn.</p>")
        return run._replace(video=Video(policy, task, _SECONDS, _FPS)._repr_html_())
    except Exception as error:
        warnings.warn(note := f"The report has no video. {error}", stacklevel=2)
        return run._replace(video=f"<p>{escape(note)}</p>")


def write_final_report(path: Path, policy: Policy, task: AnyTask) -> None:
    try:
        run = with_video(read_run(path), path, trust=False, live=(policy, task))
        write_atomic(path / "report.html", page([run]))
    except UsageError as error:
        warnings.warn(f"The run has no report. {error}", stacklevel=2)
