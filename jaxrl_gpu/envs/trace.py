"""Traces an environment once, checks that it is consistent, and trims its state.

A simulator's state is mostly results that no later step reads: MJX's Ant has about 3,000 floats
and reads a few dozen. Only the leaves that a step or a picture reads are carried, and of those only the ones
that can differ between episodes or steps.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from jaxrl_gpu.envs.base import Outcome, Task
from jaxrl_gpu.errors import UsageError

PHYSICS_PRECISION = "highest"
"""Accelerators multiply float32 matrices at lower precision unless told otherwise."""

State = dict[str, jax.Array]


def key_shape() -> Any:
    return jax.eval_shape(lambda: jax.random.key(0))


class Traced:
    """An environment's `reset` and `step` over the trimmed state: a dict from path to array."""

    def __init__(self, task: Task) -> None:
        def reset(key: jax.Array) -> tuple[Any, Any]:
            state, obs = _pair(task.reset(key), f"{task.name}.reset", "(state, obs)")
            return jax.tree.map(jnp.asarray, state), _as_arrays(obs)

        def step(key: jax.Array, leaves: list[Any], action: jax.Array) -> tuple[Any, Outcome]:
            result = task.step(key, jax.tree.unflatten(tree, leaves), action)
            after, outcome = _pair(result, f"{task.name}.step", "(state, Outcome(...))")
            after, outcome = jax.tree.map(jnp.asarray, after), _tidy(task.name, outcome)
            _agree(task.name, "state", state, after)
            _agree(task.name, "obs", self.obs, outcome.obs)
            return jax.tree.leaves(after), outcome

        space = task.action_space
        self.action = jax.ShapeDtypeStruct(space.shape, space.dtype)
        resetting, (state, self.obs) = _trace(task, reset, key_shape())
        paths, tree = jax.tree.flatten_with_path(state)
        self._shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for _, leaf in paths]
        stepping, (_, self.outcome) = _trace(task, step, key_shape(), self._shapes, self.action)

        def pose(leaves: list[Any]) -> Any:
            return _as_arrays(task.pose(jax.tree.unflatten(tree, leaves)))

        posing, self._pose_shape = _trace(task, pose, self._shapes)
        self._pose, shown = _prune(posing, [True] * len(posing.out_avals))

        count, others = len(paths), len(jax.tree.leaves(self.outcome))
        same = map(lambda a, b: a is b, stepping.jaxpr.invars[1:-1], stepping.jaxpr.outvars)
        fixed = [a and not b for a, b in zip(same, _depends_on_input(resetting), strict=False)]
        kept = [False] * count
        while True:
            self._step, read = _prune(stepping, kept + [True] * others)
            uses = zip(read[1:-1], shown, self._shapes, strict=True)
            read = [(by_step or by_pose) and leaf.size > 0 for by_step, by_pose, leaf in uses]
            needed = [k or (r and not f) for k, r, f in zip(kept, read, fixed, strict=True)]
            if needed == kept:
                break
            kept = needed
        self._kept = {jax.tree_util.keystr(paths[k][0]): k for k in range(count) if kept[k]}
        self._fixed = [k for k in range(count) if read[k] and fixed[k]]
        observed = len(jax.tree.leaves(self.obs))
        self._reset, _ = _prune(resetting, kept + [True] * observed)
        self._constants, _ = _prune(resetting, [k in self._fixed for k in range(count + observed)])

    def reset(self, key: jax.Array) -> tuple[State, Any]:
        return self._unpack(self._reset(key), self.obs)

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[State, Outcome]:
        return self._unpack(self._step(key, *self._leaves(key, state), action), self.outcome)

    def pose(self, state: State) -> Any:
        results = self._pose(*self._leaves(jax.random.key(0), state))
        return jax.tree.unflatten(jax.tree.structure(self._pose_shape), results)

    def _leaves(self, key: jax.Array, state: State) -> list[jax.Array]:
        known = dict(zip(self._fixed, self._constants(key), strict=True))
        known |= {k: state[name] for name, k in self._kept.items()}
        return [known[k] if k in known else _blank(s) for k, s in enumerate(self._shapes)]

    def _unpack(self, results: Sequence[jax.Array], like: Any) -> tuple[State, Any]:
        rest = jax.tree.unflatten(jax.tree.structure(like), results[len(self._kept) :])
        return dict(zip(self._kept, results, strict=False)), rest


