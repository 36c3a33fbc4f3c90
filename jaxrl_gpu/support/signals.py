"""Lets a run save before Ctrl-C or SIGTERM ends it."""

import contextlib
import signal
import threading
from collections.abc import Collection, Iterator
from typing import Any


@contextlib.contextmanager
def deferred(held: Collection[int], absorbed: Collection[int]) -> Iterator[list[int]]:
    """Holds back the first of the `held` signals until the block ends. A second one acts at once.

    Yields the list of those received. An `absorbed` signal is not raised again after the block.
    """
    received: list[int] = []
    handlers: dict[int, Any] = {}

    def release() -> None:
        while handlers:
            signal.signal(*handlers.popitem())

    def hold(number: int, frame: object) -> None:
        received.append(number)
        release()

    if threading.current_thread() is threading.main_thread():
        for number in held:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                handlers[number] = signal.signal(number, hold)
    try:
        yield received
    finally:
        release()
    if received and received[0] not in absorbed:
        signal.raise_signal(received[0])
