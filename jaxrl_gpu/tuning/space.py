"""The search space, and how a trial's values change a config."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxrl_gpu.agents.base import field_types, float_fields
from jaxrl_gpu.config import Config
from jaxrl_gpu.core.population import OF_ENV
from jaxrl_gpu.errors import UsageError, choose, items_in

Hyperparameters = dict[str, object]
"""One trial's values, by name."""

_OF_RUN = "num_envs", "stagger"
"""The settings of a run that leave its task and its budget as they are."""
_HOW = "Write a range, as in 0.9:0.999 or 1e-4:1e-2:log, or two or more values to choose from."


class Interval(NamedTuple):
    low: float
    high: float
    log: bool
    integer: bool


class Dimension(NamedTuple):
    """One setting to search."""

    name: str
    values: Interval | dict[str, object]
    """A range, or choices by the words that they were given in."""
    traced: bool
    """Its values are floats of one program, so trials that differ in it train together."""

    @property
    def extremes(self) -> list[object]:
        """Every choice, or both ends."""
        if isinstance(self.values, Interval):
            return [int(end) if self.values.integer else end for end in self.values[:2]]
        return [*self.values.values()]

    @property
    def size(self) -> float:
        """How many values it has."""
        if isinstance(self.values, Interval):
            return self.values.high - self.values.low + 1 if self.values.integer else math.inf
        return len(self.values)


def space_of(
    search: Mapping[str, Sequence[str]], config: Config, read: Callable[[str], object]
) -> list[Dimension]:
    """Parses the words after each `--search.NAME`. `read` gives a word's value."""
    if not search:
        raise UsageError("Say what to search, as in --search.learning-rate 1e-4:1e-2:log.")
    space: dict[str, Dimension] = {}
    for given, words in search.items():
        dimension = _dimension(_spelled(given, config), words, config, read)
        if space.setdefault(dimension.name, dimension) is not dimension:
            raise UsageError(f"{dimension.name} is searched twice. Give its values once.")
    return list(space.values())


def _spelled(given: str, config: Config) -> str:
    if given.lower().startswith(OF_ENV):  # only the environment knows these
        return OF_ENV + given[len(OF_ENV) :].replace("-", "_")
    known = [*vars(config.agent), *_OF_RUN]
    return choose("setting to search", given.removeprefix("agent."), known)


def _dimension(
    name: str, words: Sequence[str], config: Config, read: Callable[[str], object]
) -> Dimension:
    is_float = name.startswith(OF_ENV) or name in float_fields(config.agent)
    kind = str((field_types(Config) | field_types(type(config.agent))).get(name))
    if len(words) == 1 and ":" in words[0]:
        if not is_float and not re.search(r"^(<class ')?int\b", kind):
            raise UsageError(f"{name} is not a number, so it has no range. List its values.")
        return Dimension(name, _range(name, words[0], not is_float, read), is_float)

    if "tuple" not in kind:  # then commas too stand between choices
        words = [part for word in words for part in word.split(",") if part]
    choices = {word: _as_tuple(word, read) if "tuple" in kind else read(word) for word in words}
    values = list(choices.values())  # of which 1e-3 and 0.001 are one
    choices = {word: values[k] for k, word in enumerate(choices) if values[k] not in values[:k]}
    if len(choices) < 2:
        raise UsageError(f"There is nothing to search in {name}. {_HOW}")
    numbers = all(type(value) in (int, float) for value in choices.values())
    if name.startswith(OF_ENV) and not numbers:
        raise UsageError(f"{name} must be searched among numbers. {_HOW}")
    if "bool" in kind and not all(isinstance(value, bool) for value in choices.values()):
        raise UsageError(f"{name} is a switch. Search it with: true false")
    return Dimension(name, choices, is_float and numbers)


def _as_tuple(word: str, read: Callable[[str], object]) -> object:
    items = tuple(map(read, items_in(word)))
    return None if items == (None,) else items


def _range(name: str, word: str, integer: bool, read: Callable[[str], object]) -> Interval:
    low, high, *rest = map(read, word.lower().split(":"))
    is_log = rest == ["log"]
    if not (isinstance(low, int | float) and isinstance(high, int | float)) or rest and not is_log:
        raise UsageError(f"'{word}' is not a range for {name}. {_HOW}")
    if not -math.inf < low < high < math.inf or (is_log and low <= 0):
        raise UsageError(f"The range {word} of {name} needs LOW < HIGH, and for :log, LOW > 0.")
    if integer and (low != int(low) or high != int(high)):
        raise UsageError(f"{name} is a whole number, so the ends of {word} must be too.")
    return Interval(low, high, log=is_log, integer=integer)


def applied(config: Config, values: Hyperparameters) -> Config:
    """`config` with a trial's values. An environment's is a sweep of one point, which evaluation ignores."""
    sweep = {name: (value,) for name, value in values.items() if name.startswith(OF_ENV)}
    own = {name: value for name, value in values.items() if name in _OF_RUN}
    agent = {name: value for name, value in values.items() if name not in sweep | own}
    config = config.replace(agent=config.agent.replace(**agent), **own)
    return config.replace(sweep={**config.sweep, **sweep})
