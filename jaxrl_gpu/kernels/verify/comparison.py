"""Runs a kernel and XLA on the same arguments, and measures how far apart they are."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike

from jaxrl_gpu.kernels.jaxprs.keys import as_words
from jaxrl_gpu.kernels.jaxprs.lapack import without_hangs
from jaxrl_gpu.kernels.jaxprs.traversal import bind, rewrite
from jaxrl_gpu.kernels.traced import TracedFunction

TOLERANCE = 1e-3
MAX_WRONG = 0.03
"""A contact that one side just makes and the other just misses spoils up to 0.3% of robots' steps."""
MIN_COMPARED = 200
"""Enough that one wrong result in ten exceeds `MAX_WRONG` in all but 1 verification of 5,000."""
_PATIENCE = 5
"""While results are NaN, a verification runs for up to this many times the rounds that it needs."""
_MAX_MEDIAN = 100
"""In tolerances. Rounding alone moves a robot's step on a height field by up to 30. Where it moves
results further than this, the comparison shows too little to pass."""
_MAX_PERTURBATIONS = 16

_QUICK_TO_COMPILE: dict[str, dict[str, str | int | bool]] = {
    # At level 0, XLA has given NaNs that no other level does.
    "cpu": {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True},
    "cuda": {"xla_gpu_autotune_level": 0},
}
if jax.__version_info__ < (0, 11):  # which still has the older code generator
    _QUICK_TO_COMPILE["cpu"]["xla_cpu_use_fusion_emitters"] = False


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How far a kernel is from XLA after one step from the same state. True if it is `ok`.

    Steps and resets are judged separately, and each figure is the worse of the two.

    Attributes:
        median: The median difference. There is one difference for each environment and step.
        largest: The largest difference. Contacts can amplify rounding far past the tolerance.
        tolerance: The difference up to which a result counts as equal.
        wrong: The fraction of differences above the tolerance that rounding does not explain.
        compared: The number of differences. Results that are NaN on both sides are left out.
    """

    median: float
    largest: float
    tolerance: float
    wrong: float
    compared: int

    @property
    def ok(self) -> bool:
        return self._is_close and self.compared >= MIN_COMPARED

    @property
    def _is_close(self) -> bool:
        return self.wrong <= MAX_WRONG and self.median <= _MAX_MEDIAN * self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self._is_close and not self.ok:
            return (
                f"could be compared with XLA in only {self.compared} finite results, which is "
                f"inconclusive: it takes {MIN_COMPARED}"
            )
        return (
            f"differs from XLA by {self.median:.1e} at the median, and by more than "
            f"{self.tolerance:.0e} in {self.wrong:.0%} of its results"
        )


class Verification:
    """Comparisons with XLA on the default device, which is of `platform`, in batches of `size`.

    Each array among the arguments has a first axis of that length, or of 1 if it is shared.
    """

    def __init__(self, platform: str, size: int, tolerance: float = TOLERANCE) -> None:
        self.platform, self.size, self.tolerance = platform, size, tolerance
        self.random = np.random.default_rng(0)
        self._both_ways = functools.cache(self._jit_both_ways)
        self._differences: dict[str, list[float]] = defaultdict(list)
        self._wrong: dict[str, list[bool]] = defaultdict(list)

    def run(self, program: TracedFunction, *args: object) -> Any:
        """Returns the kernel's results, without a comparison."""
        on_kernel, _ = self._both_ways(program)
        return program.unflatten(on_kernel(jax.tree.leaves(args)))

    def rounds(self, group: str = "", planned: int = 1) -> Iterator[int]:
        """Numbers the `planned` comparisons, and then more while `group` has too few results."""
        needed = math.ceil(MIN_COMPARED / self.size)
        for number in range(max(planned, _PATIENCE * needed)):
            if number >= planned and len(self._wrong[group]) >= MIN_COMPARED:
                return
            yield number

    def compare(
        self,
        program: TracedFunction,
        *args: object,
        group: str = "",
        diverged: Callable[[Any], ArrayLike] = lambda results: False,
    ) -> Any:
        """Compares one batch of a `group`, and returns the kernel's results. `diverged` finds masked NaNs."""
        (on_kernel, on_xla), operands = self._both_ways(program), jax.tree.leaves(args)
        results, expected = on_kernel(operands), on_xla(jnp.uint32(0), operands)
        found = differences(results, expected, program.state_size, self.size)
        wrong = found > self.tolerance
        # Where XLA itself moves that far for a change in the last bits, rounding is the cause.
        for _ in range(_MAX_PERTURBATIONS):
            if not wrong.any():
                break
            seed = jnp.uint32(self.random.integers(2**32))
            moved = on_xla(seed, [perturb(a, self.random) for a in operands])
            wrong &= found > 10 * differences(moved, expected, program.state_size, self.size)
        skipped = np.asarray(diverged(program.unflatten(expected))) | np.zeros(self.size, bool)
        for array in expected[program.state_size :]:  # a state may hold NaNs that nothing reads
            if array.size and jnp.issubdtype(array.dtype, jnp.floating):
                skipped |= np.isnan(array).reshape(self.size, -1).any(1)
        self._differences[group] += found[wrong | ~skipped].tolist()
        self._wrong[group] += wrong[wrong | ~skipped].tolist()
        return program.unflatten(results)

    def agreement(self) -> Agreement:
        return Agreement(
            median=max(float(np.median(group or 0)) for group in self._differences.values()),
            largest=max(max(group, default=0.0) for group in self._differences.values()),
            tolerance=self.tolerance,
            wrong=max(float(np.mean(group or 0)) for group in self._wrong.values()),
            compared=min(map(len, self._wrong.values())),
        )

    def _jit_both_ways(self, program: TracedFunction) -> tuple[Callable, Callable]:
        def on_xla(seed: Array, args: list[Array]) -> list[Array]:
            batch = without_hangs(self.platform, functools.partial(program.reference, self.size))
            return run_perturbed(jax.make_jaxpr(batch)(args), seed, args)

        on_kernel = jax.jit(functools.partial(program.on_kernel, self.platform, self.size))
        return on_kernel, jax.jit(on_xla, compiler_options=_QUICK_TO_COMPILE[self.platform])


