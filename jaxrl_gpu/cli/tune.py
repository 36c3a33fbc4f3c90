"""`jaxrl-gpu tune`."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import functools
import os
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl_gpu.cli import train
from jaxrl_gpu.cli.common import flags, process
from jaxrl_gpu.cli.common.display import Display
from jaxrl_gpu.errors import TrainingError, UsageError, check_int
from jaxrl_gpu.support.files import absolute, output_file, write_whole
from jaxrl_gpu.training.progress import score

if TYPE_CHECKING:
    from jaxrl_gpu.storage.record.trust import OwnProject
    from jaxrl_gpu.training.request import Request
    from jaxrl_gpu.tuning.folder import Command
    from jaxrl_gpu.tuning.search import Search
    from jaxrl_gpu.tuning.study import Ended, Study

_HELP = """Search for an agent's settings with Optuna, confirm the best on fresh seeds, and write its config.

  jaxrl-gpu tune --config ant_ppo --search.learning-rate 1e-4:1e-2:log --search.hidden-sizes 64,64 128,128

--search.NAME takes a range (LOW:HIGH or LOW:HIGH:log), or values to choose from. NAME is a setting of
the agent, num-envs, stagger, or env.NAME for an environment's adjustable value.

Every flag of `jaxrl-gpu train` sets what the trials start from, and --total-steps is the budget of each."""

_TOGETHER_ON_A_CPU, _TOGETHER_ELSEWHERE = 1, 16
"""A trial's seeds already fill a few cores, and one that trains alone saves time when it is stopped."""


@dataclasses.dataclass(frozen=True)
class _Options:
    trials: int = 32
    """How many settings to try."""
    seeds: int = 3
    """For each trial. All trials have the same."""
    confirm_seeds: int = 8
    """Fresh ones, on which the winner and the untuned config then train. 0: skip that."""
    together: int | None = None
    """The most trials in one population. None: 1 on a CPU, and 16 elsewhere."""
    prune: bool = True
    """Stop the worse half of the trials after a quarter of the budget, and again after half."""
    study_dir: str | None = None
    """Where the study is kept. None: a new folder under runs/."""
    output: str | None = None
    """The config file to write. None: best.py in the study."""
    resume: str | None = None
    """Continue the study in this folder. --trials extends it, and --together may change."""
    trust: bool = False
    """Lets a study that you did not start here run a config from outside your project."""


def main(args: list[str], display: Display) -> None:
    args = flags.split(args)
    if {"-h", "--help"} & {*args}:
        flags.show_help(_Options, _HELP, "jaxrl-gpu tune")

    from jaxrl_gpu.storage.record import trust
    from jaxrl_gpu.tuning import folder

    options, others = flags.take(_Options, args, "jaxrl-gpu tune")
    args = [arg for arg in args if arg not in ("--trust", "--no-trust")]
    if options.resume is None:
        _run(args, absolute(options.study_dir or train.new_run_dir("tune")), None, display)
        return
    changeable = {"resume", "trials", "together", "config"}
    if fixed := sorted(flags.settings_in(args) - changeable) or flags.without(others, "--config"):
        raise UsageError(
            f"A study that continues can change only --trials and --together, not {fixed[0]}."
        )
    path = absolute(options.resume)
    before = folder.read(path)
    earlier = functools.reduce(
        flags.without, [a for a in args if a.startswith("--")], flags.split(before.args)
    )
    if config := flags.values_of(args, "--config"):
        args = [*flags.without(args, "--config"), "--config", str(_found(config[-1]))]
    # Its relative paths mean what they did. If that folder is gone, the study has moved with them.
    cwd = before.cwd if os.path.isdir(before.cwd) else "."
    if not (options.trust or config or trust.is_own(path, [before.args, before.cwd])):
        cwd = _within_project(earlier, cwd, trust.OwnProject(path))
    with contextlib.chdir(cwd):
        _run(earlier + flags.without(args, "--resume"), path, before, display)


def _found(config: str) -> Path:
    from jaxrl_gpu.storage import config_files

    return config_files.find_config(config)


def _within_project(args: list[str], cwd: str, own: OwnProject) -> str:
    """The folder to work in, where all code that a foreign study's `args` name is the user's own."""
    from jaxrl_gpu.storage.format.encoding import untrusted
    from jaxrl_gpu.storage.record.run_record import require_importable

    for env in flags.values_of(args, "--env") + flags.values_of(args, "--eval-env"):
        require_importable(env, own.allows)
    configs = flags.values_of(args, "--config")
    for folder in (cwd, "."):
        with contextlib.chdir(folder), contextlib.suppress(UsageError):
            if all(own.holds(_found(config)) for config in configs):
                return folder
    raise untrusted(f"the config {configs[-1]}")


def _run(args: list[str], path: Path, before: Command | None, display: Display) -> None:
    from jaxrl_gpu.storage.directory import RunDirectory
    from jaxrl_gpu.storage.record import trust
    from jaxrl_gpu.tuning import folder, study as studies

    process.cache_compilations()
    database = path / "study.db"
    if before is not None:
        studies.check_whole(database)
    options, search, request = _parse(args)
    command, directory = folder.command_of(args, search.config, search.settings), RunDirectory(path)
    directory.check_writable(fresh=True)
    output = output_file(options.output or path / "best.py", [".py"])
    if before is not None:
        folder.check_unchanged(before, command)
        if before.format < 3:
            search.check_older_budgets()
    elif (path / folder.FILE).exists() or (path / "trials.csv").exists():
        raise UsageError(
            f"{path} already holds a study. Continue it with --resume, or choose another."
        )
    elif output.exists():
        raise UsageError(f"{output} already exists. Choose another --output.")

    with directory.locked(), display.showing(), studies.explaining(database):
        if before is None and database.exists():  # as a start that failed leaves it
            _set_aside(database, display)
        study = studies.Study(database, search.space, search.config.seed, options.prune)
        folder.write(path, command)  # last, since it is what makes the folder a study
        trust.note_as_own(path, [command.args, command.cwd])
        try:
            best = _search(search, study, options.trials, path, display)
            _conclude(search, best, options.confirm_seeds, request, path, output, display)
        except KeyboardInterrupt:
            print(f"Stopped. Continue with: jaxrl-gpu tune --resume {shlex.quote(str(path))}")
            raise


