"""Kernels for all the stages of a network at once, forwards and backwards.

XLA runs each product, bias, activation and sum as a pass of its own over RAM, and wakes its threads
for each. Here a thread takes its rows through every stage, a slab at a time, while they are cached.
Every array has a first axis of `size` networks, or of 1 if they share it.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from jax import Array

from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.ops.networks import passes, products, stages
from jaxrl_gpu.kernels.ops.networks.plan import ONES, Plan, SlabCall
from jaxrl_gpu.kernels.ops.networks.products import Product, Strides
from jaxrl_gpu.kernels.ops.networks.stages import Activation, Dense, LayerNorm, Residual, Skip

_ROWS_TO_PACK = 48  # with fewer rows, a copy of the weights costs more than it saves


class _Pass:
    """The steps of one kernel, and the arrays that they work on."""

    def __init__(
        self, network: stages.Network, size: int, x: Array, params: Sequence[Array]
    ) -> None:
        self.paired = [isinstance(stage, Dense) and stage.bfloat16 for stage in network]
        if any(self.paired) and not products.has_bfloat16():
            raise Unsupported("there are no bfloat16 products for this CPU")
        self.plan = Plan(size, x.shape[1], sum(array.size // len(array) for array in params))
        self.module, self.steps = self.plan.module, list[SlabCall]()
        self.widths = [x.shape[2]]
        for _, stage, own in stages.numbered(network):
            self.widths.append(params[own][1].shape[1] if stage.num_params else self.widths[-1])
        names = [self.plan.argument(array, by_rows=False) for array in params]
        self.params = [names[own] for _, _, own in stages.numbered(network)]
        self.scratch = [self.plan.scratch(max(self.widths)) for _ in range(3)]
        self._factors = [self.plan.scratch(max(self.widths)) for _ in range(2 * any(self.paired))]

    def free(self, *taken: str) -> str:
        """Scratch space that holds neither a stage's input nor a residual block's."""
        return next(name for name in self.scratch if name not in taken)

    def add(self, function: Callable[[int], str], *pointers: str) -> None:
        self.steps.append((function, pointers))

    def each(self, function: Callable[..., object], width: int, *pointers: str) -> None:
        body = passes.scalar_body(function)
        self.add(lambda rows: passes.elementwise(self.module, body, rows * width), *pointers)

    def times_weights(self, number: int, source: str, target: str, backwards: bool) -> None:
        """The slab times a layer's weights, plus its bias; or `backwards`, times their transpose."""
        module, plan, paired = self.module, self.plan, self.paired[number]
        (weights, bias), shape = self.params[number], self.widths[number : number + 2]
        k, n = reversed(shape) if backwards else shape
        if n == 1 and not backwards and not paired:
            matrix_vector = functools.partial(products.matrix_vector, module, k=k)
            self.add(matrix_vector, source, weights, target, bias)
            return
        if paired:
            factor = self._factors[0]
            self.add(functools.partial(products.pair_columns, module, columns=k), source, factor)
            pair = products.pair_columns if backwards else products.pair_rows
            source, k = factor, products.num_pairs(k)
            weights = plan.prepared(pair(module, rows=shape[0], columns=shape[1]), weights, k * n)
        a, b = Strides(k, 1), Strides(n, 1)
        if backwards or (n > products.panel_width(module) and plan.part_rows >= _ROWS_TO_PACK):
            pack, b = products.pack(module, k, n, backwards), products.packed(module, k)
            weights = plan.prepared(pack, weights, products.packed_size(module, k, n))

        def product(rows: int) -> str:
            return Product(rows, n, k, a, b, "zero" if backwards else "bias", paired).define(module)

        self.add(product, source, weights, target, bias)

    def accumulate(self, m: int, n: int, slabs: Sequence[str], sums: str, paired: bool) -> None:
        """Adds to `[m, n]` sums the transpose of the slab `[rows, m]` times the slab `[rows, n]`."""
        a, b = Strides(0, 0) if slabs[0] == ONES else Strides(1, m), Strides(n, 1)
        if paired:
            pair = functools.partial(products.pair_rows, self.module)
            for slab, width, factor in zip(slabs, (m, n), self._factors, strict=True):
                self.add(functools.partial(pair, columns=width), slab, factor)
            slabs = self._factors

        def product(rows: int) -> str:
            k = products.num_pairs(rows) if paired else rows
            return Product(m, n, k, a, b, "sum", paired).define(self.module)

        self.add(product, *slabs, sums, "null")


