"""The JAX primitive behind `fuse`: one call that stands for a whole batch of instances.

Every operand has a first axis of length `size`, or of length 1 if all instances share it. `vmap`
merges its axis into that one, so any nest of them ends as a single flat batch.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxrl_gpu.kernels.backends.base import Arrays, Kernel
from jaxrl_gpu.kernels.backends.platforms import BACK_ENDS
from jaxrl_gpu.kernels.choice import Choice
from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.jaxprs.lapack import without_hangs
from jaxrl_gpu.kernels.jaxprs.meshless import has_mesh, without_mesh
from jaxrl_gpu.kernels.verify.random_inputs import on_made_up_arguments


class Program:
    """`function`, traced for arguments like `args`, as something that `vmap` turns into a batch.

    Args:
        name: What warnings call it.
        batched: The same function of a whole batch, if it has a better form for XLA than `vmap`.
        stateful: It returns `(state, ...)`.
        loops: That state is the next value of its first argument.
        choice: The one to join. By default it has its own, with a trial on made-up arguments.
        borrowed: Runs a batch on a platform by the kernel of that choice's program, so that this
            one needs none.

    Attributes:
        state_size: How many of its first results are the state's arrays.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[object],
        name: str,
        batched: Callable[..., Any] | None = None,
        stateful: bool = False,
        loops: bool = False,
        choice: Choice | None = None,
        borrowed: Callable[[str, int, Arrays], list[jax.Array]] | None = None,
    ) -> None:
        closed, self.out_shape = jax.make_jaxpr(function, return_shape=True)(*args)
        self._in_tree: Any = jax.tree.structure(tuple(args))
        self.name, self.captured = name, [c for c in closed.consts if isinstance(c, Tracer)]
        self.jaxpr = _with_captured_as_arguments(closed) if self.captured else closed
        self._batched = None if self.captured else batched
        self.state_size = len(jax.tree.leaves(self.out_shape[0])) if stateful or loops else 0
        self._carried = self.state_size if loops and not self.captured else 0
        self.choice = choice or Choice(name, functools.partial(on_made_up_arguments, self))
        self._borrowed = borrowed
        if borrowed is None:
            self.choice.program = self
        self.transposed: Program | None = None
        """If it is linear in its last arguments: from the others and a cotangent, to theirs."""
        self._kernels: dict[str, Kernel] = {}
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: object) -> Any:
        operands = [*self.captured, *self._in_tree.flatten_up_to(args)]
        if self.jaxpr.effects:  # JAX must see these, in order, so they cannot hide in a primitive
            self.choice.refusal("cpu")  # which warns, since no platform will get to
            return self.unflatten(core.jaxpr_as_fun(self.jaxpr)(*operands))
        rows = fused_p.bind(*(jnp.asarray(a)[None] for a in operands), program=self, size=1)
        return self.unflatten([jax.lax.squeeze(row, [0]) for row in rows])

    def unflatten(self, results: Sequence[object]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.out_shape), results)

    def kernel(self, platform: str) -> Kernel:
        """Compiles it on the first call, and checks nothing. Raises `Unsupported` if it cannot."""
        if self.jaxpr.effects:
            raise Unsupported("it has a side effect, such as a callback, a print or a collective")
        with self._lock:
            if platform not in self._kernels:
                try:
                    kernel = BACK_ENDS[platform](self.jaxpr, platform, self._carried)
                except RecursionError:
                    raise Unsupported("its branches are nested too deeply") from None
                self._kernels[platform] = kernel
            return self._kernels[platform]

    def on_kernel(self, platform: str, size: int, args: Arrays) -> list[jax.Array]:
        if self._borrowed is not None:
            return self._borrowed(platform, size, args)
        return self.kernel(platform)(size, args)

    def mapped(self, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        """The batch under plain `vmap`, which is the source of derivatives."""
        return _mapped(self.jaxpr, size, args)

    def reference(self, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        """The batch through XLA for a trial, which is on one device."""
        if has_mesh(self.jaxpr):
            return _mapped(without_mesh(self.jaxpr), size, args)
        return self.on_xla(size, args)

    def on_xla(self, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        if self._batched is None:
            return self.mapped(size, args)
        whole = [jnp.broadcast_to(a, (size, *a.shape[1:])) for a in args]
        return jax.tree.leaves(self._batched(*jax.tree.unflatten(self._in_tree, whole)))

    def on(self, platform: str, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        """The batch on a platform that has a back end."""
        if size == 0 or self.choice.refusal(platform) is not None:
            return without_hangs(platform, functools.partial(self.on_xla, size))(args)
        return self.on_kernel(platform, size, args)


def _mapped(jaxpr: core.ClosedJaxpr, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
    shared = [len(a) != size for a in args]
    operands = [a[0] if one else a for a, one in zip(args, shared, strict=True)]
    axes = tuple(None if one else 0 for one in shared)
    return jax.vmap(core.jaxpr_as_fun(jaxpr), axes, axis_size=size)(*operands)


def _with_captured_as_arguments(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Moves the closed-over tracers to the front of the arguments. Constants stay constants."""
    fixed = [None if isinstance(c, Tracer) else c for c in closed.consts]

    def function(captured: list[jax.Array], args: list[jax.Array]) -> object:
        supply = iter(captured)
        consts = [next(supply) if c is None else c for c in fixed]
        return core.jaxpr_as_fun(core.ClosedJaxpr(closed.jaxpr, consts))(*args)

    avals = [jax.typeof(c) for c in closed.consts if isinstance(c, Tracer)]
    return jax.make_jaxpr(function)(avals, list(closed.in_avals))


fused_p = core.Primitive("fused")
fused_p.multiple_results = True


@functools.partial(jax.jit, static_argnames=("program", "size"))
def _compiled(*args: jax.Array, program: Program, size: int) -> list[jax.Array]:
    return fused_p.bind(*args, program=program, size=size)


@fused_p.def_impl
def _run(*args: jax.Array, program: Program, size: int) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*args, program=program, size=size)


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


def _lower(
    platform: str | None, context: Any, *operands: Any, program: Program, size: int
) -> Sequence[Any]:
    # An export outlives this process and its kernels, and runs on devices that were never checked.
    portable = context.module_context.lowering_parameters.for_export
    on_xla = platform is None or portable
    batch = program.on_xla if on_xla else functools.partial(program.on, str(platform))
    return mlir.lower_fun(lambda *args: batch(size, args))(context, *operands)


batching.primitive_batchers[fused_p] = _merge_axis
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
for _platform in (None, *BACK_ENDS):
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform), platform=_platform)
