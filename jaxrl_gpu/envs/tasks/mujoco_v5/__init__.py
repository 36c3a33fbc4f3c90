"""Gymnasium's v5 MuJoCo tasks, on its models, simulated by MJX."""

from jaxrl_gpu.envs.base import Env
from jaxrl_gpu.envs.loading import Options, build, importing_mjx

with importing_mjx():
    from jaxrl_gpu.envs.tasks.mujoco_v5 import arms, humanoids, pendulums, runners

_TASKS: dict[str, type[Env]] = {
    "Ant-v5": runners.Ant,
    "HalfCheetah-v5": runners.HalfCheetah,
    "Hopper-v5": runners.Hopper,
    "Humanoid-v5": humanoids.Humanoid,
    "HumanoidStandup-v5": humanoids.HumanoidStandup,
    "InvertedDoublePendulum-v5": pendulums.InvertedDoublePendulum,
    "InvertedPendulum-v5": pendulums.InvertedPendulum,
    "Pusher-v5": arms.Pusher,
    "Reacher-v5": arms.Reacher,
    "Swimmer-v5": runners.Swimmer,
    "Walker2d-v5": runners.Walker2d,
}


def names() -> list[str]:
    return list(_TASKS)


def load(name: str, options: Options) -> Env:
    return build(_TASKS[name], options, f"mjx/{name}")


def is_checked(name: str, options: Options) -> bool:
    """The tests compare each task's kernel with Gymnasium, under the default options."""
    return not options
