"""`jax.random`'s own numbers, from a kernel on a CPU, where XLA runs the generator as a slow loop."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_gpu.kernels.primitive import Builtin, kernels_allowed

_PER_INSTANCE = 8
_MIN_SIZE = 256  # fewer numbers are not worth a kernel's compilation


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """`jax.random.normal` in float32."""
    return _draw(key, shape, jax.random.normal, _normal)


def gumbel(key: Array, shape: tuple[int, ...]) -> Array:
    """`jax.random.gumbel` in float32."""
    return _draw(key, shape, jax.random.gumbel, _gumbel)


def _uniform(key: Array, indices: Array, low: float) -> Array:
    """The numbers at those indices of `jax.random.uniform(key, minval=low)`."""
    words = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, indices))
    one = np.float32(1).view(np.uint32)
    fraction = ((words[:, 0] ^ words[:, 1]) >> 9 | one).view(jnp.float32) - 1
    return jnp.maximum(fraction * (np.float32(1) - low) + low, low)


def _normal(key: Array, indices: Array) -> Array:
    return math.sqrt(2) * jax.lax.erf_inv(_uniform(key, indices, np.nextafter(np.float32(-1), 0)))


def _gumbel(key: Array, indices: Array) -> Array:
    return -jnp.log(-jnp.log(_uniform(key, indices, float(np.finfo(np.float32).tiny))))


@functools.lru_cache(maxsize=8)
def _program(numbers: Callable[..., Array], *avals: jax.core.ShapedArray) -> Builtin:
    indices = np.arange(_PER_INSTANCE, dtype=np.uint32)
    return Builtin(lambda key, first: numbers(key, first + indices), avals)


def _draw(
    key: Array, shape: tuple[int, ...], plain: Callable[..., Array], numbers: Callable[..., Array]
) -> Array:
    size = math.prod(shape)

    def on_xla() -> Array:
        return plain(key, shape, jnp.float32)

    def instance(first: Array) -> Array:
        return _program(numbers, jax.typeof(key), jax.typeof(first))(key, first)

    def on_kernel() -> Array:
        firsts = jnp.arange(0, size, _PER_INSTANCE, dtype=jnp.uint32)
        return jax.vmap(instance)(firsts).ravel()[:size].reshape(shape)

    known = str(key.dtype) == "key<fry>" and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    if known and size >= _MIN_SIZE and kernels_allowed.value:
        return jax.lax.platform_dependent(cpu=on_kernel, default=on_xla)
    return on_xla()
