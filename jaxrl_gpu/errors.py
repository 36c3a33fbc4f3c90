"""The errors that a user can mend, and helpers that word them."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any


class UsageError(ValueError):
    """Bad input. The message names the cause and the mend, and the CLI prints nothing else."""


class TrainingError(RuntimeError):
    """A run that had started cannot go on. Its checkpoints are whole."""


def choose(kind: str, name: Any, known: Iterable[str]) -> str:
    """The entry of `known` that `name` means, whatever its letter case, dashes or underscores."""

    def plain(text: Any) -> str:
        return str(text).strip().lower().replace("-", "").replace("_", "")

    options = {plain(option): option for option in known}
    if plain(name) in options:
        return options[plain(name)]
    nearest = difflib.get_close_matches(plain(name), options, n=1, cutoff=0.5)
    hint = f" Did you mean '{options[nearest[0]]}'?" if nearest else ""
    if options and (len(options) <= 15 or not nearest):
        hint += f" Choose from: {', '.join(options.values())}."
    raise UsageError(f"Unknown {kind} '{name}'.{hint}")


def whole(name: str, value: Any, low: int = 1) -> int:
    """`value` as an int of at least `low`. A float such as 1e6 will do."""
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not number or not math.isfinite(value) or value != int(value) or value < low:
        wanted = "a positive whole number" if low == 1 else f"a whole number of at least {low}"
        raise UsageError(f"{name} must be {wanted}, not {value!r}.")
    return int(value)


def within(name: str, value: Any, low: float, high: float = math.inf, above: bool = False) -> None:
    """Requires a finite number from `low` (or `above` it) to `high`."""
    try:
        fits = math.isfinite(value) and (low < value if above else low <= value) and value <= high
    except TypeError:
        fits = False
    if not fits:
        wanted = f"{'above' if above else 'at least'} {low:g}"
        wanted += f" and at most {high:g}" if high < math.inf else ""
        raise UsageError(f"{name} must be a number {wanted}, not {value!r}.")
