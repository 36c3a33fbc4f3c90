"""The errors that a user can mend, and helpers that word them."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any


class UsageError(ValueError):
    """Bad input. The message names the cause and the mend, and the CLI prints nothing else."""


class CannotLearn(UsageError):
    """An agent cannot train like this, though weights that it already has can still act."""


class TrainingError(RuntimeError):
    """A run that had started cannot go on. Its checkpoints are whole."""


class TooLarge(UsageError):
    """The sizes cannot fit in the device's memory."""


class OutOfMemory(TrainingError):
    """They seemed to fit, and did not."""


class NotFinite(TrainingError):
    """The weights of every member are NaN or infinite."""


def plain(text: object) -> str:
    return str(text).strip().lower().replace("-", "").replace("_", "")


def choose(kind: str, name: object, known: Iterable[str]) -> str:
    """The entry of `known` that `name` means, whatever its letter case, dashes or underscores."""
    known = list(known)
    if isinstance(name, str) and name in known:  # Kp and kp may both be there
        return name
    options = {plain(option): option for option in known}
    if plain(name) in options:
        return options[plain(name)]
    nearest = difflib.get_close_matches(plain(name), options, n=1, cutoff=0.5)
    hint = f" Did you mean '{options[nearest[0]]}'?" if nearest else ""
    if options and (len(options) <= 15 or not nearest):
        hint += f" Choose from: {', '.join(options.values())}."
    raise UsageError(f"Unknown {kind} '{name}'.{hint}")


LIMITS = {
    "total_steps log_every eval_every checkpoint_every warmup_steps": 2**63 - 1,
    "buffer_size capacity episode_length seed": 2**63 - 1,
    "num_envs batch_size": 2**24,
    "eval_episodes episodes steps rollout_length": 2**20,
    "num_seeds gru_size substeps": 100_000,
    "action_repeat num_epochs n_steps actor_every num_devices num_processes": 10_000,
}
"""The most that each size or count can be. For any other, that is 2**31 - 1."""


def check_int(name: str, value: Any, low: int = 1, most: int | None = None) -> int:
    """`value` as an int from `low` to `most` or the limit for `name`. A float such as 1e6 will do."""
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not number or not low <= value < math.inf or value != int(value):
        wanted = "a positive whole number" if low == 1 else f"a whole number of at least {low}"
        raise UsageError(f"{name} must be {wanted}, not {value!r}.")
    most = most or next((n for names, n in LIMITS.items() if name in names.split()), 2**31 - 1)
    if value > most:
        raise UsageError(f"{name} is {int(value):,}, and can be at most {most:,}. Lower it.")
    return int(value)


def check_float(
    name: str, value: Any, low: float, high: float = math.inf, above: bool = False
) -> None:
    """Requires a finite number from `low` (or `above` it) to `high`."""
    try:
        fits = math.isfinite(value) and (low < value if above else low <= value) and value <= high
    except (TypeError, OverflowError):
        fits = False
    if not fits:
        wanted = f"{'above' if above else 'at least'} {low:g}"
        wanted += f" and at most {high:g}" if high < math.inf else ""
        raise UsageError(f"{name} must be a number {wanted}, not {value!r}.")


def check_divides(name: str, value: int, other: str, size: int) -> None:
    if size % value:
        raise UsageError(f"{name} ({value}) must divide {other} ({size}). Change one of them.")


def items_in(text: str) -> list[str]:
    """Of a list as users type it: 64,64 or (64, 64)."""
    return re.findall(r"[^\s,()\[\]]+", text)
