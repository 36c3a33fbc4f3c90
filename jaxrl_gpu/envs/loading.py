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
Options = dict[str, Any]
"""For an environment's constructor."""


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drops what simulators print as they load, such as notices about back ends we do not use."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def importing_mjx() -> Iterator[None]:
    """MJX loads Warp for a back end that we do not use, and SciPy for meshes that few models have."""
    with quiet(), imports.without("warp"), imports.postponing("mujoco.mjx._src.mesh"):
        yield


def unpin_mjx() -> None:
    """If MJX is in use, lets its arrays follow the program that reads them, as others do.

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
    """Around the import of an optional dependency. If that fails, names the extra to install."""
    try:
        with quiet():
            yield
    except ImportError as error:
        raise UsageError(
            f"This needs the '{extra}' extra ({error}). Install it: pip install 'jaxrl-gpu[{extra}]'"
        ) from error


def respell(constructor: Callable[..., object], options: Options) -> Options:
    """`options` as `constructor` spells them. Those that it does not name stay as they are."""
    spelled = {}
    for name, value in options.items():
        with contextlib.suppress(UsageError):
            name = _option(constructor, name, "")
        spelled[name] = value
    return spelled


def spell(constructor: Callable[..., object], options: Options, label: str) -> Options:
    """`respell`, which refuses other names unless `constructor` takes any keyword."""
    if not any(p.kind == p.VAR_KEYWORD for p in inspect.signature(constructor).parameters.values()):
        for name in options:
            _option(constructor, name, label)
    return respell(constructor, options)


def traits_of(env: object) -> Options:
    """The plain attributes that its constructor names, those of what it wraps, and that one's class.

    Other attributes may be the state of an episode.
    """
    traits: Options = {}
    for _ in range(_MOST_WRAPPERS):
        own = getattr(env, "__dict__", {})
        for name in inspect.signature(type(env).__init__).parameters:
            value = (
                getattr(env, name, own.get(f"_{name}")) if {name, f"_{name}"} & own.keys() else ...
            )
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


def _option(constructor: Callable[..., object], name: str, label: str) -> str:
    parameters = inspect.signature(constructor).parameters.values()
    known = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if name in known:
        return name
    meant = choose(f"option of {label}", name, [*known, "episode_length", "action_repeat", "fuse"])
    if meant not in known:  # one of make's own settings
        raise UsageError(f"Unknown option of {label} '{name}'. Did you mean '{meant}'?")
    return meant
