"""Environments: the protocol, `make` and the vectoriser."""

from jaxrl_gpu.envs.agreement import check_fused
from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.envs.canvas import Canvas
from jaxrl_gpu.envs.checker import check_env
from jaxrl_gpu.envs.episodes import Transition
from jaxrl_gpu.envs.registry import make
from jaxrl_gpu.envs.vectorize import Vectorize

__all__ = [
    "Canvas",
    "Env",
    "Outcome",
    "Transition",
    "Vectorize",
    "check_env",
    "check_fused",
    "make",
]
