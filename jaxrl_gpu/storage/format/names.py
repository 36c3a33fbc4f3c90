"""The names under which classes and fields are stored. Renaming one in the code leaves these alone.

Changing a name here changes the format, and needs an entry in `migrations`. Settings are stored
under their public names, which never change.
"""

from collections.abc import Callable, Iterator

import jax
import optax

from jaxrl_gpu import networks
from jaxrl_gpu.agents import PPO, PQN, SAC, Distill, FlashSAC, parts
from jaxrl_gpu.agents.distill import Carries, StudentState, Teacher
from jaxrl_gpu.agents.flash_sac import FlashMemory, HeldNoise
from jaxrl_gpu.agents.parts.on_policy import OnPolicyState
from jaxrl_gpu.agents.parts.returns import ReturnScale
from jaxrl_gpu.agents.ppo import PPOState
from jaxrl_gpu.core.curriculum import CurriculumState
from jaxrl_gpu.core.loop import Totals
from jaxrl_gpu.envs.episodes import EnvState, Episode
from jaxrl_gpu.envs.tasks import classic
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.replay import Replay, Rows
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

_FIELDS: dict[type, str] = {
    PPOState: "spec params optimizer normalizer value_normalizer rate_factor updates obeys_mask",
    parts.OffPolicyState: "spec params optimizer targets normalizer gradient_steps",
    OnPolicyState: "spec params optimizer normalizer updates",
    StudentState: "spec params optimizer normalizer updates teacher",
    Carries: "student teacher",
    FlashMemory: "replay returns",
    HeldNoise: "noise steps_left",
    ReturnScale: "normalizer largest",
    Normalizer: "count mean variance",
    Replay: "rows position steps",
    Rows: "obs action reward next_obs terminated truncated valid",
    EnvState: "state episode sound head_start",
    Episode: "reward length metrics",
    CurriculumState: "values progress at_level",
    Totals: "updates episodes episode diverged learner",
}
"""In the order of each class's fields. Those of other classes are stored under their own names."""


def nodes(tree: object, *keys: str) -> Iterator[tuple[tuple[str, ...], object]]:
    """`tree` and all that it holds, each with the stored names that lead to it."""
    yield keys, tree
    if not jax.tree_util.all_leaves([tree]):
        inside, _ = children(tree)
        stored = _FIELDS[type(tree)].split() if type(tree) in _FIELDS else inside
        for name, child in zip(stored, inside.values(), strict=True):
            yield from nodes(child, *keys, name)


def arrays(tree: object) -> dict[str, jax.Array]:
    """The leaves by their stored names, in JAX's order."""
    places = [keys for keys, node in nodes(tree) if jax.tree_util.all_leaves([node])]
    names = ["/".join(keys) or "value" for keys in places]
    return dict(zip(names, jax.tree.leaves(tree), strict=True))
