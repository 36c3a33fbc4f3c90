"""Loops and branches in the form that suits the platform that a program is lowered for.

A CPU is fastest when it skips work. On a GPU the host decides every branch and every loop of unknown
length, and waits for the device to do so; and each small array that is written costs a launch.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxrl_gpu.support.trees import T, where

U = TypeVar("U")
Row = TypeVar("Row")


def waits_for_the_host(device: jax.Device) -> bool:
    return device.platform == "gpu"


def by_platform(*, gpu: Callable[[], T], other: Callable[[], T]) -> T:
    """Two ways to the same result. Both are traced, and only one is compiled."""
    return jax.lax.platform_dependent(cuda=gpu, rocm=gpu, default=other)


def when(condition: jax.Array | bool, change: Callable[[T], T], state: T) -> T:
    """`change(state)` if `condition`, else `state`. A GPU computes it either way."""
    if isinstance(condition, bool):
        return change(state) if condition else state
    change = jax.jit(change)  # so that it is traced once
    return by_platform(
        gpu=lambda: where(condition, change(state), state),
        other=lambda: jax.lax.cond(condition, change, lambda same: same, state),
    )


def together(tree: T) -> T:
    """`tree` again. A GPU holds it as one array, so that XLA joins the passes that read its parts."""

    def joined() -> T:
        vector, unflatten = ravel_pytree(tree)
        return unflatten(jax.lax.optimization_barrier(vector))

    return by_platform(gpu=joined, other=lambda: tree)


def scan(
    step: Callable[[T, Row], tuple[T, U]], start: T, inputs: Row, unroll: int = 1
) -> tuple[T, U]:
    """`jax.lax.scan`. A GPU stacks one array of each dtype, however many the step gives.

    Only a GPU unrolls it, so that steps share the launches that do not depend on the carry.
    """
    step, first = jax.jit(step), jax.tree.map(lambda a: a[0], inputs)
    traced, (_, shapes) = jax.make_jaxpr(step, return_shape=True)(start, first)
    leaves, tree = jax.tree.flatten(shapes)
    groups: dict[object, list[int]] = {}

    def pack(carry: T, row: Row) -> tuple[T, list[jax.Array]]:
        carry, outputs = step(carry, row)
        arrays = [array.ravel() for array in jax.tree.leaves(outputs)]
        groups.clear()
        for k, array in enumerate(arrays):
            groups.setdefault(kind_of(array), []).append(k)
        return carry, [jnp.concatenate([arrays[k] for k in group]) for group in groups.values()]

    def packed() -> tuple[T, U]:
        end, stacks = jax.lax.scan(pack, start, inputs, unroll=unroll)
        outputs = list(leaves)
        for group, stack in zip(groups.values(), stacks, strict=True):
            ends = np.cumsum([leaves[k].size for k in group])
            for k, part in zip(group, jnp.split(stack, ends[:-1], axis=1), strict=True):
                outputs[k] = part.reshape(len(stack), *leaves[k].shape)
        return end, jax.tree.unflatten(tree, outputs)

    def plain() -> tuple[T, U]:
        return jax.lax.scan(step, start, inputs)

    # One step has nothing to stack, and `vmap` refuses a callback under any choice of branches.
    if len(jax.tree.leaves(inputs)[0]) == 1 or traced.effects:
        return plain()
    return by_platform(gpu=packed, other=plain)


def kind_of(array: jax.Array) -> object:
    """Its type but for the shape: the dtype, and under `shard_map` whether devices may differ."""
    return jax.typeof(array.ravel()[:0])
