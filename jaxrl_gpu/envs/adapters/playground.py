"""The adapter for MuJoCo Playground."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.envs.adapters.menagerie import Menagerie
from jaxrl_gpu.envs.adapters.stateful import StateEnv, unwrap
from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.envs.drawing.camera import Camera, MujocoRendering, Pose, pose_of
from jaxrl_gpu.envs.loading import Options, needs, quiet
from jaxrl_gpu.envs.mujoco_utils import silent_mujoco
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.kernels.jaxprs.keys import as_words
from jaxrl_gpu.support.trees import Key, Obs

with needs("playground"):
    import mujoco_playground as playground
    from brax.envs.wrappers import training
    from ml_collections import ConfigDict
    from mujoco import MjSpec, mjx
    from mujoco_playground import MjxEnv, State
    from mujoco_playground._src import mjx_env

# Playground 0.2 compares MuJoCo's version as text, takes 3.17 for older than 3.3, and calls this.
if not hasattr(MjSpec, "find_body"):
    MjSpec.find_body = MjSpec.body


_DRAW = "jaxrl_gpu/draw"  # the entry of `info` with the key of this episode's model


class _Playground(MujocoRendering, StateEnv):
    """A Playground task. Its adjustable attributes have the dotted names of its config's entries."""

    randomizer: Callable[[mjx.Model, jax.Array], tuple[mjx.Model, object]] | None = None

    def __init__(self, env: MjxEnv) -> None:
        config = getattr(env, "_config", {})
        super().__init__(env, config.get("episode_length"), config.get("action_repeat", 1))
        self.dt, self.mj_camera = float(env.dt), Camera(env.mj_model)

    def reset(self, key: Key) -> tuple[State, Obs]:
        drawn = {}
        if self.randomizer is not None:
            key, model_key = jax.random.split(key)
            drawn[_DRAW] = as_words(model_key)
        state, obs = StateEnv.reset(self._for_episode(drawn), key)
        return state.replace(info=state.info | drawn), obs

    def step(self, key: Key, state: State, action: jax.Array) -> tuple[State, Outcome]:
        return StateEnv.step(self._for_episode(state.info), key, state, action)

    def _for_episode(self, info: Mapping[str, jax.Array]) -> Self:
        """A copy whose task has the present values in its config, and the episode's model.

        That model is drawn again in every step, from the same key. Carried in the state, the
        elements that never vary would no longer be constants of the kernel.
        """
        if not self.adjustable and self.randomizer is None:
            return self
        other = copy.copy(self)
        other.env = copy.copy(self.env)
        if self.adjustable:
            other.env._config = ConfigDict(self.env._config.to_dict(), type_safe=False)
            values = {name: vars(self)[name] for name in self.adjustable}
            other.env._config.update_from_flattened_dict(values)
        if self.randomizer is not None:
            model = self.env.mjx_model
            batch_of_one, _ = self.randomizer(model, info[_DRAW][None])
            other.env._mjx_model = jax.tree.map(_like_own, model, batch_of_one)
        return other

    def auto_reset_info(self, state: State, rng: jax.Array) -> dict[str, Any]:
        info = dict(first_data=state.data, first_obs=state.obs, rng=rng, done_count=jnp.int32(0))
        return {f"AutoResetWrapper_{name}": value for name, value in info.items()}

    def pose(self, state: State) -> Pose:
        return pose_of(state.data)


def _like_own(own: jax.Array, drawn: jax.Array) -> jax.Array:
    return own if drawn is own else drawn.reshape(own.shape)


def names() -> list[str]:
    suites = playground.dm_control_suite, playground.locomotion, playground.manipulation
    return [name for suite in suites for name in suite.ALL_ENVS]


