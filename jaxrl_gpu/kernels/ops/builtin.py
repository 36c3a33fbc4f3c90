"""Built-in functions that have a kernel on the CPU."""

import contextlib
from collections.abc import Callable, Sequence

from jax import Array

from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.primitive import Program

Native = Callable[[int, Sequence[Array]], list[Array]]
"""Maps a number of instances and their operands to their results. It may raise `Unsupported`."""


class Builtin(Program):
    """A program that the tests compare with XLA, so it is not verified, and falls back silently.

    Args:
        native: The kernel, if it is not the one that `function` expands to.
    """

    def __init__(
        self, function: Callable[..., object], args: Sequence[object], native: Native | None = None
    ) -> None:
        super().__init__(function, args, "built-in")
        self._native = native

    def on(self, platform: str, size: int, args: Sequence[Array]) -> list[Array]:
        if platform == "cpu" and size:
            with contextlib.suppress(Unsupported):
                return (self._native or self.kernel(platform))(size, args)
        return self.on_xla(size, args)
