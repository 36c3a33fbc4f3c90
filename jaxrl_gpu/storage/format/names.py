"""The names under which classes and fields are stored, which outlive their names in the code.

Changing a name here changes the format, and needs an entry in `migrations`. Settings are stored
under their public names, which never change.
"""

from collections.abc import Callable, Iterator

import jax
import optax

from jaxrl_gpu import networks
from jaxrl_gpu.agents import PPO, PQN, SAC, Distill, FlashSAC, parts
from jaxrl_gpu.agents.distill import StudentState, Teacher
from jaxrl_gpu.agents.parts.on_policy import OnPolicyState
from jaxrl_gpu.agents.ppo import PPOState
from jaxrl_gpu.envs.episodes import EnvState
from jaxrl_gpu.envs.tasks import classic
from jaxrl_gpu.support.trees import children

_OPTIMIZERS = "adabelief adafactor adagrad adam adamax adamw amsgrad lamb lion radam rmsprop sgd"
BUILT_IN: dict[str, Callable[..., object]] = {
    "jaxrl_gpu.agents:PPO": PPO,
    "jaxrl_gpu.agents:SAC": SAC,
    "jaxrl_gpu.agents:FlashSAC": FlashSAC,
    "jaxrl_gpu.agents:PQN": PQN,
    "jaxrl_gpu.agents:Distill": Distill,
    "jaxrl_gpu.agents:Teacher": Teacher,
    "jaxrl_gpu.agents.parts:adam": parts.adam,
    "jaxrl_gpu.networks:MLP": networks.MLP,
    "jaxrl_gpu.networks:ConvEncoder": networks.ConvEncoder,
    "jaxrl_gpu.networks:flatten": networks.flatten,
    "jaxrl_gpu.envs.classic:CartPole": classic.CartPole,
    "jaxrl_gpu.envs.classic:Pendulum": classic.Pendulum,
    "jaxrl_gpu.envs.classic:Acrobot": classic.Acrobot,
    "jaxrl_gpu.envs.classic:MountainCar": classic.MountainCar,
    "jaxrl_gpu.envs.classic:MountainCarContinuous": classic.MountainCarContinuous,
    **{f"optax:{name}": getattr(optax, name) for name in _OPTIMIZERS.split()},
}
"""What a run may name without being trusted."""

_AGENT_STATES = PPOState, parts.OffPolicyState, OnPolicyState, StudentState
_RENAMED: dict[type, dict[str, str]] = {
    **dict.fromkeys(_AGENT_STATES, {"opt_state": "optimizer"}),
    EnvState: {"finite": "sound"},
}
"""The stored name of each field that the code has renamed since it was first stored."""


def nodes(tree: object, *keys: str) -> Iterator[tuple[tuple[str, ...], object]]:
    """`tree` and all that it holds, each with the stored names that lead to it."""
    yield keys, tree
    if not jax.tree_util.all_leaves([tree]):
        inside, _ = children(tree)
        renamed = _RENAMED.get(type(tree), {})
        for name, child in inside.items():
            yield from nodes(child, *keys, renamed.get(name, name))


def arrays(tree: object) -> dict[str, jax.Array]:
    """The leaves by their stored names, in JAX's order."""
    places = [keys for keys, node in nodes(tree) if jax.tree_util.all_leaves([node])]
    names = ["/".join(keys) or "value" for keys in places]
    return dict(zip(names, jax.tree.leaves(tree), strict=True))
