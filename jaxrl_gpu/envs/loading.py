"""What adapters share: quiet imports, and constructors called with checked options."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxrl_gpu.errors import UsageError, choose


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drops what simulators print as they load, such as notices about back ends we do not use."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def require(module: str, extra: str) -> Any:
    """Imports an optional dependency, or names the extra that installs it."""
    try:
        with quiet():
            return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs the '{extra}' extra ({error}). Install it: pip install 'jaxrl-gpu[{extra}]'"
        ) from error


def spell(
    constructor: Callable[..., Any], options: Mapping[str, Any], label: str
) -> dict[str, Any]:
    """`options` as `constructor` spells them. One that takes any keyword gets the rest as given."""
    parameters = inspect.signature(constructor).parameters.values()
    spelled = {}
    for name, value in options.items():
        try:
            spelled[_option(constructor, name, label)] = value
        except UsageError:
            if not any(p.kind == p.VAR_KEYWORD for p in parameters):
                raise
            spelled[name] = value
    return spelled


def build(constructor: Callable[..., Any], options: Mapping[str, Any], label: str) -> Any:
    """`constructor(**options)`, with a suggestion for an option that it does not take."""
    options = spell(constructor, options, label)
    try:
        inspect.signature(constructor).bind(**options)
    except TypeError as error:
        raise UsageError(f"{label} cannot be built from the options given: {error}.") from None
    try:
        return constructor(**options)
    except TypeError as error:
        for name in options:
            if f"unexpected keyword argument '{name}'" in str(error):
                _option(constructor, name, label)
        raise


def _option(constructor: Callable[..., Any], name: str, label: str) -> str:
    parameters = inspect.signature(constructor).parameters.values()
    known = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if name in known:
        return name
    meant = choose(f"option of {label}", name, [*known, "episode_length", "action_repeat", "fuse"])
    if meant not in known:  # one of make's own settings
        raise UsageError(f"Unknown option of {label} '{name}'. Did you mean '{meant}'?")
    return meant
