"""JAX's threefry generator, bit for bit. A key is one 64-bit node."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxrl_gpu.kernels.expand import regions
from jaxrl_gpu.kernels.expand.expander import Expander, Ids, rule, type_of
from jaxrl_gpu.kernels.graph.nodes import KEY, U32, Unsupported
from jaxrl_gpu.kernels.graph.scalar import Scalar, convert
from jaxrl_gpu.kernels.jaxprs.traversal import result_of

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
MIN_LOOPED = 6  # a stream of this many blocks is a loop
MIN_LOOPED_IF_SMALL = 32
"""The minimum in a small kernel, which compiles quickly anyway. A loop runs at half the speed."""


def _halves(key: Scalar) -> tuple[Scalar, Scalar]:
    return key.apply("first", to=U32), key.apply("second", to=U32)


def _threefry(key: Scalar, counter: Scalar) -> Scalar:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011) on a 32-bit counter."""
    first, second = _halves(key)
    schedule = (first, second, first ^ second ^ _PARITY)
    a, b = first, counter + second
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    return a.apply("pair", b, to=KEY)


def _stream(
    x: Expander, keys: Ids, shape: Sequence[int], finish: Callable[[Scalar], Scalar]
) -> Ids:
    if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        raise Unsupported("it draws random numbers with jax_threefry_partitionable off")
    count = math.prod(shape)
    counters = x.lift(np.arange(count), U32)

    def block(_: list[Ids], counter: list[Ids]) -> tuple[list[Ids], list[Ids]]:
        return [], [x.apply(lambda *pair: finish(_threefry(*pair)), keys, counter[0])]

    minimum = MIN_LOOPED_IF_SMALL if x.planner.small else MIN_LOOPED
    if count >= minimum and not x.known(keys):
        _, (blocks,) = regions.scan(x, count, block, [], [counters])
    else:
        _, (blocks,) = block([], [counters.reshape(count, *[1] * keys.ndim)])
    return np.moveaxis(blocks, 0, -1).reshape((*keys.shape, *shape))


@rule("random_wrap")
def _wrap(x: Expander, eqn: JaxprEqn, words: Ids) -> Ids:
    return x.keys(words)


@rule("random_unwrap")
def _unwrap(x: Expander, eqn: JaxprEqn, keys: Ids) -> Ids:
    return x.words(keys)


@rule("random_seed")
def _seed(x: Expander, eqn: JaxprEqn, seeds: Ids) -> Ids:
    def key(seed: Scalar) -> Scalar:
        high = seed >> 32 if seed.type[1] == "8" else seed.like(0)
        return convert(high, U32).apply("pair", convert(seed, U32), to=KEY)

    return x.apply(key, seeds)


@rule("random_fold_in")
def _fold_in(x: Expander, eqn: JaxprEqn, keys: Ids, data: Ids) -> Ids:
    return x.apply(lambda key, value: _threefry(key, convert(value, U32)), keys, data)


@rule("random_split")
def _split(x: Expander, eqn: JaxprEqn, keys: Ids) -> Ids:
    return _stream(x, keys, eqn.params["shape"], lambda block: block)


@rule("random_bits")
def _bits(x: Expander, eqn: JaxprEqn, keys: Ids) -> Ids:
    if len(eqn.outvars) != 1 or eqn.params.get("num_streams") not in (None, 1):
        raise Unsupported("it uses 'random_bits' with several streams")
    aval = result_of(eqn)
    type_ = type_of(aval.dtype)

    def narrow(block: Scalar) -> Scalar:
        first, second = _halves(block)
        return block if type_ == KEY else convert(first ^ second, type_)

    return _stream(x, keys, eqn.params["shape"], narrow).reshape(aval.shape)
