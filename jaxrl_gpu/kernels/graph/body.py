"""The function of one instance, as the back ends get it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxrl_gpu.kernels.graph.nodes import Graph
from jaxrl_gpu.kernels.graph.schedule import Block


class Row(NamedTuple):
    """One instance's part of a buffer. Its columns are its elements, in row-major order."""

    shape: tuple[int, ...]
    type: str

    @property
    def columns(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return int(self.type[1])


class Store(NamedTuple):
    """The node whose value goes to a column of an output."""

    node: int
    buffer: int
    column: int


@dataclass(frozen=True)
class Body:
    """A scheduled graph between rows of buffers. An input node is `("input", type, buffer, column)`.

    Attributes:
        inputs: With `outputs`, the buffers that are not empty. A key is two words in them.
        read: The inputs that it reads.
        operations: Its size, with each loop's body counted once.
    """

    graph: Graph
    block: Block
    inputs: list[Row]
    outputs: list[Row]
    stores: list[Store]
    read: frozenset[int]
    operations: int
