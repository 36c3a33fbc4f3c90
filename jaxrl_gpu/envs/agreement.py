"""Compares an environment's kernel with XLA, and decides which of the two a run uses."""

from __future__ import annotations

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.envs.episodes import Episodes
from jaxrl_gpu.envs.registry import make_pure
from jaxrl_gpu.errors import UsageError, whole
from jaxrl_gpu.kernels import cache

TOLERANCE = 1e-3
_FIRST_USE_SIZE = 16
"""Few enough that JAX 0.10 does not split a Cholesky among threads, which can hang two cores."""
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


class Agreement(NamedTuple):
    """How far a kernel is from XLA after one step from the same state.

    One step's difference is the largest |kernel - XLA| / (1 + |XLA|) over the observation, the
    reward and the endings. Contacts amplify rounding in a few steps, so the median is judged.

    Attributes:
        median: Over the steps, or over the resets if that is larger.
        largest: Over both.
    """

    median: float
    largest: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.median <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok


def check_fused(
    env: Any, *, num_envs: int = 32, steps: int = 20, tolerance: float = TOLERANCE, seed: int = 0
) -> Agreement:
    """Compares the kernel with XLA along a rollout of random actions.

    Raises:
        UsageError: The environment has no kernel. The message says why.
    """
    num_envs, steps = whole("num_envs", num_envs), whole("steps", steps)
    episodes = Episodes(make_pure(env))
    if refusal := _compile(episodes):
        raise UsageError(f"{episodes.task.name} cannot be fused because {refusal}.")
    return _compare(episodes, num_envs, steps, tolerance, seed)


def platform() -> str:
    """Where programs run by default, which `jax.default_device` can change."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()


def choose_path(episodes: Episodes) -> None:
    """Compiles and checks the kernels, or sends the programs through XLA. Acts only once."""
    with episodes.lock:
        if not episodes.settled:
            if (refusal := _refusal(episodes)) is not None:
                episodes.step.refuse(refusal, episodes.task.fuse and platform() == "cpu")
                episodes.reset.refuse(refusal, warn=False)
            episodes.settled = True


def _refusal(episodes: Episodes) -> str | None:
    if not episodes.task.fuse:
        return "fuse=False"
    if platform() != "cpu" and episodes.task.checked:
        return None  # compiled only if something is lowered for the CPU after all
    if platform() != "cpu":
        return f"the default device is a {platform().upper()}"
    if episodes.step.captured:
        return "it closes over traced values, so its kernel cannot be checked"
    if (refusal := _compile(episodes)) or episodes.task.checked:
        return refusal
    kernel = episodes.step.kernel()
    assert kernel is not None
    entry = f"{kernel.name}-{jax.__version__}.json"
    if (stored := cache.read(entry)) is None:
        with jax.core.eval_context():
            stored = json.dumps(
                _compare(episodes, _FIRST_USE_SIZE, 20, TOLERANCE, 0).median
            ).encode()
        cache.write(entry, stored)
    if (median := json.loads(stored)) <= TOLERANCE:
        return None
    return f"its kernel differs from XLA by {median:.1e} after a step (tolerance {TOLERANCE:.0e})"


def _compile(episodes: Episodes) -> str | None:
    """Compiles both kernels. One is expanded in Python while LLVM works on the other."""
    with ThreadPoolExecutor(1) as pool:
        reset = pool.submit(episodes.reset.kernel, warn=False)
        episodes.step.kernel(warn=False)
        reset.result()
    return episodes.step.refusal or episodes.reset.refusal


def differences(kernel: Any, xla: Any) -> np.ndarray:
    def rows(tree: Any) -> np.ndarray:
        return np.hstack([np.asarray(a, float).reshape(len(a), -1) for a in jax.tree.leaves(tree)])

    return np.max(np.abs(rows(kernel) - rows(xla)) / (1 + np.abs(rows(xla))), axis=1)


def _compare(episodes: Episodes, size: int, steps: int, tolerance: float, seed: int) -> Agreement:
    index, program = jnp.arange(size, dtype=jnp.uint32), episodes.step
    on_kernel = jax.jit(jax.vmap(program, (0, None, 0, 0)))

    @functools.partial(jax.jit, compiler_options=_QUICK_TO_COMPILE)
    def on_xla(envs: Any, key: jax.Array, *args: Any) -> Any:
        results = program.on_xla(size, jax.tree.leaves((envs, key[None], args)))
        return jax.tree.unflatten(jax.tree.structure(program.out_shape), results)

    reset_key, *keys = jax.random.split(jax.random.key(seed), 2 * steps + 1)
    envs, _ = jax.jit(jax.vmap(episodes.reset, (None, 0)))(reset_key, index)
    found = []
    for step_key, action_key in zip(keys[::2], keys[1::2], strict=True):
        action = episodes.task.action_space.sample(action_key, (size,))
        expected = on_xla(envs, step_key, index, action)[1]
        envs, transition = on_kernel(envs, step_key, index, action)
        found.append(differences(transition[1:6], expected[1:6]))
    # An unsound environment is reset, so this step compares the resets.
    args = envs._replace(sound=jnp.zeros(size, bool)), reset_key, index, action
    resets = differences(on_kernel(*args)[1].obs, on_xla(*args)[1].obs)
    median = max(np.median(found), np.median(resets))
    return Agreement(float(median), float(max(np.max(found), resets.max())), tolerance)
