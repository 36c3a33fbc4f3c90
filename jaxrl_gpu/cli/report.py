"""`jaxrl-gpu report`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from jaxrl_gpu.cli import flags, process
from jaxrl_gpu.cli.output import checked, writing
from jaxrl_gpu.errors import UsageError


def main(args: list[str]) -> None:
    flags.call(write_report, args, "report")


def write_report(
    run_dirs: list[str], /, output: str | None = None, video: bool = True, trust: bool = False
) -> None:
    """Write a report on one run, or compare several. They may still be going on.

    Args:
        run_dirs: The runs.
        output: None: report.html in the run's directory, or for several in the current one.
        video: Show each run's newest policy in motion.
        trust: For the video, import the runs' own agents or environments, which runs their code.
    """
    from jaxrl_gpu import report
    from jaxrl_gpu.run import saved

    if not run_dirs:
        raise UsageError("Name one or more run directories.")
    directories = [saved.locate(name)[0] for name in run_dirs]
    for directory in directories:
        directory.read_settings()
    folder = directories[0].path if len(directories) == 1 else Path.cwd()
    path = checked(output or folder / "report.html", (".html", ".htm"))
    process.cache_compilations()

    def load(run_dir: Path) -> tuple[Any, Any]:
        return saved.load_policy(run_dir, trust=trust), saved.load_task(run_dir, trust)

    runs = [
        report.read_run(d.path, functools.partial(load, d.path) if video else None)
        for d in directories
    ]
    with writing(path) as partial:
        partial.write_text(report.page(runs), encoding="utf-8")
