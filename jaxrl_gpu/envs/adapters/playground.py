"""The adapter for MuJoCo Playground."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_gpu.envs.adapters.menagerie import Menagerie
from jaxrl_gpu.envs.adapters.stateful import StateEnv, unwrap
from jaxrl_gpu.envs.base import Env
from jaxrl_gpu.envs.drawing.camera import Camera, Filmed, Pose, pose_of, silent_mujoco
from jaxrl_gpu.envs.loading import Options, needs, quiet
from jaxrl_gpu.errors import UsageError, choose

with needs("playground"):
    import mujoco_playground as playground
    from brax.envs.wrappers import training
    from mujoco import MjSpec
    from mujoco_playground import MjxEnv, State
    from mujoco_playground._src import mjx_env

# Playground 0.2 compares MuJoCo's version as text, takes 3.17 for older than 3.3, and calls this.
if not hasattr(MjSpec, "find_body"):
    MjSpec.find_body = MjSpec.body


class _Playground(Filmed, StateEnv):
    def __init__(self, env: MjxEnv) -> None:
        config = getattr(env, "_config", {})
        super().__init__(env, config.get("episode_length"), config.get("action_repeat", 1))
        self.dt, self._camera = float(env.dt), Camera(env.mj_model)

    def supplied(self, state: State, rng: jax.Array) -> dict[str, Any]:
        entries = {"first_data": state.data, "first_obs": state.obs, "rng": rng}
        return {
            f"AutoResetWrapper_{k}": v for k, v in (entries | {"done_count": jnp.int32(0)}).items()
        }

    def pose(self, state: State) -> Pose:
        return pose_of(state.data)


def names() -> list[str]:
    suites = playground.dm_control_suite, playground.locomotion, playground.manipulation
    return [name for suite in suites for name in suite.ALL_ENVS]


def _dotted(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


@contextlib.contextmanager
def _installed_robots() -> Iterator[None]:
    own = mjx_env.MENAGERIE_PATH
    mjx_env.MENAGERIE_PATH = Menagerie(own)
    try:
        yield
    finally:
        mjx_env.MENAGERIE_PATH = own


def load(name: str, options: Options) -> Env:
    """The options are entries of the task's config, with dots for nested ones."""
    config = playground.registry.get_default_config(name)
    known = dict(_dotted(config.to_dict()))
    overrides: Options = {"impl": "jax"} if "impl" in known else {}
    for option, value in _dotted(options):
        option = choose(f"option of playground/{name}", option, known)
        overrides[option] = list(value) if isinstance(known[option], list) else value
    try:
        with quiet(), silent_mujoco(), _installed_robots():
            env = playground.registry.load(name, config, overrides)
    except UsageError:
        raise
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(f"Playground cannot build '{name}' with {options}: {error}") from error
    return adapt(env)


def owns(env: object) -> bool:
    return isinstance(getattr(env, "unwrapped", None), playground.MjxEnv)


def adapt(env: MjxEnv) -> Env:
    """Takes off the training wrappers and keeps their settings. `env` is not changed."""
    ours = playground.wrapper
    replaced = ours.BraxAutoResetWrapper, training.EpisodeWrapper, training.VmapWrapper
    env, settings = unwrap(env, replaced, ours.BraxDomainRandomizationVmapWrapper)
    if (impl := env.mjx_model.impl.value) != "jax":
        raise UsageError(
            f"This Playground environment uses impl='{impl}', and only MJX's own is supported. "
            "Load it with config_overrides={'impl': 'jax'}."
        )
    adapted = _Playground(env)
    vars(adapted).update(settings)
    return adapted