def _dotted(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _watched(entries: Mapping[str, Any], read: set[str], prefix: str = "") -> ConfigDict:
    """A config that adds the dotted name of each entry that is read to `read`."""

    class Watched(ConfigDict):
        def __getitem__(self, name: str) -> Any:
            read.add(prefix + name)
            return super().__getitem__(name)

    config = Watched()
    for name, value in entries.items():
        nested = isinstance(value, Mapping)
        config[name] = _watched(value, read, f"{prefix}{name}.") if nested else value
    return config


def load(name: str, options: Options) -> Env:
    """Options are the config's entries, with dots for nested ones, `randomize` and `adjustable`."""
    read: set[str] = set()
    config = playground.registry.get_default_config(name)
    known = dict(_dotted(config.to_dict()))
    ours: Options = {"randomize": False, "adjustable": ()}
    overrides: Options = {"impl": "jax"} if "impl" in known else {}
    for option, value in _dotted(options):
        option = choose(f"option of playground/{name}", option, [*known, *ours])
        if option in ours:
            ours[option] = value
        else:
            overrides[option] = list(value) if isinstance(known[option], list) else value
    _refuse_vision(known | overrides)
    randomizer = _randomizer(name, ours["randomize"])
    adjustable = _adjustable(name, ours["adjustable"], known)
    try:
        if adjustable:
            config.update_from_flattened_dict(overrides)
            config, overrides = _watched(config.to_dict(), read), {}
        robots = Menagerie(mjx_env.MENAGERIE_PATH)
        with quiet(), silent_mujoco(), mock.patch.object(mjx_env, "MENAGERIE_PATH", robots):
            env = playground.registry.load(name, config, overrides)
    except UsageError:
        raise
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(f"Playground cannot build '{name}' with {options}: {error}") from error
    if built_in := [entry for entry in adjustable if entry in read]:
        raise UsageError(
            f"playground/{name} reads {built_in[0]} as it is built, so that cannot change during "
            "a run. Give it as an option, and leave it out of adjustable."
        )
    adapted = adapt(env)
    adapted.randomizer, adapted.adjustable = randomizer, adjustable
    vars(adapted).update({entry: env._config[entry] for entry in adjustable})
    return adapted


def _refuse_vision(config: Mapping[str, object]) -> None:
    if config.get("vision"):
        raise UsageError(
            "Playground's vision=True needs the cameras of Warp's renderer, which are not "
            "supported. Leave out vision, and the task observes its state."
        )


def _randomizer(name: str, wanted: object) -> Callable[..., Any] | None:
    if wanted not in (True, False):
        raise UsageError(f"randomize must be True or False, not {wanted!r}.")
    with quiet():
        found = playground.registry.get_domain_randomizer(name) if wanted else None
    if wanted and found is None:
        raise UsageError(f"Playground has no randomiser for {name}. Leave out randomize.")
    return found


def _adjustable(name: str, given: object, known: Options) -> tuple[str, ...]:
    given = given.split(",") if isinstance(given, str) else given
    if not isinstance(given, tuple | list):
        raise UsageError(f"adjustable must name entries of the task's config, not {given!r}.")
    entries = [choose(f"entry of playground/{name}'s config", entry, known) for entry in given]
    for entry in entries:
        if np.asarray(known[entry]).dtype.kind != "f":
            raise UsageError(f"{entry} is {known[entry]!r}, and only floats can be adjustable.")
    return tuple(dict.fromkeys(entries))


def owns(env: object) -> bool:
    return isinstance(getattr(env, "unwrapped", None), playground.MjxEnv)


def adapt(env: MjxEnv) -> _Playground:
    """Takes off the training wrappers and keeps their settings. `env` is not changed."""
    wrapper = playground.wrapper
    replaced = wrapper.BraxAutoResetWrapper, training.EpisodeWrapper, training.VmapWrapper
    env, settings = unwrap(env, replaced, refused=wrapper.BraxDomainRandomizationVmapWrapper)
    _refuse_vision(getattr(env, "_config", {}))
    if (impl := env.mjx_model.impl.value) != "jax":
        raise UsageError(
            f"This Playground environment uses impl='{impl}', and only MJX's own is supported. "
            "Load it with config_overrides={'impl': 'jax'}."
        )
    adapted = _Playground(env)
    vars(adapted).update(settings)
    return adapted
