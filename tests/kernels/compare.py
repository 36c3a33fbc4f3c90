"""Runs a function as a kernel and through XLA, and compares the two."""

import re

import jax
import numpy as np

from jaxrl_gpu.kernels import fuse
from jaxrl_gpu.kernels.backends.platforms import default_platform
from jaxrl_gpu.kernels.primitive import Program

QUICK_COMPILE = {"xla_backend_optimization_level": 1}  # at 0, XLA itself has given NaNs


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def kernels_in(lowered):
    """The calls of CPU kernels, of CUDA kernels, and of the emulator's."""
    targets = r'jaxrl_gpu_|"?__gpu\$xla\.gpu\.ptx|xla_buffer_python'
    return len(re.findall(rf"custom_call @({targets})", lowered.as_text()))


def on_kernel(function, *args):
    lowered = jax.jit(jax.vmap(fuse(function))).lower(*args)
    assert kernels_in(lowered)
    return lowered.compile(QUICK_COMPILE)(*args)


def on_xla(function, *args):
    return jax.jit(jax.vmap(function), compiler_options=QUICK_COMPILE)(*args)


def operations(function, *args):
    return Program(function, args, "function").kernel(default_platform()).operations


def _numbers(a):
    is_key = jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(a) if is_key else a)


def assert_same(actual, expected, rtol=1e-5, atol=1e-5):
    """Equal trees, shapes and dtypes; exact integers, booleans and keys; close floats."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    failures = []
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        a, b = _numbers(a), _numbers(b)
        same = np.isclose(a, b, rtol, atol, equal_nan=True) if a.dtype.kind == "f" else a == b
        if not same.all():
            first = np.argwhere(~same)[0].tolist()
            failures.append(f"{name} from {first}: {a[~same][:4]}, not {b[~same][:4]}")
    assert not failures, "\n".join(failures)


def assert_matches_vmap(function, *args, **tolerances):
    assert_same(on_kernel(function, *args), on_xla(function, *args), **tolerances)
