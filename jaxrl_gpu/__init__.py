"""Reinforcement learning in which environments, replay and learning are one JAX program."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_gpu.envs import Env, Outcome, Vectorize, check_env, check_fused, make
    from jaxrl_gpu.errors import TrainingError, UsageError
    from jaxrl_gpu.evaluation import evaluate
    from jaxrl_gpu.kernels import FuseWarning, fuse
    from jaxrl_gpu.loop import init, train_step, train_steps
    from jaxrl_gpu.policy import Policy
    from jaxrl_gpu.run.api import train
    from jaxrl_gpu.run.config import Config
    from jaxrl_gpu.run.saved import load_policy
    from jaxrl_gpu.spaces import Box, Discrete

__version__ = "0.1.0"

__all__ = [
    "Box",
    "Config",
    "Discrete",
    "Env",
    "FuseWarning",
    "Outcome",
    "Policy",
    "TrainingError",
    "UsageError",
    "Vectorize",
    "check_env",
    "check_fused",
    "evaluate",
    "fuse",
    "init",
    "load_policy",
    "make",
    "train",
    "train_step",
    "train_steps",
]

_HOMES = (
    "errors",
    "spaces",
    "kernels",
    "envs",
    "policy",
    "loop",
    "evaluation",
    "run.config",
    "run.saved",
    "run.api",
)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the CLI shows what it is doing before JAX has loaded."""
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(f"{__name__}.{home}")
        if hasattr(module, name):
            globals()[name] = getattr(module, name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
