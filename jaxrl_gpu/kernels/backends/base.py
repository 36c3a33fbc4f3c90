"""What a back end is: a class of kernels, each made from a `Body` and called on a batch."""

import abc
import functools
import hashlib
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from jaxrl_gpu.kernels.backends import cache
from jaxrl_gpu.kernels.expand import expand, row_of
from jaxrl_gpu.kernels.graph.body import Body
from jaxrl_gpu.kernels.jaxprs.digest import digest, is_complete
from jaxrl_gpu.kernels.jaxprs.keys import as_words, is_key

Arrays = Sequence[jax.Array]
Shapes = Sequence[jax.ShapeDtypeStruct]


class Kernel(abc.ABC):
    """A jaxpr compiled for one platform. Making one raises `Unsupported` if it cannot be.

    Attributes:
        trusted: The test suite runs this back end's machine code. If not, no kernel of its is used
            before it has agreed with XLA on the device at hand.
        trial_size: The instances in one batch of a comparison with XLA.
        carried: This many first results take the places of the first arguments, in RAM too. A
            kernel reads an instance's rows before it writes any, and a loop then copies no state.
        rounds: For trials on a back end that is not trusted: an instance whose loops would go
            round more often than this writes nothing.
        read: The inputs that it reads, by their number among those that are not empty.
        name: Changes whenever the machine code does.
    """

    trusted: ClassVar[bool]
    trial_size: ClassVar[int]

    def __init__(
        self, jaxpr: ClosedJaxpr, platform: str, carried: int = 0, rounds: int | None = None
    ) -> None:
        self.jaxpr, self.carried, self.rounds = jaxpr, carried, rounds
        entry = _entry(jaxpr, (type(self).__name__, platform, rounds, self.target()))
        if entry and (stored := cache.read(entry)):
            self.operations, self.read, ir = json.loads(zlib.decompress(stored))
        else:
            body = expand(jaxpr, platform)
            self.operations, self.read, ir = body.operations, sorted(body.read), self.emit(body)
            if entry:
                text = json.dumps([self.operations, self.read, ir])
                cache.write(entry, zlib.compress(text.encode(), level=1))
        self.name = self.compile(ir)

    def target(self) -> object:
        """What the IR depends on besides the body."""
        return None

    @abc.abstractmethod
    def emit(self, body: Body) -> str:
        """Its LLVM IR."""

    @abc.abstractmethod
    def compile(self, ir: str) -> str:
        """Makes the machine code, or takes it from the cache, and returns its name."""

    @abc.abstractmethod
    def launch(self, inputs: Arrays, outputs: Shapes, aliases: dict[int, int]) -> Arrays:
        """The custom call on the body's buffers. `aliases` gives the output that replaces an input."""

    @classmethod
    @abc.abstractmethod
    def machine(cls, device: jax.Device) -> str | None:
        """What a kernel's results on `device` depend on besides its name, or None if unknown.

        Raises `Unsupported` if the device cannot run kernels.
        """

    def __call__(self, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        """Runs `size` instances. Each argument has a first axis of that length, or of 1."""
        avals = self.jaxpr.out_avals
        shapes = [jax.ShapeDtypeStruct((size, *row.shape), row.type) for row in map(row_of, avals)]
        inputs = [as_words(a) for a in args if a.size]
        outputs = [shape for shape in shapes if shape.size]
        carried = [a for a in args[: self.carried] if a.size]
        aliases = {k: k for k, a in enumerate(carried) if len(a) == size}
        results = iter(self.launch(inputs, outputs, aliases) if outputs else ())
        words = [next(results) if s.size else jnp.zeros(s.shape, s.dtype) for s in shapes]
        return [
            jax.random.wrap_key_data(a, impl="threefry2x32") if is_key(aval.dtype) else a
            for a, aval in zip(words, avals, strict=True)
        ]


def _entry(jaxpr: ClosedJaxpr, settings: object) -> str | None:
    """Where the cache keeps an expansion, which changes with the function's code and data."""
    if not is_complete(jaxpr):
        return None
    stream = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    identity = repr((digest(jaxpr), settings, own_code(), jax.__version__, stream))
    return f"expansion-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json.z"


@functools.cache
def own_code() -> str:
    """A digest of the compiler."""
    files = sorted(
        path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".ll")
    )
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
