"""From the jaxpr of one instance to a function of a batch: expand, schedule, emit, compile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.kernels import native, rules  # noqa: F401  (importing the rules registers them)
from jaxrl_gpu.kernels.emit import emit_tile
from jaxrl_gpu.kernels.expand import Expander, Ids, type_of
from jaxrl_gpu.kernels.graph import KEY, U32, Unsupported
from jaxrl_gpu.kernels.keys import as_words, is_key
from jaxrl_gpu.kernels.schedule import count, schedule
from jaxrl_gpu.kernels.tiles import Layout, emit_batch

MAX_OPERATIONS = 300_000
"""The largest kernel, with each loop's body counted once. Larger ones compile for too long."""
MAX_SCALARS = 20_000
"""The most scalars that one instance takes and returns together. They pass through the stack."""


def _stored(aval: Any) -> tuple[tuple[int, ...], str]:
    """The shape and type of a value in XLA's buffers, where a key is two words."""
    type_ = type_of(aval.dtype)
    return ((*aval.shape, 2), U32) if is_key(aval.dtype) else (aval.shape, type_)


def _lay_out(avals: Sequence[Any], width: int) -> tuple[list[Layout], list[range]]:
    """The layouts of the buffers that are not empty, and the byte offset of every scalar."""
    layouts: list[Layout] = []
    offsets = []
    for shape, type_ in map(_stored, avals):
        layout = Layout(math.prod(shape), int(type_[1]), layouts[-1].end(width) if layouts else 0)
        step = layout.itemsize * width
        offsets.append(range(layout.offset, layout.offset + layout.columns * step, step))
        layouts += [layout] if layout.columns else []
    return layouts, offsets


class Kernel:
    """A jaxpr compiled for the CPU. Raises `Unsupported` if it cannot be.

    Attributes:
        carried: This many first results take the places of the first arguments, in memory too. A
            tile reads all its rows before it writes any, and a loop then copies no state.
    """

    def __init__(self, jaxpr: Any, carried: int = 0) -> None:
        if jaxpr.effects:
            raise Unsupported("it has a side effect, such as a callback, a print or a collective")
        self._ins, self._outs, width = jaxpr.in_avals, jaxpr.out_avals, native.host().width
        self.carried = carried
        self.stored = [list(map(_stored, side)) for side in (self._ins, self._outs)]
        inputs, input_offsets = _lay_out(self._ins, width)
        outputs, output_offsets = _lay_out(self._outs, width)
        scalars = sum(layout.columns for layout in inputs + outputs)
        if scalars > MAX_SCALARS:
            raise Unsupported(f"it takes and returns {scalars:,} scalars (limit {MAX_SCALARS:,})")

        x = Expander()
        with np.errstate(all="ignore"):
            args = [_load(x, *pair) for pair in zip(self._ins, input_offsets, strict=True)]
            results = map(_words, [x] * len(self._outs), self._outs, x.call(jaxpr, args))
        stores = [
            store
            for ids, offsets in zip(results, output_offsets, strict=True)
            for store in zip(ids.ravel().tolist(), offsets, strict=True)
        ]
        block, read = schedule(x.graph, [a for a, _ in stores])
        for k, offsets in enumerate(filter(None, input_offsets)):
            if read.isdisjoint(offsets):
                inputs[k] = inputs[k]._replace(columns=0)
        self.operations = count(block)
        if self.operations > MAX_OPERATIONS:
            raise Unsupported(f"it has {self.operations:,} operations (limit {MAX_OPERATIONS:,})")
        ir = emit_tile(x.graph, block, stores, width)
        ir += emit_batch(inputs, outputs, width, self.operations + 8 * scalars + 1)
        self.name = native.name_of(ir)
        native.register(self.name, ir)

    def __call__(self, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        """Runs `size` instances. Each argument has a first axis of that length, or of 1."""
        buffers = [as_words(a) for a in args if a.size]
        shapes = [jax.ShapeDtypeStruct((size, *s), t) for s, t in self.stored[1]]
        filled = [shape for shape in shapes if shape.size]
        carried = [a for a in args[: self.carried] if a.size]
        aliases = {k: k for k, a in enumerate(carried) if len(a) == size}
        call = jax.ffi.ffi_call(self.name, filled, input_output_aliases=aliases)
        results = iter(call(*buffers) if filled else ())
        words = [next(results) if s.size else jax.numpy.zeros(s.shape, s.dtype) for s in shapes]
        return [
            jax.random.wrap_key_data(a, impl="threefry2x32") if is_key(aval.dtype) else a
            for a, aval in zip(words, self._outs, strict=True)
        ]


def _load(x: Expander, aval: Any, offsets: range) -> Ids:
    shape, type_ = _stored(aval)
    ids = x.pack([x.graph.node("input", type_, offset) for offset in offsets], shape)
    return x.map("pair", KEY, ids[..., 0], ids[..., 1]) if is_key(aval.dtype) else ids


def _words(x: Expander, aval: Any, ids: Ids) -> Ids:
    return rules.random.unwrap(x, None, ids) if is_key(aval.dtype) else ids
