"""A function traced for one instance, and the two ways to run a batch of it: a kernel, and XLA."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend import core

from jaxrl_gpu.kernels.backends.base import Kernel
from jaxrl_gpu.kernels.backends.platforms import BACK_ENDS
from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.jaxprs.traversal import PLACEMENTS, bind, rewrite


class TracedFunction:
    """`function`, traced for arguments like `args`. `Program` documents the other arguments.

    Attributes:
        captured: The tracers that it closes over, which are its jaxpr's first arguments.
        state_size: How many of its first results are the state's arrays.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[object],
        batched: Callable[..., Any] | None,
        stateful: bool,
        loops: bool,
    ) -> None:
        closed, self.out_shape = jax.make_jaxpr(function, return_shape=True)(*args)
        self.in_tree: Any = jax.tree.structure(tuple(args))
        self.captured = [c for c in closed.consts if isinstance(c, Tracer)]
        self.jaxpr = _with_captured_as_arguments(closed) if self.captured else closed
        self.state_size = len(jax.tree.leaves(self.out_shape[0])) if stateful or loops else 0
        self._batched = None if self.captured else batched
        self._carried = self.state_size if loops and not self.captured else 0
        self._kernels: dict[str, Kernel] = {}
        self._lock = threading.Lock()

    def unflatten(self, results: Sequence[object]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.out_shape), results)

    def kernel(self, platform: str) -> Kernel:
        """The kernel, unverified, which the first call compiles. Raises `Unsupported` if it cannot."""
        if (back_end := BACK_ENDS.get(platform)) is None:
            raise Unsupported("there are kernels only for CPUs and NVIDIA's GPUs")
        if self.jaxpr.effects:
            raise Unsupported("it has a side effect, such as a callback, a print or a collective")
        with self._lock:
            if platform not in self._kernels:
                try:
                    self._kernels[platform] = back_end(self.jaxpr, platform, carried=self._carried)
                except RecursionError:
                    raise Unsupported("its branches are nested too deeply") from None
            return self._kernels[platform]

    def on_kernel(self, platform: str, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        return self.kernel(platform)(size, args)

    def on_xla(self, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        if self._batched is None:
            return vmapped(self.jaxpr, size, args)
        full = [jnp.broadcast_to(a, (size, *a.shape[1:])) for a in args]
        return jax.tree.leaves(self._batched(*jax.tree.unflatten(self.in_tree, full)))

    def reference(self, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
        """`on_xla` for a verification, which runs on one device."""
        avals = *self.jaxpr.in_avals, *self.jaxpr.out_avals
        if any(not aval.sharding.mesh.empty for aval in avals):
            return vmapped(_without_mesh(self.jaxpr), size, args)
        return self.on_xla(size, args)


def vmapped(jaxpr: core.ClosedJaxpr, size: int, args: Sequence[jax.Array]) -> list[jax.Array]:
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


def _without_mesh(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same operations, traced again on plain arrays. Call it outside any mesh."""

    def plain(parameter: object) -> object:
        if isinstance(parameter, core.ClosedJaxpr):
            return _without_mesh(parameter)
        return None if isinstance(parameter, jax.NamedSharding) else parameter

    def equation(eqn: core.JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        if eqn.primitive.name in PLACEMENTS:
            return operands
        if eqn.primitive.name == "fused":
            return eqn.params["program"].reference(eqn.params["size"], operands)
        return bind(eqn, operands, **jax.tree.map(plain, eqn.params))

    avals = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in closed.in_avals]
    return jax.make_jaxpr(lambda args: rewrite(closed, args, equation, lambda eqn: True))(avals)
