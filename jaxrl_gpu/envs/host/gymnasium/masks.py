"""Moves a Gymnasium environment's action mask into its observation, where agents look for it.

Gymnasium has it in `info["action_mask"]`, in the form that `space.sample(mask)` takes. sb3-contrib
asks a method `action_masks()` for one flat array.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from gymnasium import spaces

from jaxrl_gpu.envs.host import conversion
from jaxrl_gpu.envs.host.base import ApiError
from jaxrl_gpu.spaces import ACTION_MASK, Choices, MultiBinary
from jaxrl_gpu.support.trees import Obs

METHOD = "action_masks"
_OBSERVATION = "observation"
"""The entry that holds the observation next to its mask, unless it is a dict."""


@dataclass(frozen=True)
class Masking:
    """Adds masks for the `parts` of an action space to the observations of `space`."""

    space: spaces.Space
    parts: Any

    @classmethod
    def of(cls, obs: spaces.Space, action: spaces.Space) -> Self | None:
        """The masking for these spaces, or None if no action is discrete or `obs` has a mask."""
        masking = cls(obs, conversion.action_space(action).parts)
        has_own = isinstance(obs, spaces.Dict) and ACTION_MASK in obs.spaces
        return masking if _width(masking.parts) and not has_own else None

    @property
    def observation_space(self) -> spaces.Dict:
        mask = spaces.Box(0, 1, (_width(self.parts),), np.bool_)  # type: ignore[arg-type]
        return spaces.Dict(self.join(self.space, mask))

    def join(self, obs: Any, mask: Any) -> dict[str, Any]:
        entries = dict(obs) if isinstance(self.space, spaces.Dict) else {_OBSERVATION: obs}
        return entries | {ACTION_MASK: mask}

    def bare(self, joined: Any) -> Obs:
        """The inverse of `join`."""
        entries = {name: entry for name, entry in joined.items() if name != ACTION_MASK}
        return entries if isinstance(self.space, spaces.Dict) else entries[_OBSERVATION]

    def flat(self, mask: object, is_last: bool) -> np.ndarray:
        """One boolean for each value of each choice. Only a last observation may lack its mask."""
        if mask is None and not is_last:
            raise ApiError(f"info has no {ACTION_MASK}, unlike at reset. Give it in every step.")
        try:
            return _flat(self.parts, mask)
        except (TypeError, ValueError, LookupError):
            raise ApiError(
                f"The action mask is {mask!r}, and {self.parts} needs {_width(self.parts)} values: "
                "one for each value of each choice."
            ) from None


def refuse_late(info: Mapping[str, object]) -> None:
    """Refuses a mask from an environment that gave none at its first reset."""
    if info.get(ACTION_MASK) is not None:
        raise ApiError(f"info has an {ACTION_MASK}, but none at first. Give it in reset too.")


def row_of(batched: Any, row: int) -> object:
    """One environment's part of an entry in a `VectorEnv`'s info, which marks who gave each entry."""
    if not isinstance(batched, Mapping):
        return batched[row]
    given = [k for k in batched if not k.startswith("_") and f"_{k}" not in batched]
    given += [k for k in batched if f"_{k}" in batched and batched[f"_{k}"][row]]
    return {name: row_of(batched[name], row) for name in given}


def _width(parts: Any) -> int:
    return sum(int(p.nvec.sum()) for p in jax.tree.leaves(parts) if isinstance(p, Choices))


def _flat(parts: Any, mask: Any) -> np.ndarray:
    if mask is None or not _width(parts):
        return np.ones(_width(parts), bool)
    if isinstance(parts, dict) and isinstance(mask, Mapping):
        return np.concatenate([_flat(part, mask.get(name)) for name, part in parts.items()])
    if isinstance(parts, tuple) and isinstance(mask, tuple) and len(mask) == len(parts):
        return np.concatenate(list(map(_flat, parts, mask)))
    values = np.concatenate([np.ravel(each) for each in jax.tree.leaves(mask)])
    if isinstance(parts, MultiBinary) and values.size == parts.nvec.size:
        if values.dtype == bool:  # as in an observation: True allows a 1
            return np.stack([np.ones_like(values), values], axis=1).ravel()
        return np.stack([values != 1, values != 0], axis=1).ravel()  # 2 allows both values
    return values.reshape(_width(parts)) != 0
