"""Expands the jaxpr of one instance into a scalar graph, by a rule in `rules/` for each primitive."""

import itertools

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from jaxrl_gpu.kernels.expand import rules  # noqa: F401
from jaxrl_gpu.kernels.expand.expander import Expander, Ids, type_of
from jaxrl_gpu.kernels.graph.nodes import U32, Unsupported
from jaxrl_gpu.kernels.graph.schedule import BufferSpec, KernelBody, OutputStore, Scheduler
from jaxrl_gpu.kernels.jaxprs.keys import is_key

MAX_OPERATIONS = 300_000
"""The largest kernel, with each loop's body counted once. Larger ones compile for too long."""
MAX_SCALARS = 20_000
"""The most scalars that one instance takes and returns together. They pass through the stack."""


def buffer_spec(aval: ShapedArray) -> BufferSpec:
    """A value as XLA's buffers hold it, where a key is two words."""
    type_, key = type_of(aval.dtype), is_key(aval.dtype)
    return BufferSpec((*aval.shape, 2), U32) if key else BufferSpec(aval.shape, type_)


def expand(jaxpr: ClosedJaxpr, platform: str) -> KernelBody:
    """The scheduled graph of a jaxpr, with the branches for `platform`. May raise `Unsupported`."""
    inputs = [buffer_spec(aval) for aval in jaxpr.in_avals if aval.size]
    outputs = [buffer_spec(aval) for aval in jaxpr.out_avals if aval.size]
    scalars = sum(row.columns for row in inputs + outputs)
    if scalars > MAX_SCALARS:
        raise Unsupported(f"it takes and returns {scalars:,} scalars (limit {MAX_SCALARS:,})")

    x, buffers = Expander(jaxpr, platform), itertools.count()
    with np.errstate(all="ignore"):
        args = [_load(x, a, next(buffers)) if a.size else x.zeros(a) for a in jaxpr.in_avals]
        pairs = zip(jaxpr.out_avals, x.call(jaxpr, args), strict=True)
        results = [x.words(ids) if is_key(a.dtype) else ids for a, ids in pairs if a.size]
    stores = [
        OutputStore(node, buffer, column)
        for buffer, ids in enumerate(results)
        for column, node in enumerate(ids.ravel().tolist())
    ]
    scheduler = Scheduler(x.graph, [store.node for store in stores])
    if (operations := scheduler.operations()) > MAX_OPERATIONS:
        amount = f"{operations:,} operations (limit {MAX_OPERATIONS:,})"
        raise Unsupported(f"it has {amount}: {x.planner.hot_spots()}")
    return KernelBody(
        graph=x.graph,
        block=scheduler.order(),
        inputs=inputs,
        outputs=outputs,
        stores=stores,
        read=scheduler.inputs_read(),
        operations=operations,
    )


def _load(x: Expander, aval: ShapedArray, buffer: int) -> Ids:
    row = buffer_spec(aval)
    nodes = [x.graph.node("input", row.type, owner=buffer, slot=k) for k in range(row.columns)]
    ids = x.pack(nodes, row.shape)
    return x.keys(ids) if is_key(aval.dtype) else ids
