"""A study's end: its winner on fresh seeds, and as a config file."""

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxrl_gpu.config import Config
from jaxrl_gpu.core import population
from jaxrl_gpu.errors import NotFinite
from jaxrl_gpu.storage import config_files
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.support import statistics
from jaxrl_gpu.support.files import absolute
from jaxrl_gpu.training.progress import Monitor, format_return
from jaxrl_gpu.training.resolve import resolve
from jaxrl_gpu.training.train import train_run


def held_out(
    configs: Sequence[Config], base: Config, config_file: Path | None
) -> tuple[list[float], list[float]]:
    """Each seed's last evaluation return or -∞, and all returns, from runs that resume if they exist."""
    last, seen = [], []
    for config in configs:
        overrides = vars(config) | {"eval_every": config.eval_every or None, "report": False}
        directory, returns = RunDirectory(str(config.run_dir)), {}
        run = resolve(base, overrides, resume=directory.holds_run(), config_file=config_file)
        with contextlib.suppress(NotFinite):
            returns = population.last_returns(train_run(run, Monitor(), time.monotonic()).history)
        last += [returns.get(k, -math.inf) for k in range(config.num_seeds)]
        seen += population.all_returns(directory.rows.read())
    return last, seen


def verdict(tuned: list[float], untuned: list[float], seen: list[float]) -> str:
    """Both configs' returns in words, and whether their confidence intervals are apart."""

    def judge(returns: list[float]) -> tuple[statistics.Estimate | None, str]:
        if (failed := returns.count(-math.inf)) == len(returns):
            return None, "failed on every one"
        estimate = statistics.estimate([statistics.score_seeds(returns, compared_with=seen)])
        iqm, low, high = (format_return(float(value)) for value in estimate)
        interval = f" ({low} to {high})" if len(returns) > 1 else ""
        failures = f", with {failed} failed and scored as the worst" if failed else ""
        return estimate, f"has a return of {iqm}{interval}{failures}"

    (ours, our_words), (theirs, their_words) = judge(tuned), judge(untuned)
    judgement = ""
    if ours is not None and theirs is not None and len(tuned) > 1:
        better = "winner" if ours.iqm > theirs.iqm else "untuned config"
        are_apart = ours.low > theirs.high or ours.high < theirs.low
        judgement = f" The {better} is better." if are_apart else " The intervals overlap."
    return (
        f"On {len(tuned)} fresh seeds, the winner {our_words}, and the untuned config {their_words}.\n"
        f"These are interquartile means with 95% intervals.{judgement}"
    )


def source(config: Config, base: Config, base_file: Path | None, path: Path, about: str) -> str:
    """A file at `path` that defines `config`, as changes to `base`, which `base_file` defines."""
    imports = ["import jaxrl_gpu as jrl"]
    is_bundled = base_file in config_files.bundled_configs().values()
    if base_file is None:
        loading = "jrl.Config(env=None)"
    elif is_bundled and base_file.parent != absolute("configs"):
        loading = f"jrl.load_config({base_file.stem!r})"
    else:
        imports = ["from pathlib import Path", "", *imports]
        relative = os.path.relpath(base_file, path.parent)
        loading = f"jrl.load_config(Path(__file__).parent / {relative!r})"
    kind, call, before = type(config.agent), "base.agent.replace", base.agent
    if kind.__name__ != type(base.agent).__name__:  # only a built-in one can be chosen by a flag
        imports.append(f"from jaxrl_gpu.agents import {kind.__name__}")
        call, before = kind.__name__, kind()
    lines = [f'"""{about}"""', "", *imports, "", f"base = {loading}"]
    lines += [f"agent = {call}(", *_changes(before, config.agent), ")"]
    lines += ["config = base.replace(", "    agent=agent,", *_changes(base, config), ")"]
    return "\n".join(lines) + "\n"


def _changes(before: object, after: object) -> list[str]:
    """Only plain data can have changed, since only that can be typed as a flag or searched."""
    lines = []
    for field in dataclasses.fields(after):  # type: ignore[arg-type]
        now = _literal(getattr(after, field.name))
        if isinstance(getattr(after, field.name), dict):  # whose other entries may be objects
            then, entries = getattr(before, field.name), getattr(after, field.name)
            plain = {k: v for k, v in entries.items() if _literal(v) is not None}
            if len(plain) < len(entries):
                new = {k: v for k, v in plain.items() if _literal(v) != _literal(then.get(k))}
                now = f"base.{field.name} | {_literal(new)}" if new else None
        if now is not None and now != _literal(getattr(before, field.name)):
            lines.append(f"    {field.name}={now},")
    return lines


def _literal(value: object) -> str | None:
    """Python's own spelling, or None for what is not plain data."""
    if isinstance(value, os.PathLike | np.generic):
        value = os.fspath(value) if isinstance(value, os.PathLike) else value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, dict):
        entries = [(_literal(k), _literal(v)) for k, v in value.items()]
        plain = all(k and v for k, v in entries)
        return "{" + ", ".join(f"{k}: {v}" for k, v in entries) + "}" if plain else None
    if isinstance(value, tuple | list) and all(items := [_literal(item) for item in value]):
        return "(" + ", ".join(map(str, items)) + "," * (len(items) == 1) + ")"
    return None
