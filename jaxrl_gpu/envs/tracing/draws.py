"""Refuses a traced function that draws from NumPy's or Python's generators.

Python runs it only once, so every episode would get the same numbers. A draw shows in the state of
its generator, whatever the line that made it looks like.
"""

import contextlib
import itertools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.support import diagnostics
from jaxrl_gpu.support.trees import T

_GENERATORS = np.random.Generator | np.random.RandomState | np.random.BitGenerator | random.Random
_ONE_AT_A_TIME = threading.RLock()
_PART_OF_CACHE_KEYS = jax.make_user_context()
_UNUSED_KEYS = itertools.count()


def uncached() -> contextlib.AbstractContextManager[object]:
    """In the block, functions under `jit`, `scan` and the like run again, and JAX forgets nothing.

    Its caches would answer with the attributes, globals and draws of an earlier trace.
    """
    return _PART_OF_CACHE_KEYS(next(_UNUSED_KEYS))


def without_draws(trace: Callable[[], T], subject: str, things: Iterable[object]) -> T:
    """The result of `trace`, which can reach those `things`.

    One that draws is traced again, line by line. That finds the line, and lets pass what draws only
    once or from a fixed seed, as it would in any Python.
    """
    with _watching(things) as states:
        before, result = states(), trace()
        if (after := states()) == before:
            return result
        with uncached(), _lines_that_change(states) as lines:
            result = trace()
        if states() == after or not lines:
            return result
    raise UsageError(
        f"{subject} draws from Python's or NumPy's generator{diagnostics.place(*lines[0])}. That line "
        "runs once, so every episode would get the same numbers. Write jax.random.uniform(key, "
        "shape) or jax.random.normal(key, shape)."
    )


@contextlib.contextmanager
def _watching(things: Iterable[object]) -> Iterator[Callable[[], object]]:
    """Yields a function whose result changes with every draw, also from a new, unseeded generator."""
    kinds = (t for t in things if isinstance(t, _GENERATORS))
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
def _lines_that_change(states: Callable[[], object]) -> Iterator[list[tuple[str, int]]]:
    """Collects the lines of the user's that run in the block, and after which `states` differs."""
    found: list[tuple[str, int]] = []
    running: list[tuple[str, int]] = []  # the line of each of the user's frames, the innermost last
    last_states = states()

    def on_event(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal last_states
        if found or not diagnostics.is_users_frame(frame):
            return None
        if (now := states()) != last_states and running:
            found.append(running[-1])
        last_states = now
        if event != "call":
            running.pop()
        if event != "return":
            running.append((frame.f_code.co_filename, frame.f_lineno))
        return on_event

    debugger = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield found
    finally:
        sys.settrace(debugger)
