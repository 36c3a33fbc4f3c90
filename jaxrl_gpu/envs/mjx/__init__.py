"""Tasks on your own MJCF model, simulated by MJX."""

from jaxrl_gpu.envs.loading import importing_mjx, unpin_mjx

with importing_mjx():
    from jaxrl_gpu.envs.mjx.env import MjxEnv

unpin_mjx()

__all__ = ["MjxEnv"]
