"""The JAX primitive behind `fuse`: one call that stands for a whole batch of instances.

Every operand has a first axis of length `size`, or of length 1 if all instances share it. `vmap`
merges its axis into that one, so any nest of them ends as a single flat batch.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxrl_gpu.kernels.graph import Unsupported
from jaxrl_gpu.kernels.kernel import Kernel


class FuseWarning(UserWarning):
    """A function runs through XLA where a kernel was asked for."""


class Program:
    """`function`, traced for arguments like `args`, as something that `vmap` turns into a batch.

    Args:
        name: What warnings call it.
        batched: The same function of a whole batch, if it has a better form for XLA than `vmap`.
        loops: Its first result is the next value of its first argument.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        name: str,
        batched: Callable[..., Any] | None = None,
        loops: bool = False,
    ) -> None:
        closed, self.out_shape = jax.make_jaxpr(function, return_shape=True)(*args)
        self._in_tree: Any = jax.tree.structure(tuple(args))
        self.name, self.captured = name, [c for c in closed.consts if _is_tracer(c)]
        self.jaxpr = _with_captured_as_arguments(closed) if self.captured else closed
        self._batched = None if self.captured else batched
        self._carried = len(jax.tree.leaves(args[0])) if loops and not self.captured else 0
        self.refusal: str | None = None
        """Why it runs through XLA on a CPU too, once that is known."""
        self.transposed: Program | None = None
        """If it is linear in its last arguments: from the others and a cotangent, to theirs."""
        self._kernel: Kernel | None = None
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> Any:
        operands = [*self.captured, *self._in_tree.flatten_up_to(args)]
        if self.jaxpr.effects:  # JAX must see these, in order, so they cannot hide in a primitive
            self.kernel()
            results = core.jaxpr_as_fun(self.jaxpr)(*operands)
        else:
            rows = fused_p.bind(*(jnp.asarray(a)[None] for a in operands), program=self, size=1)
            results = [jax.lax.squeeze(row, [0]) for row in rows]
        return jax.tree.unflatten(jax.tree.structure(self.out_shape), results)

    def kernel(self, warn: bool = True) -> Kernel | None:
        """Compiles the kernel on the first call. None, after one warning, if there can be none."""
        with self._lock:
            if self._kernel is None and self.refusal is None:
                try:
                    self._kernel = Kernel(self.jaxpr, self._carried)
                except Unsupported as error:
                    self.refuse(str(error), warn)
                except RecursionError:
                    self.refuse("its branches are nested too deeply", warn)
            return self._kernel

    def refuse(self, cause: str, warn: bool = True) -> None:
        """Sends every program that is lowered from now on through XLA."""
        self._kernel, self.refusal = None, cause
        if warn:
            message = f"{self.name} runs through XLA, not as a kernel, because {cause}."
            warnings.warn(message, FuseWarning, stacklevel=2)

    def mapped(self, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        """The batch under plain `vmap`: the reference, and the source of derivatives."""
        shared = [len(a) != size for a in args]
        operands = [a[0] if one else a for a, one in zip(args, shared, strict=True)]
        axes = tuple(None if one else 0 for one in shared)
        return jax.vmap(core.jaxpr_as_fun(self.jaxpr), axes, axis_size=size)(*operands)

    def on_xla(self, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        if self._batched is None:
            return self.mapped(size, args)
        whole = [jnp.broadcast_to(a, (size, *a.shape[1:])) for a in args]
        return jax.tree.leaves(self._batched(*jax.tree.unflatten(self._in_tree, whole)))

    def on_cpu(self, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        kernel = self.kernel() if size else None
        return self.on_xla(size, args) if kernel is None else kernel(size, args)


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _with_captured_as_arguments(closed: Any) -> Any:
    """Moves the closed-over tracers to the front of the arguments. Constants stay constants."""
    fixed = [None if _is_tracer(c) else c for c in closed.consts]

    def function(captured: list[Any], args: list[Any]) -> Any:
        supply = iter(captured)
        consts = [next(supply) if c is None else c for c in fixed]
        return core.jaxpr_as_fun(core.ClosedJaxpr(closed.jaxpr, consts))(*args)

    avals = [jax.typeof(c) for c in closed.consts if _is_tracer(c)]
    return jax.make_jaxpr(function)(avals, list(closed.in_avals))


fused_p = core.Primitive("fused")
fused_p.multiple_results = True


@functools.partial(jax.jit, static_argnames=("program", "size"))
def _compiled(*args: jax.Array, program: Program, size: int) -> list[jax.Array]:
    return fused_p.bind(*args, program=program, size=size)


def _run(*args: jax.Array, program: Program, size: int) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*args, program=program, size=size)


fused_p.def_impl(_run)


@fused_p.def_abstract_eval
def _shapes(*args: Any, program: Program, size: int) -> list[Any]:
    return [core.unmapped_aval(size, 0, aval) for aval in program.jaxpr.out_avals]


def _merge_axis(
    args: Sequence[jax.Array], axes: Sequence[int | None], *, program: Program, size: int
) -> tuple[list[jax.Array], list[int]]:
    outer = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)

    def merge(a: jax.Array, axis: int | None) -> jax.Array:
        if axis is None and len(a) == 1:
            return a
        a = a[None] if axis is None else jnp.moveaxis(a, axis, 0)
        return jnp.broadcast_to(a, (outer, size, *a.shape[2:])).reshape(outer * size, *a.shape[2:])

    results = fused_p.bind(*map(merge, args, axes), program=program, size=outer * size)
    return [r.reshape(outer, size, *r.shape[1:]) for r in results], [0] * len(results)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, program: Program, size: int
) -> tuple[list[jax.Array], list[Any]]:
    moving = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def function(*values: jax.Array) -> list[jax.Array]:
        chosen = dict(zip(moving, values, strict=True))
        return program.mapped(size, [chosen.get(k, a) for k, a in enumerate(primals)])

    results, slopes = jax.jvp(function, [primals[k] for k in moving], [tangents[k] for k in moving])
    return results, [ad.Zero(jax.typeof(s)) if s.dtype == jax.dtypes.float0 else s for s in slopes]


def _transpose(cotangents: Sequence[Any], *args: Any, program: Program, size: int) -> list[Any]:
    assert program.transposed is not None
    fixed = len(args) - len(program.transposed.jaxpr.out_avals)
    operands = [*args[:fixed], *map(ad.instantiate_zeros, cotangents)]
    results = fused_p.bind(*operands, program=program.transposed, size=size)

    def onto(arg: Any, result: jax.Array) -> jax.Array | None:
        if not ad.is_undefined_primal(arg):
            return None
        return result if arg.aval.shape[0] == size else result.sum(0, keepdims=True)

    return [*[None] * fixed, *map(onto, args[fixed:], results)]


def _lowering(method: str) -> Any:
    return mlir.lower_fun(lambda *args, program, size: getattr(program, method)(size, args))


batching.primitive_batchers[fused_p] = _merge_axis
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
mlir.register_lowering(fused_p, _lowering("on_xla"))
mlir.register_lowering(fused_p, _lowering("on_cpu"), platform="cpu")
