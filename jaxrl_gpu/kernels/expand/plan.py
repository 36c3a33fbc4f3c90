"""Each jaxpr in the form in which it is expanded: flat, and with loops over its rows."""

from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxrl_gpu.kernels.expand.flat import flatten
from jaxrl_gpu.kernels.expand.roll import roll
from jaxrl_gpu.kernels.jaxprs.traversal import Flat


class Plans:
    """Makes each once. It keeps the jaxprs, so their `id`s stay theirs.

    Attributes:
        compact: Repeated work becomes loops. They are quicker to compile and slower to run, since
            a loop does for every row what any row needs.
        small: The kernel is so small that its time to compile does not matter.
    """

    def __init__(self) -> None:
        self.compact = self.small = False
        self._flat: dict[int, tuple[object, Flat]] = {}
        self._rolled: dict[tuple[object, ...], Flat] = {}

    def of(self, jaxpr: Jaxpr | ClosedJaxpr | Flat, known: Iterable[bool]) -> Flat:
        """`known` says which of its arguments are constants."""
        if id(jaxpr) not in self._flat:
            self._flat[id(jaxpr)] = jaxpr, jaxpr if isinstance(jaxpr, Flat) else flatten(jaxpr)
        flat = self._flat[id(jaxpr)][1]
        if not self.compact:
            return flat
        known = list(known)
        if (key := (id(jaxpr), *known)) not in self._rolled:
            self._rolled[key] = roll(flat, known)
        return self._rolled[key]
