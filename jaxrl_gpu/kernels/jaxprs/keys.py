"""Between JAX's typed PRNG keys and the 32-bit words that buffers and checkpoints hold."""

import jax
from jax.typing import DTypeLike


def is_key(dtype: DTypeLike) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def as_words(array: jax.Array) -> jax.Array:
    """A key's data, or any other array as it is."""
    return jax.random.key_data(array) if is_key(array.dtype) else array


def typed_key(key: jax.Array) -> jax.Array:
    """Accepts the keys of `jax.random.PRNGKey` as well as those of `jax.random.key`."""
    return key if is_key(key.dtype) else jax.random.wrap_key_data(key)
