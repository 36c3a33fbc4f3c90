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


def build(constructor: Callable[..., Any], options: Mapping[str, Any], label: str) -> Any:
    """`constructor(**options)`, with a suggestion for an option that it does not take."""
    parameters = inspect.signature(constructor).parameters
    known = [
        name for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())

    def spelled(name: str) -> str:
        return choose(
            f"option of {label}", name, [*known, "episode_length", "action_repeat", "fuse"]
        )

    try:
        return constructor(**{k if takes_any else spelled(k): v for k, v in options.items()})
    except TypeError as error:
        for name in options:
            if f"unexpected keyword argument '{name}'" in str(error):
                spelled(name)
        raise
