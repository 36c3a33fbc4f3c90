"""Calls a kernel on NumPy arrays without XLA, whose dispatch takes longer than a small batch does."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from jaxrl_gpu.kernels import native
from jaxrl_gpu.kernels.handler import OFFSETS
from jaxrl_gpu.kernels.kernel import Kernel


class DirectCall:
    """Each call reads `arguments` and overwrites `results`, on the calling thread.

    Keys are pairs of words. What the kernel carries is one array in both lists.
    """

    def __init__(self, kernel: Kernel, size: int) -> None:
        self.arguments, self.results = (
            [np.zeros((size, *shape), dtype) for shape, dtype in side] for side in kernel.stored
        )
        self.results[: kernel.carried] = self.arguments[: kernel.carried]
        self._height, self._kept = np.array([size], np.int64), list[np.ndarray]()
        self._lists = self._describe(self.arguments), self._describe(self.results)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self._function = signature(native.address(kernel.name, "alone"))

    def __call__(self) -> None:
        self._function(*self._lists)

    def _describe(self, arrays: Sequence[np.ndarray]) -> int:
        """The address of a list of XLA's buffer structs, with the two fields that a kernel reads."""
        filled = [array for array in arrays if array.size]
        structs = np.zeros((len(filled), 8), np.uintp)
        structs[:, OFFSETS["Buffer.data"] // 8] = [array.ctypes.data for array in filled]
        structs[:, OFFSETS["Buffer.dims"] // 8] = self._height.ctypes.data
        pointers = np.array([struct.ctypes.data for struct in structs], np.uintp)
        self._kept += [structs, pointers, *filled]
        return pointers.ctypes.data
