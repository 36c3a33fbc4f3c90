"""The adapter for MuJoCo Playground."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl_gpu.envs.base import Env
from jaxrl_gpu.envs.camera import Camera, pose_of, silent_mujoco
from jaxrl_gpu.envs.loading import quiet, require
from jaxrl_gpu.envs.stateful import StateEnv, unwrap
from jaxrl_gpu.errors import UsageError, choose

playground = require("mujoco_playground", "playground")

# Playground 0.2 compares MuJoCo's version as text, takes 3.17 for older than 3.3, and calls this.
_MjSpec = require("mujoco", "playground").MjSpec
if not hasattr(_MjSpec, "find_body"):
    _MjSpec.find_body = _MjSpec.body


class _Playground(StateEnv):
    def __init__(self, env: Any) -> None:
        config = getattr(env, "_config", {})
        super().__init__(env, config.get("episode_length"), config.get("action_repeat", 1))
        self.dt, self._camera = float(env.dt), Camera(env.mj_model)

    def pose(self, state: Any) -> Any:
        return pose_of(state.data)

    def render(self, pose: Any) -> np.ndarray:
        return self._camera.draw(pose)


def names() -> list[str]:
    suites = playground.dm_control_suite, playground.locomotion, playground.manipulation
    return [name for suite in suites for name in suite.ALL_ENVS]


def _dotted(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def load(name: str, options: dict[str, Any]) -> Env:
    """The options are entries of the task's config, with dots for nested ones."""
    config = playground.registry.get_default_config(name)
    known = dict(_dotted(config.to_dict()))
    overrides: dict[str, Any] = {"impl": "jax"} if "impl" in known else {}
    for option, value in _dotted(options):
        option = choose(f"option of playground/{name}", option, known)
        overrides[option] = list(value) if isinstance(known[option], list) else value
    try:
        with quiet(), silent_mujoco():
            env = playground.registry.load(name, config, overrides)
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        raise UsageError(
            f"playground/{name} needs the models of MuJoCo Menagerie, which Playground could not "
            f"fetch with git ({error}). Run it once with a network."
        ) from error
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(f"Playground cannot build '{name}' with {options}: {error}") from error
    return adapt(env)


def owns(env: Any) -> bool:
    return isinstance(getattr(env, "unwrapped", None), playground.MjxEnv)


def adapt(env: Any) -> Env:
    """Takes off the training wrappers and keeps their settings. `env` is not changed."""
    from brax.envs.wrappers import training

    ours = playground.wrapper
    replaced = ours.BraxAutoResetWrapper, training.EpisodeWrapper, training.VmapWrapper
    env, settings = unwrap(env, replaced, (ours.BraxDomainRandomizationVmapWrapper,))
    if (impl := env.mjx_model.impl.value) != "jax":
        raise UsageError(
            f"This Playground environment uses impl='{impl}', and only MJX's own is supported. "
            "Load it with config_overrides={'impl': 'jax'}."
        )
    adapted = _Playground(env)
    vars(adapted).update(settings)
    return adapted