def _blank(shape: Any) -> jax.Array:
    return jax.lax.full(shape.shape, 0, shape.dtype)


def _trace(task: Task, function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    try:
        with jax.default_matmul_precision(PHYSICS_PRECISION):
            return jax.make_jaxpr(function, return_shape=True)(*args)
    except (
        jax.errors.ConcretizationTypeError,
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    ) as error:
        raise UsageError(
            f"{task.name}.{function.__name__} uses a traced value in Python or NumPy{_place(error)}. "
            "Use jnp.where or jax.lax.cond in place of if, and jax.numpy in place of numpy or math."
        ) from error
    except (TypeError, AttributeError, NotImplementedError) as error:
        if not isinstance(task.source, str):  # the user's own code deserves its traceback
            raise
        raise UsageError(
            f"{task.name} fails in its own package with JAX {jax.__version__}: {error}"
            f"{_place(error)}. Try other options, or other versions of the two."
        ) from error


def _place(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "/jax/" not in frame.filename.replace("\\", "/")]
    return f" ({own[-1].filename}, line {own[-1].lineno}: {own[-1].line})" if own else ""


def _prune(closed: Any, wanted: Sequence[bool]) -> tuple[Callable[..., Any], list[bool]]:
    """A function of the same arguments for the wanted results, and which arguments it reads."""
    jaxpr, read = partial_eval.dce_jaxpr(closed.jaxpr, wanted)

    def function(*args: jax.Array) -> Any:
        operands = [a for a, used in zip(args, read, strict=True) if used]
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, closed.consts))(*operands)

    return function, read


def _depends_on_input(closed: Any) -> list[bool]:
    varying = set(map(id, closed.jaxpr.invars))
    for eqn in closed.jaxpr.eqns:
        if eqn.effects or not varying.isdisjoint(map(id, eqn.invars)):
            varying.update(map(id, eqn.outvars))
    return [id(var) in varying for var in closed.jaxpr.outvars]


def _pair(result: Any, name: str, wanted: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UsageError(f"{name} must return {wanted}.")
    return result[0], result[1]


def _as_arrays(tree: Any) -> Any:
    """Arrays of settled types: a Python number's would depend on what it meets."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)


def _tidy(name: str, outcome: Any) -> Outcome:
    if not all(hasattr(outcome, field) for field in Outcome._fields):
        raise UsageError(f"{name}.step must return (state, Outcome(...)).")

    def scalar(field: str, value: Any, dtype: Any) -> jax.Array:
        value = jnp.asarray(value)
        if value.size != 1:
            raise UsageError(
                f"{name}.step's {field} must be one number, not of shape {value.shape}."
            )
        return value.reshape(()).astype(dtype)

    return Outcome(
        _as_arrays(outcome.obs),
        scalar("reward", outcome.reward, jnp.float32),
        scalar("terminated", outcome.terminated, bool),
        scalar("truncated", outcome.truncated, bool),
        {k: scalar(f"metric '{k}'", v, jnp.float32) for k, v in (outcome.metrics or {}).items()},
    )


def _agree(name: str, what: str, from_reset: Any, from_step: Any) -> None:
    def describe(tree: Any) -> dict[str, str]:
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(p): f"{leaf.dtype}{list(leaf.shape)}" for p, leaf in leaves}

    first, second = describe(from_reset), describe(from_step)
    for path in first | second:
        if first.get(path) != second.get(path):
            raise UsageError(
                f"{name}: {what}{path} is {first.get(path, 'missing')} after reset but "
                f"{second.get(path, 'missing')} after step. Give both the same structure, shapes "
                "and dtypes."
            )