def differences(
    kernel: Sequence[Array], xla: Sequence[Array], state_size: int, size: int
) -> np.ndarray:
    """For each of `size` instances, the largest |kernel - XLA| / (1 + |XLA|) over all its results.

    The first `state_size` arrays hold a solver's accelerations, which have the rounding errors of
    the largest one, magnified by stiff contacts. So there |XLA| is that of the array's largest
    element, and a difference counts a tenth. Unequal integers differ by 1, and a number differs
    infinitely from a NaN or an infinity.
    """
    worst = np.zeros(size)
    for k, pair in enumerate(zip(kernel, xla, strict=True)):
        if not pair[0].size:
            continue
        ours, theirs = (np.asarray(as_words(a)).reshape(size, -1) for a in pair)
        if theirs.dtype.kind != "f":
            worst = np.maximum(worst, (ours != theirs).any(1))
            continue
        finite = np.isfinite(theirs)
        mismatch = (finite != np.isfinite(ours)) | (np.isinf(theirs) & (ours != theirs))
        worst[mismatch.any(1)] = np.inf
        ours, theirs = (np.where(finite, a, 0).astype(float) for a in (ours, theirs))
        scale = 10 * (1 + abs(theirs).max(1, keepdims=True)) if k < state_size else 1 + abs(theirs)
        worst = np.fmax(worst, (abs(ours - theirs) / scale).max(1))
    return worst


def perturb(array: Array, random: np.random.Generator) -> Array:
    """Changes the last bits of floats, to measure the conditioning of a function of them."""
    if array.dtype not in (np.float32, np.float64):
        return array
    change = np.finfo(array.dtype).eps * random.choice([-2, -1, 1, 2], array.shape)
    return jnp.asarray(np.asarray(array) * (1 + change), array.dtype)


def run_perturbed(closed: core.ClosedJaxpr, seed: Array, args: Sequence[Array]) -> list[Array]:
    """Evaluates a jaxpr. Each seed but 0 perturbs its random floats, a reset's only inputs.

    Floats that are drawn inside a `scan` or a `cond` are not perturbed.
    """
    return rewrite(closed, args, functools.partial(_perturb_draws, seed), matches=_is_a_draw)


def _is_a_draw(eqn: core.JaxprEqn) -> bool:
    """JAX makes a random float by filling the mantissa of 1.0 with random bits."""
    if eqn.primitive.name != "bitcast_convert_type":
        return False
    return jnp.issubdtype(eqn.params["new_dtype"], jnp.floating)


def _perturb_draws(seed: Array, eqn: core.JaxprEqn, operands: list[Array]) -> list[Array]:
    if _is_a_draw(eqn):
        (bits,) = operands
        return bind(eqn, [bits ^ (jax.lax.population_count(bits & seed.astype(bits.dtype)) & 7)])
    if eqn.primitive.name == "while":
        first, body = eqn.params["cond_nconsts"], eqn.params["body_jaxpr"]
        seeded = jax.make_jaxpr(functools.partial(run_perturbed, body))(seed, body.in_avals)
        operands = [*operands[:first], seed, *operands[first:]]
        return bind(eqn, operands, body_jaxpr=seeded, body_nconsts=eqn.params["body_nconsts"] + 1)
    return bind(eqn, operands)
