"""`jaxrl-gpu tune`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl_gpu.cli import flags, process, train
from jaxrl_gpu.cli.display import Display
from jaxrl_gpu.errors import TrainingError, UsageError, whole
from jaxrl_gpu.files import absolute, output_file, write_whole
from jaxrl_gpu.training.monitor import score

if TYPE_CHECKING:
    from jaxrl_gpu.tuning.folder import Command
    from jaxrl_gpu.tuning.search import Search
    from jaxrl_gpu.tuning.study import Ended, Study

_HELP = """Search for an agent's settings with Optuna, confirm the best on fresh seeds, and write its config.

  jaxrl-gpu tune --config ant_ppo --search.learning-rate 1e-4:1e-2:log --search.hidden-sizes 64,64 128,128

--search.NAME takes a range (LOW:HIGH or LOW:HIGH:log), or values to choose from. NAME is a setting of
the agent, num-envs, stagger, or env.NAME for an environment's adjustable value.

Every flag of `jaxrl-gpu train` sets what the trials start from, and --total-steps is the budget of each."""

_TOGETHER_ON_A_CPU, _TOGETHER_ELSEWHERE = 4, 16


@dataclasses.dataclass(frozen=True)
class _Options:
    trials: int = 32
    """How many settings to try."""
    seeds: int = 3
    """For each trial. All trials have the same."""
    confirm_seeds: int = 8
    """Fresh ones, on which the winner and the untuned config then train. 0: skip that."""
    together: int | None = None
    """The most trials in one population. None: 4 on a CPU, and 16 elsewhere."""
    prune: bool = True
    """Stop the worse half of the trials after a quarter of the budget, and again after half."""
    study_dir: str | None = None
    """Where the study is kept. None: a new folder under runs/."""
    output: str | None = None
    """The config file to write. None: best.py in the study."""
    resume: str | None = None
    """Continue the study in this folder. --trials extends it."""


def main(args: list[str]) -> None:
    args = flags.split(args)
    if {"-h", "--help"} & {*args}:
        flags.show_help(_Options, _HELP, "jaxrl-gpu tune")

    from jaxrl_gpu.tuning import folder

    options, others = flags.take(_Options, args, "jaxrl-gpu tune")
    if options.resume is None:
        _run(args, absolute(options.study_dir or train.new_run_dir("tune")), before=None)
        return
    if fixed := sorted(flags.settings_in(args) - {"resume", "trials"}) or others:
        raise UsageError(f"A study that continues can change only --trials, not {fixed[0]}.")
    path = absolute(options.resume)
    before = folder.read(path)
    earlier = flags.without(before.args, "--trials") if "--trials" in args else before.args
    # Its relative paths mean what they did. If that folder is gone, the study has moved with them.
    with contextlib.chdir(before.cwd if os.path.isdir(before.cwd) else "."):
        _run(earlier + flags.without(args, "--resume"), path, before)


def _run(args: list[str], path: Path, before: Command | None) -> None:
    from jaxrl_gpu.storage.directory import RunDirectory
    from jaxrl_gpu.tuning import folder
    from jaxrl_gpu.tuning.study import Study

    process.cache_compilations()
    options, search, config_file = _parse(args)
    command, directory = folder.command_of(args, search.config), RunDirectory(path)
    directory.check_writable(fresh=True)
    output = output_file(options.output or path / "best.py", [".py"])
    if before is not None:
        folder.check_unchanged(before, command)
    elif (path / folder.FILE).exists():
        raise UsageError(
            f"{path} already holds a study. Continue it with --resume, or choose another."
        )
    elif output.exists():
        raise UsageError(f"{output} already exists. Choose another --output.")

    display = Display(process.STARTED)
    with directory.locked(), display.showing():
        folder.write(path, command)
        study = Study(path / "study.db", search.space, search.config.seed, options.prune)
        try:
            best = _search(search, study, options.trials, path, display)
            _conclude(search, best, options.confirm_seeds, config_file, path, output, display)
        except KeyboardInterrupt:
            print(f"Stopped. Continue with: jaxrl-gpu tune --resume {shlex.quote(str(path))}")
            raise


def _parse(args: list[str]) -> tuple[_Options, Search, Path | None]:
    import jax

    from jaxrl_gpu import devices
    from jaxrl_gpu.config import checked
    from jaxrl_gpu.tuning.search import Search
    from jaxrl_gpu.tuning.space import space_of

    options, args = flags.take(_Options, args, "jaxrl-gpu tune")
    searched = flags.take_words(args, "--search.")
    for theirs, ours in (("--run-dir", "--study-dir"), ("--num-seeds", "--seeds")):
        if theirs in args:
            raise UsageError(f"A study takes {ours} in place of {theirs}.")
    for name, lowest in (("trials", 1), ("seeds", 1), ("confirm_seeds", 0)):
        whole(name, getattr(options, name), lowest, most=100_000)
    config, config_file, _ = train.parse(args, also=flags.names_of(_Options))
    config = checked(config.replace(run_dir=None, num_seeds=options.seeds))
    devices.provide(config.num_devices or 1)
    usual = _TOGETHER_ON_A_CPU if jax.default_backend() == "cpu" else _TOGETHER_ELSEWHERE
    together = usual if options.together is None else whole("together", options.together)
    return options, Search(config, space_of(searched, config, flags.value), together), config_file


def _search(search: Search, study: Study, trials: int, path: Path, display: Display) -> Ended:
    """Shows each trial as it ends, keeps `trials.csv` current, and returns the best."""
    from jaxrl_gpu.report.tables import write_csv
    from jaxrl_gpu.tuning.bench import LEGS

    shown = {trial.number for trial in study.ended()}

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
        write_csv(path / "trials.csv", head, rows)

    display.stage(f"Searching, with {search.config.num_seeds} seeds for each trial, in {path}")
    search.run(study, trials, show)
    show()
    if not (finished := [trial for trial in study.ended() if trial.finished]):
        raise TrainingError(f"No trial finished. {path / 'trials.csv'} says why.")
    return max(finished, key=lambda trial: trial.scores[-1])


def _conclude(
    search: Search,
    best: Ended,
    seeds: int,
    config_file: Path | None,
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
            found.append(winner.returns_on_seeds(config.replace(**fresh), config_file, *where))
        verdict = winner.verdict(*found)
    about = f"The best of a study's trials, number {best.number}.\n\n{verdict}\n"
    source = winner.source(tuned.replace(num_seeds=1), config_file, output, about).encode()
    if output.exists() and output.read_bytes() != source:  # an earlier winner, perhaps edited since
        aside = output.rename(output.with_stem(f"{output.stem}_{time.time_ns()}"))
        display.line(f"The earlier {output.name} is now {aside}")
    write_whole(output, source)
    display.line(verdict)
    print(f"Wrote {output}")


def _words(trial: Ended) -> str:
    values = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in trial.settings.items()}
    return ", ".join(f"{name}={value}" for name, value in values.items())
