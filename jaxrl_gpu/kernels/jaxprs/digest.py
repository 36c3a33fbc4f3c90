"""A hash of what a jaxpr computes, which is the same in every process."""

import enum
import hashlib
import re
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxrl_gpu.kernels.jaxprs.keys import as_words
from jaxrl_gpu.kernels.jaxprs.traversal import open_jaxpr

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


def digest(*jaxprs: core.ClosedJaxpr) -> str:
    """A hash that changes with any operation, parameter, shape or constant."""
    return hashlib.sha256(_Describer().value(jaxprs).encode()).hexdigest()[:32]


class _Describer:
    def __init__(self) -> None:
        # Each object is kept, so that its id is not reused.
        self._known: dict[int, tuple[object, str]] = {}

    def value(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | str | enum.Enum | np.dtype):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.value, value))})"
        if id(value) not in self._known:
            self._known[id(value)] = value, self._describe(value)
        return self._known[id(value)][1]

    def _describe(self, value: Any) -> str:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return self._jaxpr(value)
        if isinstance(getattr(value, "jaxpr", None), core.ClosedJaxpr):  # a fused function
            return self.value(value.jaxpr)
        if hasattr(value, "__array__"):
            with jax.ensure_compile_time_eval():
                array = np.asarray(as_words(value))
            return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
        if callable(value):  # a rule for derivatives or batches, which has no part in the results
            return type(value).__name__
        return _ADDRESS.sub("", repr(value))

    def _jaxpr(self, closed: Any) -> str:
        jaxpr, consts = open_jaxpr(closed)
        numbers: dict[core.Var, int] = {}

        def names(variables: Any) -> list[object]:
            return [
                (self.value(v.val), self.value(v.aval))
                if isinstance(v, core.Literal)
                else numbers.setdefault(v, len(numbers))
                for v in variables
            ]

        arguments = [*jaxpr.constvars, *jaxpr.invars]
        lines: list[object] = [self.value(list(consts)), names(arguments)]
        lines.append([self.value(v.aval) for v in arguments])
        for eqn in jaxpr.eqns:
            params = [(name, self.value(value)) for name, value in sorted(eqn.params.items())]
            lines.append((eqn.primitive.name, params, names(eqn.invars), names(eqn.outvars)))
        return hashlib.sha256(repr((lines, names(jaxpr.outvars))).encode()).hexdigest()
