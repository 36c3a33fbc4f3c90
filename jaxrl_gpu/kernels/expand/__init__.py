"""From the jaxpr of one instance to its scalar graph, by one rule for each primitive."""

import functools
import itertools

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from jaxrl_gpu.kernels.expand import rules, size
from jaxrl_gpu.kernels.expand.expander import Expander, Ids, type_of
from jaxrl_gpu.kernels.expand.plan import Plans
from jaxrl_gpu.kernels.graph.body import Body, Row, Store
from jaxrl_gpu.kernels.graph.nodes import U32, Unsupported
from jaxrl_gpu.kernels.graph.schedule import Scheduler
from jaxrl_gpu.kernels.jaxprs.keys import is_key

MAX_OPERATIONS = 300_000
"""The largest kernel, with each loop's body counted once. Larger ones compile for too long."""
MAX_ESTIMATE = 900_000
"""The same before any are simplified away, as two in three of a robot's are."""
LARGEST_WRITTEN_OUT = 300_000
"""A kernel whose estimate is higher than this gets loops."""
LARGEST_SMALL = 5_000
MAX_SCALARS = 20_000
"""The most scalars that one instance takes and returns together. They pass through the stack."""


def row_of(aval: ShapedArray) -> Row:
    """A value as XLA's buffers hold it, where a key is two words."""
    type_ = type_of(aval.dtype)
    return Row((*aval.shape, 2), U32) if is_key(aval.dtype) else Row(aval.shape, type_)


def expand(jaxpr: ClosedJaxpr, platform: str) -> Body:
    """Raises `Unsupported` if the jaxpr cannot be a kernel.

    The platform only chooses among the branches of `lax.platform_dependent`.
    """
    inputs = [row_of(aval) for aval in jaxpr.in_avals if aval.size]
    outputs = [row_of(aval) for aval in jaxpr.out_avals if aval.size]
    scalars = sum(row.columns for row in inputs + outputs)
    if scalars > MAX_SCALARS:
        raise Unsupported(f"it takes and returns {scalars:,} scalars (limit {MAX_SCALARS:,})")

    x, buffers = Expander(platform), itertools.count()
    parts = _plan(x.plans, jaxpr)
    with np.errstate(all="ignore"):
        args = [_load(x, a, next(buffers)) if a.size else x.zeros(a) for a in jaxpr.in_avals]
        pairs = zip(jaxpr.out_avals, x.call(jaxpr, args), strict=True)
        words = functools.partial(rules.random.unwrap, x, None)
        results = [words(ids) if is_key(aval.dtype) else ids for aval, ids in pairs if aval.size]
    stores = [
        Store(node, buffer, column)
        for buffer, ids in enumerate(results)
        for column, node in enumerate(ids.ravel().tolist())
    ]
    scheduler = Scheduler(x.graph, [store.node for store in stores])
    if (operations := scheduler.operations()) > MAX_OPERATIONS:
        amount = f"{operations:,} operations (limit {MAX_OPERATIONS:,})"
        raise Unsupported(f"it has {amount}: {size.describe(parts)}")
    return Body(x.graph, scheduler.order(), inputs, outputs, stores, scheduler.read(), operations)


def _plan(plans: Plans, jaxpr: ClosedJaxpr) -> size.Parts:
    """Decides between loops and none, and refuses at once what is too large either way."""
    unknown = [False] * len(jaxpr.in_avals)
    parts = size.estimate(plans, jaxpr, unknown)
    plans.small = parts.total() <= LARGEST_SMALL
    if parts.total() > LARGEST_WRITTEN_OUT:
        plans.compact = True
        parts = size.estimate(plans, jaxpr, unknown)
    if (estimate := parts.total()) > MAX_ESTIMATE:
        amount = f"about {estimate:,} operations before simplification (limit {MAX_ESTIMATE:,})"
        raise Unsupported(f"it has {amount}: {size.describe(parts)}")
    return parts


def _load(x: Expander, aval: ShapedArray, buffer: int) -> Ids:
    row = row_of(aval)
    nodes = [x.graph.node("input", row.type, buffer, column) for column in range(row.columns)]
    ids = x.pack(nodes, row.shape)
    return rules.random.wrap(x, None, ids) if is_key(aval.dtype) else ids
