"""Finds lines that assign to an environment's attributes, which JAX traces without complaint.

Python runs a step only once, so the attribute never changes again.
"""

import ast
from collections.abc import Iterator
from types import FunctionType

from jaxrl_gpu.envs.base import Env, layers
from jaxrl_gpu.support import diagnostics


def impurities(env: Env) -> Iterator[str]:
    """A complaint for the first such line of each method, to follow the environment's name."""
    for layer in layers(env):
        for file, tree in filter(None, map(diagnostics.parsed, _reached(layer))):
            attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
            if lines := [node.lineno for node in attributes if _assigns(node)]:
                yield (
                    f"changes an attribute{diagnostics.place(file, min(lines))}. That line runs once, "
                    "and not in every step. Keep the value in the state that reset and step return."
                )


def _reached(env: Env) -> list[FunctionType]:
    """`reset`, `step`, `restart` and the methods that they name, also through `super`.

    What a method hands to a callback does run in every step, so one with a callback is passed over.
    """
    names, methods = ["reset", "step", "restart"], []
    for name in names:
        for method in (vars(cls).get(name) for cls in type(env).__mro__):
            if isinstance(method, FunctionType):
                used = method.__code__.co_names
                if not any(other.endswith("callback") for other in used):
                    methods.append(method)
                    names += [other for other in used if other not in names]
                if "super" not in used:
                    break
    return methods


def _assigns(node: ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"
