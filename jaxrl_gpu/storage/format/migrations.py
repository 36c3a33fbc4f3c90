"""The chain that brings what an older release wrote up to the present format, as it is read.

Nothing on disk is rewritten. `config.json` and each checkpoint state their own format, since a
resumed run holds checkpoints of both.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_gpu.agents.parts import OffPolicyState
from jaxrl_gpu.agents.ppo import PPOState
from jaxrl_gpu.agents.sac import MEAN_ENTROPY
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import is_privileged
from jaxrl_gpu.storage.format import encoding, names
from jaxrl_gpu.storage.format.encoding import JsonObject

Arrays = dict[str, np.ndarray]


class Migration(NamedTuple):
    """From one format to the next."""

    settings: Callable[[JsonObject], JsonObject]
    """For the content of `config.json`."""
    state: Callable[[Arrays, PPOState | OffPolicyState], Arrays]
    """For the arrays of one built-in agent's state, given the state that they are to fill."""


def _settings_from_1(record: JsonObject) -> JsonObject:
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
        counts = names.arrays({"normalizer": {"count": like.normalizer.count}})
        arrays |= dict.fromkeys(counts, count)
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
    arrays = names.arrays({"normalizer": neutral})
    return {name: np.asarray(array) for name, array in arrays.items() if array.size}


def _renamed(arrays: Arrays, rules: dict[str, str]) -> Arrays:
    for pattern, replacement in rules.items():
        arrays = {re.sub(pattern, replacement, name): array for name, array in arrays.items()}
    return arrays


def _settings_from_2(record: JsonObject) -> JsonObject:
    """Format 3 gives networks other inputs, and says which settings did not come from a config."""
    _agent_from_2(record["config"]["agent"], record["spec"])
    return record | {"evaluation": {}, "overridden": {}, "overridden_known": False}


def _agent_from_2(agent: JsonObject, spec: JsonObject) -> None:
    """Sets what keeps its weights acting and learning as they did."""
    spec["older_inputs"], obs = True, encoding.decode_shapes(spec["obs"])
    if agent["$class"] in ("jaxrl_gpu.agents:SAC", "jaxrl_gpu.agents:FlashSAC"):
        agent["center_entropy"] = False
    if agent["$class"] == "agents.td3:TD3" and agent.get("actor_keys") is None:
        if isinstance(obs, dict) and any(map(is_privileged, obs)):  # which the starter's TD3 read
            agent["actor_keys"] = list(obs)
    encoder, teacher = agent.get("encoder"), agent.get("teacher")
    if isinstance(encoder, dict) and encoder.get("$class") == "jaxrl_gpu.networks:ConvEncoder":
        encoder["stacked_frames"] = all(leaf.ndim < 4 for leaf in jax.tree.leaves(obs))
    if isinstance(teacher, dict) and teacher.get("$class") == "jaxrl_gpu.agents:Teacher":
        _agent_from_2(teacher["agent"], teacher["spec"]["$spec"])


def _state_from_2(arrays: Arrays, like: PPOState | OffPolicyState) -> Arrays:
    """Format 3's SAC may hold its mean entropy, which the first gradient step sets."""
    if MEAN_ENTROPY not in like.params:
        return arrays
    zeros = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), like.params[MEAN_ENTROPY])
    return arrays | {f"params/{MEAN_ENTROPY}": zeros}


_CHAIN = {
    1: Migration(_settings_from_1, _state_from_1),
    2: Migration(_settings_from_2, _state_from_2),
}
"""By the format that each reads."""

FORMAT = max(_CHAIN) + 1  # the version of all that this release writes into a run directory


def new_in_episodes(fresh: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """The arrays that older formats may lack, by those of episodes that have just begun.

    Format 2 also carries the constants that follow from a mass, and the places of mocap bodies.
    Format 3 counts a head start apart from the episode's length, which held it before.
    """
    derived = "^envs/state/.*(invweight0|acc0|subtreemass|mocap_)"
    added = {name: array for name, array in fresh.items() if re.search(derived, name)}
    return added | {name: 0 * array for name, array in fresh.items() if name == "envs/head_start"}


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{path} has format version {version}, and this release reads up to "
            f"version {FORMAT}. Upgrade jaxrl-gpu."
        )


def upgrade_settings(record: JsonObject, version: int) -> JsonObject:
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
