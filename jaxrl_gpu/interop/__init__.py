"""Our environments, for other learners. Each class imports only the package that it serves."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_gpu.interop.gymnasium import GymnasiumEnv, GymnasiumVectorEnv
    from jaxrl_gpu.interop.sb3 import SB3VecEnv
    from jaxrl_gpu.interop.torch import TorchVectorEnv

__all__ = ["GymnasiumEnv", "GymnasiumVectorEnv", "SB3VecEnv", "TorchVectorEnv"]

_HOMES = dict(zip(__all__, ("gymnasium", "gymnasium", "sb3", "torch"), strict=True))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
