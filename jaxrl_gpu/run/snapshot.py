"""Between the training state and a checkpoint's flat items."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.keys import as_words, is_key
from jaxrl_gpu.loop import LoopState, Totals
from jaxrl_gpu.replay import Replay
from jaxrl_gpu.run.checkpoints import Checkpoint


class Misfit(UsageError):
    """Saved arrays do not have the names, shapes or dtypes that are wanted."""


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/") or "value"


def _flat(tree: Any) -> dict[str, Any]:
    """The arrays by name. Orbax refuses empty ones, which hold nothing anyway."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}


def _parts(state: LoopState, totals: Totals) -> dict[str, Any]:
    return {
        "agent": state.agent,
        "memory": state.memory,
        "episodes": {"envs": state.envs, "obs": state.obs, "carry": state.carry},
        "counters": {"key": state.key, "updates": state.updates},
        "totals": totals,
    }


def items(
    state: LoopState, totals: Totals, save_replay: bool, save_episodes: bool
) -> dict[str, dict[str, Any]]:
    left_out = {"memory": not save_replay, "episodes": not save_episodes}
    parts = {item: part for item, part in _parts(state, totals).items() if not left_out.get(item)}
    return {
        item: {name: as_words(a) for name, a in _flat(part).items()} for item, part in parts.items()
    }


def read(checkpoint: Checkpoint, item: str, like: Any) -> Any:
    """An item as a tree with the structure, shapes and placement of `like`."""
    saved, leaves = checkpoint.shapes.get(item, {}), _flat(like)
    stored = {
        n: jax.eval_shape(jax.random.key_data, a) if is_key(a.dtype) else a
        for n, a in leaves.items()
    }
    wanted = {name: [list(a.shape), str(a.dtype)] for name, a in stored.items()}
    for name in wanted | saved:
        if wanted.get(name) != saved.get(name):
            then, now = (
                "{1}{0}".format(*s[name]) if name in s else "absent" for s in (saved, wanted)
            )
            raise Misfit(f"{item}/{name} is {then} in the checkpoint and {now} now")
    arrays = checkpoint.read(item, {name: a.sharding for name, a in leaves.items()})

    def fill(path: Any, leaf: Any) -> jax.Array:
        if not leaf.size:
            return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
        array = arrays[_name(path)] if leaf.sharding else jnp.asarray(arrays[_name(path)])
        return (
            jax.random.wrap_key_data(array, impl=leaf.dtype._impl) if is_key(leaf.dtype) else array
        )

    return jax.tree.map_with_path(fill, like)


@functools.partial(jax.jit, donate_argnums=0)
def interrupted(memory: Any) -> Any:
    """Tells every replay buffer that its episodes will not go on."""

    def is_replay(node: Any) -> bool:
        return isinstance(node, Replay)

    def interrupt(replay: Replay) -> Replay:
        return jax.vmap(interrupt)(replay) if replay.position.ndim else replay.interrupt()

    return jax.tree.map(lambda n: interrupt(n) if is_replay(n) else n, memory, is_leaf=is_replay)


_STARTS_AFRESH = {
    "episodes": "The saved state of the environments no longer fits ({}), so the episodes restart.",
    "totals": "The next row of metrics covers only the steps from here on ({}).",
}


def restore(
    checkpoint: Checkpoint, state: LoopState, totals: Totals, episodes: bool
) -> tuple[LoopState, Totals]:
    """Overwrites a fresh state with all that the checkpoint holds, and uses the fresh one up."""
    parts, restarted = _parts(state, totals), not episodes
    if restarted:
        warnings.warn("All is restored but the simulator, so the episodes restart.", stacklevel=2)
    if "memory" not in checkpoint.shapes and _flat(state.memory):
        warnings.warn("The checkpoint holds no replay buffer, so it fills again.", stacklevel=2)
    for item in checkpoint.shapes:
        like = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=getattr(a, "sharding", None)),
            parts[item],
        )
        if item == "memory":  # there may be no room for two
            for leaf in jax.tree.leaves(parts[item]):
                leaf.delete()
        try:
            parts[item] = read(checkpoint, item, like)
        except Misfit as error:
            if item not in _STARTS_AFRESH:
                raise UsageError(f"The run cannot be resumed: {error}.") from None
            warnings.warn(_STARTS_AFRESH[item].format(error), stacklevel=2)
            restarted |= item == "episodes"
    if restarted:
        parts["memory"] = interrupted(parts["memory"])
    restored = dict(parts["episodes"], **parts["counters"])
    return state._replace(agent=parts["agent"], memory=parts["memory"], **restored), parts["totals"]
