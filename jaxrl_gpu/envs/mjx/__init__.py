"""Tasks on your own model, simulated by MJX."""

from jaxrl_gpu.envs.loading import importing_mjx, unpin_mjx

with importing_mjx():
    from jaxrl_gpu.envs.mjx.env import MjxEnv
    from jaxrl_gpu.envs.mjx.urdf import from_urdf

unpin_mjx()

__all__ = ["MjxEnv", "from_urdf"]
