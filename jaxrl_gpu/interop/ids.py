"""Importing this registers ids for `gymnasium.make` and `make_vec`: brax/ant as jaxrl_gpu/brax-ant."""

import contextlib

from jaxrl_gpu.envs import registry
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.interop.gymnasium import gymnasium


def _register(source: str) -> None:
    for name in registry.adapter(source).names():
        gymnasium.register(
            f"jaxrl_gpu/{source}-{name}",
            entry_point="jaxrl_gpu.interop.gymnasium:GymnasiumEnv",
            vector_entry_point="jaxrl_gpu.interop.gymnasium:GymnasiumVectorEnv",
            kwargs={"env": f"{source}/{name}"},
            disable_env_checker=True,
        )


for _source in ("classic", "mjx", "brax", "playground", "gymnax"):
    with contextlib.suppress(UsageError):  # its extra is not installed
        _register(_source)