def forward(network: stages.Network, keep: bool, size: int, args: Sequence[Array]) -> list[Array]:
    """`stages.forward` as a kernel."""
    x, *params = args
    kernel = _Pass(network, size, x, params)
    plan, widths = kernel.plan, kernel.widths
    wanted = stages.residuals(network)[1:] if keep else [Residual(len(network))]
    results = {kept: plan.rows_out(widths[kept.number]) for kept in wanted}
    starts = {stage.start for stage in network if isinstance(stage, Skip)}
    source = held = plan.argument(x, by_rows=True)

    for k, stage in enumerate(network):
        held = source if k in starts else held
        target = results.get(Residual(k + 1))
        if k + 1 not in starts and any(isinstance(s, Activation) for s in network[k + 1 : k + 2]):
            target = target or results.get(Residual(k + 2))  # where the activation will leave it
        if isinstance(stage, Activation) and source in kernel.scratch and source != held:
            target = target or source
        target = target or kernel.free(source, held)

        if isinstance(stage, Dense):
            kernel.times_weights(k, source, target, backwards=False)
        elif isinstance(stage, LayerNorm):
            norm = functools.partial(passes.layer_norm, kernel.module, columns=widths[k])
            kernel.add(norm, source, *kernel.params[k], target)
        elif isinstance(stage, Skip):
            kernel.each(operator.add, widths[k], source, held, target)
        elif slopes := results.get(Residual(k, slopes=True)):
            kernel.each(stage.with_slope, widths[k], source, target, slopes)
        else:
            kernel.each(stage.apply, widths[k], source, target)
        source = target
    return plan.run(kernel.steps)


def backward(
    network: stages.Network, to_input: bool, to_params: bool, size: int, args: Sequence[Array]
) -> list[Array]:
    """`stages.backward` as a kernel, for the input's gradient, the parameters', or both."""
    names = stages.residuals(network)
    arrays, (*params, gradient) = dict(zip(names, args, strict=False)), args[len(names) :]
    kernel = _Pass(network, size, args[0], params)
    plan, widths = kernel.plan, kernel.widths
    of_input = plan.rows_out(widths[0]) if to_input else None
    # A narrow layer's sums are taken transposed, which fills the vectors' lanes.
    flipped = [a.ndim == 3 and a.shape[2] < min(a.shape[1], kernel.module.width) for a in params]
    shapes = [a.shape[:0:-1] if flipped[k] else a.shape[1:] for k, a in enumerate(params)]
    sums = [plan.sums_out(shape) for shape in shapes if to_params]
    source = held = plan.argument(gradient, by_rows=True)
    start = None

    for k, stage, own in reversed(stages.numbered(network)):
        if isinstance(stage, Skip):
            held, start = source, stage.start
            continue
        kept = plan.argument(arrays[stages.residual_of(stage, k) or Residual(0)], by_rows=True)
        before, after = widths[k : k + 2]
        in_place = isinstance(stage, Activation) and source in kernel.scratch and source != held
        target = source if in_place else kernel.free(source, held)
        target = of_input if of_input and k == 0 else target

        if isinstance(stage, Activation):
            kernel.each(stage.vjp, before, kept, source, target)
        elif isinstance(stage, LayerNorm):
            norm = functools.partial(
                passes.layer_norm_backward, kernel.module, columns=before, to_params=to_params
            )
            kernel.add(norm, kept, kernel.params[k][0], source, target, *sums[own])
        else:
            if to_params:
                (of_weights, of_bias), paired = sums[own], kernel.paired[k]
                if flipped[own.start]:
                    kernel.accumulate(after, before, (source, kept), of_weights, paired)
                else:
                    kernel.accumulate(before, after, (kept, source), of_weights, paired)
                kernel.accumulate(1, after, (ONES, source), of_bias, paired=False)
            if k or to_input:
                kernel.times_weights(k, source, target, backwards=True)
        if k == start and (k or to_input):
            kernel.each(operator.add, before, target, held, target)
        source = target

    results = plan.run(kernel.steps)
    # Written as additions, the sum over the parts joins whatever reads the gradient.
    totals = [sum((a[:, k] for k in range(1, plan.parts)), a[:, 0]) for a in results[to_input:]]
    return results[:to_input] + [a.mT if flipped[k] else a for k, a in enumerate(totals)]
