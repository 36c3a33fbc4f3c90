"""The chain that brings what an older release wrote up to the present format, as it is read.

Nothing on disk is rewritten. `config.json` and each checkpoint state their own format, since a
resumed run holds checkpoints of both.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_gpu.agents.parts import OffPolicyState
from jaxrl_gpu.agents.ppo import PPOState
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.storage import names
from jaxrl_gpu.storage.records import Record

Arrays = dict[str, np.ndarray]


class Migration(NamedTuple):
    """From one format to the next.

    Attributes:
        settings: For the content of `config.json`.
        state: For the arrays of one built-in agent's state, given the state that they are to fill.
    """

    settings: Callable[[Record], Record]
    state: Callable[[Arrays, PPOState | OffPolicyState], Arrays]


def _settings_from_1(record: Record) -> Record:
    """Format 2 has more settings, whose defaults are what 1 did."""
    agent = record["config"]["agent"]
    if agent["$class"] in ("jaxrl_gpu.agents:PPO", "jaxrl_gpu.agents:SAC"):
        agent["optimizer"] = {"$import": "jaxrl_gpu.agents.parts:adam"}
        agent |= {"critic_hidden_sizes": None, "residual_blocks": 0}
    if agent["$class"] == "jaxrl_gpu.agents:PPO":
        agent |= {"value_clip": None, "state_dependent_std": False, "squash": False}
    if agent["$class"] == "jaxrl_gpu.agents:SAC":
        agent["final_rate_fraction"] = 1.0
    record["config"] |= {"curriculum": None, "eval_env": None, "eval_env_options": {}}
    record["config"]["init_actor_only"] = False
    record["spec"] |= {"one_hot": [], "period": None, "actuators": []}
    record["environment"] = {}
    return record


def _state_from_1(arrays: Arrays, like: PPOState | OffPolicyState) -> Arrays:
    """Format 2 holds any optimiser's state, standardises `uint8` and obeys an `action_mask`.

    It counts the samples of each array of an observation apart.
    """
    count = arrays.pop("normalizer/count", None)
    if count is not None:
        arrays |= dict.fromkeys(
            names.arrays({"normalizer": {"count": like.normalizer.count}}), count
        )
    if isinstance(like, PPOState):
        gru = r"^(params|adam/mu|adam/nu)/memory/"
        arrays = _renamed(arrays, {gru: r"\1/gru/", r"^adam/": "optimizer/0/"})
        if like.obeys_mask is not None:
            arrays["obeys_mask"] = np.zeros(like.obeys_mask.shape, bool)
    elif "params/log_alpha" in arrays:
        rules = {r"^adam/(\w+)/": r"optimizer/\1/0/", r"^targets/": "targets/critics/"}
        arrays = _renamed(arrays, rules)
    else:  # the starter project's TD3
        arrays = _renamed(arrays, {r"^optimizers/": "optimizer/", r"/params/": "/params/head/"})
        arrays["gradient_steps"] = arrays["gradient_steps"].astype(np.uint32)
    return _statistics_like_none(like) | arrays


def _statistics_like_none(like: PPOState | OffPolicyState) -> Arrays:
    """Those that do what format 1 did where it had none: divide `uint8` by 255, and leave the rest."""

    def variance(obs: jax.ShapeDtypeStruct, own: jax.Array) -> np.ndarray:
        return np.full(own.shape, 255**2 if obs.dtype == np.uint8 else 1, np.float32)

    zeros = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), like.normalizer)
    neutral = zeros._replace(variance=jax.tree.map(variance, like.spec.obs, zeros.variance))
    return {
        name: np.asarray(a) for name, a in names.arrays({"normalizer": neutral}).items() if a.size
    }


def _renamed(arrays: Arrays, rules: dict[str, str]) -> Arrays:
    for pattern, replacement in rules.items():
        arrays = {re.sub(pattern, replacement, name): array for name, array in arrays.items()}
    return arrays


_CHAIN = {1: Migration(_settings_from_1, _state_from_1)}
"""By the format that each reads."""

FORMAT = max(_CHAIN) + 1
"""The version of all that this release writes into a run directory."""


def is_new_in_episodes(name: str) -> bool:
    """Format 2 also carries the constants that follow from a mass, and the places of mocap bodies."""
    return name.startswith("envs/state/") and bool(
        re.search("invweight0|acc0|subtreemass|mocap_", name)
    )


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{path} has format version {version}, and this release reads up to "
            f"version {FORMAT}. Upgrade jaxrl-gpu."
        )


def upgrade_settings(record: Record, version: int) -> Record:
    for older in range(version, FORMAT):
        record = _CHAIN[older].settings(record)
    return record


def upgrade_agent(arrays: Arrays, version: int, like: object) -> Arrays:
    """For the state `like`. A user's own may hold built-in ones, and only those are changed."""
    for keys, node in names.nodes(like):
        if isinstance(node, PPOState | OffPolicyState):
            prefix = "".join(f"{key}/" for key in keys)
            inside = {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}
            arrays = {n: a for n, a in arrays.items() if not n.startswith(prefix)}
            for older in range(version, FORMAT):
                inside = _CHAIN[older].state(inside, node)
            arrays |= {prefix + name: array for name, array in inside.items()}
    return arrays
