"""Finds lines that JAX traces without complaint, though they do not do what they seem to.

Python runs a step only once, so a number from NumPy's generator is the same for ever, and an
attribute never changes again.
"""

import ast
import inspect
import random
from collections.abc import Iterator
from types import FunctionType, ModuleType

import numpy as np

from jaxrl_gpu import mistakes
from jaxrl_gpu.envs.base import Env, layers

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_DRAWS = (
    "draws from Python's or NumPy's generator{}. That line runs once, so every episode gets the same "
    "numbers. Write jax.random.uniform(key, shape) or jax.random.normal(key, shape)."
)
_ASSIGNS = (
    "changes an attribute{}. That line runs once, and not in every step. Keep the value in the state "
    "that reset and step return."
)


def impurities(env: Env) -> Iterator[str]:
    """Complaints, each to follow the environment's name."""
    for layer in layers(env):
        for method in _reached(layer):
            yield from _impurities_in(layer, method)


def _impurities_in(env: Env, method: FunctionType) -> Iterator[str]:
    """The first line of each kind."""
    if not (found := mistakes.parsed(method)):
        return
    file, tree = found
    draws = [n.lineno for n in ast.walk(tree) if isinstance(n, ast.Call) and _draws(n, env, method)]
    assigns = [n.lineno for n in ast.walk(tree) if isinstance(n, ast.Attribute) and _assigns(n)]
    for complaint, lines in ((_DRAWS, draws), (_ASSIGNS, assigns)):
        if lines:
            yield complaint.format(mistakes.place(file, min(lines)))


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


def _draws(call: ast.Call, env: Env, method: FunctionType) -> bool:
    """A generator that is made from a seed right there gives the same numbers in any Python."""
    function = _meaning(call.func, env, method)
    if any(function is maker for maker in (np.random.default_rng, *_GENERATORS)):
        return not call.args and not call.keywords
    return isinstance(getattr(function, "__self__", None), _GENERATORS)


def _meaning(node: ast.expr, env: Env, method: FunctionType) -> object:
    """What a dotted name stands for, if that is known without running any of the user's code."""
    if isinstance(node, ast.Attribute):
        owner = _meaning(node.value, env, method)
        if isinstance(owner, (ModuleType, *_GENERATORS)):
            return getattr(owner, node.attr, None)
        return inspect.getattr_static(owner, node.attr, None)
    if not isinstance(node, ast.Name):
        return None
    if node.id in method.__code__.co_varnames:  # a local, which hides any global
        return env if node.id == "self" else None
    return method.__globals__.get(node.id)
