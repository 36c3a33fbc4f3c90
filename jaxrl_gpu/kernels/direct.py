"""Calls a kernel on NumPy arrays without XLA, whose dispatch can take as long as the batch does."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxrl_gpu.kernels import native
from jaxrl_gpu.kernels.handler import OFFSETS
from jaxrl_gpu.kernels.kernel import Kernel

_OPERATIONS_PER_THREAD = 120_000
"""Less work than this, about 60 µs, is done sooner than Python can hand it to another thread."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class DirectCall:
    """Each call reads `arguments` and overwrites `results`. Threads share a large batch by rows.

    Keys are pairs of words. What the kernel carries is one array in both lists.
    """

    def __init__(self, kernel: Kernel, size: int) -> None:
        self.arguments, self.results = (
            [np.zeros((size, *shape), dtype) for shape, dtype in side] for side in kernel.stored
        )
        self.results[: kernel.carried] = self.arguments[: kernel.carried]
        width = native.host().width
        tiles = -(-size // width)
        threads = max(min(cores(), tiles, tiles * kernel.operations // _OPERATIONS_PER_THREAD), 1)
        bounds = [k * tiles // threads * width for k in range(threads + 1)]
        self._kept: list[np.ndarray] = []
        self._own, *self._others = (
            [
                self._describe([a[start:end] for a in side])
                for side in (self.arguments, self.results)
            ]
            for start, end in itertools.pairwise(bounds)
        )
        self._pool = ThreadPoolExecutor(threads)  # which starts a thread only when it gets work
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self._function = signature(native.address(kernel.name, "alone"))

    def __call__(self) -> None:
        running = [self._pool.submit(self._run, lists) for lists in self._others]
        try:
            self._run(self._own)
        finally:
            for each in running:
                each.result()

    def _run(self, lists: Sequence[int]) -> None:
        """A method, so that the arrays live for as long as any thread has work in them."""
        self._function(*lists)

    def _describe(self, arrays: Sequence[np.ndarray]) -> int:
        """The address of a list of XLA's buffer structs, with the two fields that a kernel reads."""
        filled, height = [a for a in arrays if a.size], np.array([len(arrays[0])], np.int64)
        structs = np.zeros((len(filled), 8), np.uintp)
        structs[:, OFFSETS["Buffer.data"] // 8] = [array.ctypes.data for array in filled]
        structs[:, OFFSETS["Buffer.dims"] // 8] = height.ctypes.data
        pointers = np.array([struct.ctypes.data for struct in structs], np.uintp)
        self._kept += [height, structs, pointers, *filled]
        return pointers.ctypes.data
