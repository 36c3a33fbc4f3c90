"""The errors that a user can fix, and the checks that raise them."""

import dataclasses
import difflib
import functools
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any, TypeVar

C = TypeVar("C", bound=type[Any])


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix, and the CLI prints nothing else."""


class UnknownArgument(UsageError, TypeError):
    """A call of the class `owner` with a keyword that is not one of its fields."""

    owner: type
    name: str


class CannotLearn(UsageError):
    """An agent cannot train like this, though weights that it already has can still act."""


class TrainingError(RuntimeError):
    """A run that had started cannot continue. Its checkpoints are intact."""


class TooLarge(UsageError):
    """The sizes cannot fit in the device's memory."""


class OutOfMemory(TrainingError):
    """The device ran out of memory, though the sizes seemed to fit."""


class NotFinite(TrainingError):
    """The weights or the physics of every member are NaN or infinite."""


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


def keywords_only(cls: C) -> C:
    """Makes a dataclass answer a misspelled or unnamed argument with the nearest field's name."""
    init, fields = cls.__init__, [field.name for field in dataclasses.fields(cls)]
    initials = {"".join(word[:1] for word in name.split("_")): name for name in fields}

    @functools.wraps(init)
    def checked_init(self: object, *args: object, **settings: object) -> None:
        if args:
            raise UsageError(f"Name each setting, as in {cls.__name__}({fields[0]}=...).")
        for name in settings.keys() - fields:
            nearest = difflib.get_close_matches(initials.get(name, name), fields, n=1)  # as for lr
            hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
            error = UnknownArgument(f"{cls.__name__} has no setting '{name}'.{hint}")
            error.owner, error.name = cls, name
            raise error
        init(self, **settings)

    cls.__init__ = checked_init
    return cls


LIMITS = {
    "total_steps log_every eval_every checkpoint_every warmup_steps": 2**63 - 1,
    "buffer_size capacity episode_length seed": 2**63 - 1,
    "num_envs batch_size": 2**24,
    "eval_episodes episodes steps rollout_length": 2**20,
    "num_seeds gru_size substeps": 100_000,
    "action_repeat num_epochs n_steps actor_every num_devices num_processes": 10_000,
}
"""The upper limit of each size or count. Any other is limited to 2**31 - 1."""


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
    """The items of a list as users type it: 64,64 or (64, 64)."""
    return re.findall(r"[^\s,()\[\]]+", text)
