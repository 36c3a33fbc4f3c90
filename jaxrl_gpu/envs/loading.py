"""What adapters share: quiet imports, and constructors called with checked options."""

import contextlib
import inspect
import io
import numbers
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.support import imports
from jaxrl_gpu.support.trees import T

_MOST_WRAPPERS = 20
_SETTINGS_OF_MAKE = "episode_length", "action_repeat", "fuse"
Options = dict[str, Any]
"""Keyword arguments for an environment's constructor."""


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drops what simulators print as they load, such as notices about back ends we do not use."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def importing_mjx() -> Iterator[None]:
    """MJX imports Warp if it is installed, for a back end that we do not use."""
    with quiet(), imports.without("warp"):
        yield


def unpin_mjx() -> None:
    """Leaves MJX's arrays uncommitted to a device, like other JAX arrays, if MJX is loaded.

    Unless it is given a device, it ties them to `jax.devices()[0]`, and Brax and Playground give it
    none. That device is another process's in a cluster, and the GPU where the CPU is meant.
    """
    module: Any = sys.modules.get("mujoco.mjx._src.io")
    original: Any = getattr(module, "_resolve_impl_and_device", None)
    if original is None or original.__module__ == __name__:
        return

    def resolve(impl: Any, device: object = None) -> tuple[object, object]:
        impl, default = original(impl, device)
        return impl, device if impl.value == "jax" else default

    module._resolve_impl_and_device = resolve


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Names the extra to install if the import of an optional dependency in the block fails."""
    try:
        with quiet():
            yield
    except ImportError as error:
        raise UsageError(
            f"This needs the '{extra}' extra ({error}). Install it: pip install 'jaxrl-gpu[{extra}]'"
        ) from error


def respell(constructor: Callable[..., object], options: Options) -> Options:
    """`options` with names spelled as in `constructor`'s signature. Other names are unchanged."""
    spelled = {}
    for name, value in options.items():
        with contextlib.suppress(UsageError):
            name = choose("option", name, _parameters(constructor))
        spelled[name] = value
    return spelled


def traits_of(env: object) -> Options:
    """What identifies an environment: its class, and the plain attributes that constructors name.

    Wrappers' attributes are included. Other attributes may be the state of an episode.
    """
    traits: Options = {}
    for _ in range(_MOST_WRAPPERS):
        own = getattr(env, "__dict__", {})
        for name in inspect.signature(type(env).__init__).parameters:
            is_stored = name in own or f"_{name}" in own
            value = getattr(env, name, own.get(f"_{name}")) if is_stored else ...
            if all(isinstance(a, numbers.Real | str) for a in jax.tree.leaves([value], _is_opaque)):
                traits.setdefault(name, value)
        if hasattr(env, "step"):
            traits["its class"] = type(env).__name__
        inner = own.get("envs")
        env = inner[0] if isinstance(inner, list) and inner else own.get("env")
    return traits


def _is_opaque(node: object) -> bool:
    return isinstance(node, Mapping | Iterator)


def build(constructor: Callable[..., T], options: Options, label: str) -> T:
    """`constructor(**options)`, with a suggestion for an option that it does not take."""
    options = respell(constructor, options)
    try:
        inspect.signature(constructor).bind(**options)
    except TypeError as error:
        general = f"{label} cannot be built from the options given: {error}."
        raise UsageError(_unknown_option(constructor, options, label) or general) from None
    try:
        return constructor(**options)
    except TypeError as error:  # an option that went into **kwargs may be the cause
        if unknown := _unknown_option(constructor, options, label):
            raise UsageError(f"{label} raised TypeError: {error}. {unknown}") from error
        raise


def _parameters(constructor: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(constructor).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def _unknown_option(constructor: Callable[..., object], options: Options, label: str) -> str:
    """A message for the first option that `constructor` does not name, or "" if there is none."""
    known = _parameters(constructor)
    for name in (name for name in options if name not in known):
        try:
            meant = choose(f"option of {label}", name, [*known, *_SETTINGS_OF_MAKE])
        except UsageError as error:
            return str(error)
        return f"Unknown option of {label} '{name}'. Did you mean '{meant}'?"
    return ""
