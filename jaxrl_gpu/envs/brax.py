"""The adapter for Brax."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxrl_gpu.envs.base import Env
from jaxrl_gpu.envs.camera import Camera, silent_mujoco
from jaxrl_gpu.envs.loading import build, quiet, spell
from jaxrl_gpu.envs.stateful import StateEnv, unwrap
from jaxrl_gpu.errors import UsageError, choose

with quiet():
    from brax import envs as brax_envs
    from brax.envs.wrappers import training

BACKENDS = ("spring", "positional", "generalized", "mjx")

_REPLACED_WRAPPERS = (
    training.VmapWrapper,
    training.EpisodeWrapper,
    training.AutoResetWrapper,
    training.EvalWrapper,
)


class _Simulated(StateEnv):
    """A Brax environment with a MuJoCo model, which can draw it."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, 1000)
        self.dt, self._camera = float(env.dt), Camera(env.sys.mj_model)

    def pose(self, state: Any) -> Any:
        return {"qpos": state.pipeline_state.q}

    def render(self, pose: Any) -> np.ndarray:
        return self._camera.draw(pose)


def names() -> list[str]:
    return sorted(brax_envs._envs)


def _spelled(name: str, options: dict[str, Any]) -> dict[str, Any]:
    options = spell(brax_envs._envs[name], options, f"brax/{name}")
    if "backend" in options:
        options["backend"] = choose("Brax back end", options["backend"], BACKENDS)
    return options


def load(name: str, options: dict[str, Any]) -> Env:
    options = _spelled(name, options)
    try:
        with quiet(), silent_mujoco():
            env = build(brax_envs._envs[name], options, f"brax/{name}")
    except UsageError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise UsageError(f"Brax cannot build '{name}' with {options}: {error}") from error
    return adapt(env)


def is_checked(name: str, options: dict[str, Any]) -> bool:
    options = _spelled(name, options)
    ours = brax_envs._envs[name].__module__.startswith("brax.")
    return (
        ours
        and name == "ant"
        and set(options) == {"backend"}
        and options["backend"] != "generalized"
    )


def owns(env: Any) -> bool:
    # Brax's wrappers also go around Playground's environments.
    return isinstance(env, brax_envs.Env) and isinstance(env.unwrapped, brax_envs.Env)


def adapt(env: Any) -> Env:
    """Takes off Brax's training wrappers and keeps their settings. `env` is not changed."""
    env, settings = unwrap(env, _REPLACED_WRAPPERS, (training.DomainRandomizationVmapWrapper,))
    drawn = getattr(getattr(env, "sys", None), "mj_model", None) is not None
    adapted = _Simulated(env) if drawn else StateEnv(env, 1000)
    vars(adapted).update(settings)
    return adapted
