"""Notices the Python side effects of a trace: random draws, and changes to the environment.

Python runs a traced function only once, so neither would happen again in later steps.
"""

import contextlib
import itertools
import pickle
import random
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs.base import Env, layers
from jaxrl_gpu.envs.tracing.reachable import reachable
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.support import diagnostics
from jaxrl_gpu.support.trees import T

_GENERATORS = np.random.Generator | np.random.RandomState | np.random.BitGenerator | random.Random
_ONE_AT_A_TIME = threading.RLock()
_PART_OF_CACHE_KEYS = jax.make_user_context()
_UNUSED_KEYS = itertools.count()


def uncached() -> contextlib.AbstractContextManager[object]:
    """A block in which JAX traces functions under `jit` and `scan` again, without clearing caches.

    A cached trace would have the attributes, globals and random draws of an earlier one.
    """
    return _PART_OF_CACHE_KEYS(next(_UNUSED_KEYS))


def without_draws(trace: Callable[[], T], subject: str, objects: Iterable[object]) -> T:
    """Calls `trace`, and refuses a draw from a global generator or from one among `objects`.

    A function that draws is traced twice, so that a one-off draw or a fixed seed is allowed.
    """
    with _generator_states(objects) as states:
        before, result = states(), trace()
        if (after := states()) == before:
            return result
        with uncached():
            result = trace()
        if states() == after:
            return result
    raise UsageError(
        f"{subject} draws from Python's or NumPy's generator. Python runs it only once, so every "
        "episode would get the same numbers. Write jax.random.uniform(key, shape) or "
        "jax.random.normal(key, shape)."
    )


@contextlib.contextmanager
def _generator_states(objects: Iterable[object]) -> Iterator[Callable[[], object]]:
    """Yields a function whose result changes with every draw, also from a new, unseeded generator."""
    kinds = (each for each in objects if isinstance(each, _GENERATORS))
    generators = [each for each in kinds if not isinstance(each, random.SystemRandom)]
    seeding: Any = np.random.bit_generator
    unseeded = []

    def entropy(bits: int) -> int:
        unseeded.append(bits)
        return original(bits)

    def states() -> object:
        shared = np.random.get_state(legacy=False), random.getstate()
        return len(unseeded), pickle.dumps((shared, generators))

    with _ONE_AT_A_TIME:
        original, seeding.randbits = seeding.randbits, entropy
        try:
            yield states
        finally:
            seeding.randbits = original


@contextlib.contextmanager
def warning_of_changes(env: Env, subject: str) -> Iterator[None]:
    """Warns if the block changes a number that is an attribute, or stores a tracer in one.

    Only users' classes are watched. Filling a cache with constants is neither kind of change.
    """
    watched = [each for each in layers(env) if diagnostics.is_users(type(each).__module__)]
    before = list(map(_attributes, watched))
    yield
    for layer, old in zip(reversed(watched), reversed(before), strict=True):
        if names := [k for k, now in _attributes(layer).items() if _changed(old.get(k), now)]:
            warnings.warn(
                f"{subject} changes self.{', self.'.join(names)}. Python runs it only once, and not "
                "in every step. Keep the value in the state that reset and step return.",
                stacklevel=2,
            )
            return  # the wrappers around this layer hold the same tracers


def _attributes(env: Env) -> dict[str, Any]:
    """Each attribute's value if it is a number, or else the tracers that it holds, by id."""
    return {
        name: value
        if isinstance(value, int | float | np.number) and not isinstance(value, bool)
        else {id(t): t for t in reachable(value, False) if isinstance(t, jax.core.Tracer)}
        for name, value in getattr(env, "__dict__", {}).items()
    }


def _changed(old: Any, now: Any) -> bool:
    if isinstance(now, dict):
        return bool(now.keys() - (old if isinstance(old, dict) else ()))
    return isinstance(old, int | float | np.number) and old is not now and old != now