def _set_aside(file: Path, display: Display) -> None:
    aside = file.rename(file.with_stem(f"{file.stem}_{time.time_ns()}"))
    display.line(f"The earlier {file.name} is now {aside}")


def _parse(args: list[str]) -> tuple[_Options, Search, Request]:
    import jax

    from jaxrl_gpu.config import checked
    from jaxrl_gpu.engines import devices
    from jaxrl_gpu.tuning.search import Search
    from jaxrl_gpu.tuning.space import space_of

    options, args = flags.take(_Options, args, "jaxrl-gpu tune")
    searched = flags.take_words(args, "--search.")
    for theirs, ours in (("--run-dir", "--study-dir"), ("--num-seeds", "--seeds")):
        if theirs in args:
            raise UsageError(f"A study takes {ours} in place of {theirs}.")
    for name, lowest in (("trials", 1), ("seeds", 1), ("confirm_seeds", 0)):
        check_int(name, getattr(options, name), lowest, most=100_000)
    request = train.parse(args, also=flags.names_of(_Options))
    config = checked(request.config.replace(run_dir=None, num_seeds=options.seeds))
    devices.provide(config.num_devices or 1)
    usual = _TOGETHER_ON_A_CPU if jax.default_backend() == "cpu" else _TOGETHER_ELSEWHERE
    together = usual if options.together is None else check_int("together", options.together)
    return options, Search(config, space_of(searched, config, flags.value), together), request


def _search(search: Search, study: Study, trials: int, path: Path, display: Display) -> Ended:
    """Shows each trial as it ends, keeps `trials.csv` current, and returns the best."""
    from jaxrl_gpu.report.tables import write_csv
    from jaxrl_gpu.tuning.batch import LEGS

    shown, table = {trial.number for trial in study.ended()}, path / "trials.csv"
    lines = table.read_text(errors="replace").splitlines() if table.exists() else []
    if len([*csv.reader(lines[1:])]) > len(shown):
        _set_aside(table, display)  # it has trials that a study.db from a backup lacks

    def show() -> None:
        ended = study.ended()
        for trial in [trial for trial in ended if trial.number not in shown]:
            shown.add(trial.number)
            share = "" if trial.finished else f" after {len(trial.scores) / LEGS:.0%}"
            outcome = trial.note or f"{score(trial.scores[-1])}{share}"
            display.line(
                f"{len(shown)}/{trials}  Trial {trial.number} ({_words(trial)}): {outcome}"
            )
        legs = [f"return at {leg / LEGS:.0%}" for leg in range(1, LEGS + 1)]
        head = ["trial", "state", *(each.name for each in search.space), *legs, "note"]
        rows = []
        for trial in ended:
            values = [v if isinstance(v, int | float) else str(v) for v in trial.settings.values()]
            returns = trial.scores + [None] * (LEGS - len(trial.scores))
            rows.append([trial.number, trial.state, *values, *returns, trial.note])
        write_csv(table, head, rows)

    display.stage(f"Searching, with {search.config.num_seeds} seeds for each trial, in {path}")
    search.run(study, trials, show, display.stage)
    show()
    if len(shown) < trials:
        display.line(f"There are only {len(shown)} settings, and each has been tried.")
    if not (finished := [trial for trial in study.ended() if trial.finished]):
        raise TrainingError(f"No trial finished. {table} says why.")
    return max(finished, key=lambda trial: trial.scores[-1])


def _conclude(
    search: Search,
    best: Ended,
    seeds: int,
    request: Request,
    path: Path,
    output: Path,
    display: Display,
) -> None:
    """The best of many noisy scores flatters it, so the figures to quote come from other seeds."""
    from jaxrl_gpu.tuning import winner

    display.line(f"The best is trial {best.number} ({_words(best)}): {score(best.scores[-1])}")
    tuned, verdict = search.config_of(best.settings), "It was not confirmed on other seeds."
    if seeds:
        fresh = {"seed": (tuned.seed + tuned.num_seeds) % 2**32, "num_seeds": seeds}
        found = []
        for name, config in ((f"trial-{best.number}", tuned), ("untuned", search.config_of({}))):
            display.stage(f"Training {name} on {seeds} fresh seeds")
            where = path / name, search.in_one_program, time.monotonic()
            found.append(winner.returns_on_seeds(config.replace(**fresh), request, *where))
        verdict = winner.verdict(*found)
    about = f"The best of a study's trials, number {best.number}.\n\n{verdict}\n"
    source = winner.source(tuned.replace(num_seeds=1), request.config_file, output, about).encode()
    if output.exists() and output.read_bytes() != source:  # an earlier winner, perhaps edited since
        _set_aside(output, display)
    write_whole(output, source)
    display.line(verdict)
    print(f"Wrote {output}")


def _words(trial: Ended) -> str:
    values = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in trial.settings.items()}
    return ", ".join(f"{name}={value}" for name, value in values.items())
