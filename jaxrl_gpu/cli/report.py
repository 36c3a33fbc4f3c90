"""`jaxrl-gpu report`."""

from pathlib import Path

from jaxrl_gpu.cli import process
from jaxrl_gpu.cli.output import checked, writing
from jaxrl_gpu.errors import UsageError


def main(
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
    from jaxrl_gpu.storage import saved

    if not run_dirs:
        raise UsageError("Name one or more run directories.")
    directories = [saved.locate(name)[0] for name in run_dirs]
    for directory in directories:
        directory.read_settings()
    folder = directories[0].path if len(directories) == 1 else Path.cwd()
    path = checked(output or folder / "report.html", (".html", ".htm"))
    process.cache_compilations()
    runs = [report.read_run(d.path, video, trust) for d in directories]
    with writing(path) as partial:
        partial.write_text(report.page(runs), encoding="utf-8")
