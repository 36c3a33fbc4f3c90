"""A base class for a task on your own model, simulated by MJX."""

import abc
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from mujoco import mjx

from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.envs.drawing.camera import Camera, MujocoRendering, Pose, pose_of
from jaxrl_gpu.envs.mjx import derived, randomization
from jaxrl_gpu.envs.mjx.model import Source, content, convert, label, read
from jaxrl_gpu.envs.mjx.randomization import Bounds, Fields, check_range, field_of, varies
from jaxrl_gpu.errors import UsageError, check_int
from jaxrl_gpu.spaces import Box
from jaxrl_gpu.support import diagnostics
from jaxrl_gpu.support.trees import Key, Obs, T


class _ComputedDefault(Generic[T]):
    """An attribute that is computed whenever it is read, until a value is assigned."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else self._compute(instance)


class _MjxState(TypedDict):
    data: mjx.Data
    model: Fields
    """The model's fields that this episode replaces."""
    info: NotRequired[Any]


class MjxEnv(MujocoRendering, Env[_MjxState]):
    """Subclass this with `observe`, `reward` and, if episodes can fail, `terminated`.

    They are given `mjx.Data`. Actions are the actuators' controls, within their `ctrlrange`, unless
    you set `action_space` and write `to_controls`.

    A task with state of its own, such as a command, writes `initial_info`. That `info` is then the
    last argument of every method below that takes `data`. A step calls, in this order:
    `before_step`; `to_controls` and the physics, `substeps` times; `reward`; `terminated`;
    `after_step`; `observe`.

    Args:
        path: An MJCF file, an `MjSpec` or an `MjModel`. Episodes start at its first keyframe, if any.
        substeps: Steps of the physics for each action.
        mass_range: Domain randomisation: the range of each body's mass factor, drawn per episode.
        friction_range: Likewise one factor for the sliding friction of all geoms.
        start_noise: The most that is added to each joint's first position and velocity.
        ranges: For other float fields of the model, such as "dof_damping" or "opt.gravity", the
            range of the factors that scale each of their rows in every episode. What is physically
            one number gets one factor: a servo's gain in its two fields, and mass with inertia.

    Attributes:
        mj_model: MuJoCo's model, to look up names, as in `self.mj_model.body("torso").id`, or to edit.
        model: MJX's model, which is read-only and follows those edits.
    """

    episode_length: int | None = 1000

    def __init__(
        self,
        path: Source,
        substeps: int = 1,
        mass_range: Bounds = (1.0, 1.0),
        friction_range: Bounds = (1.0, 1.0),
        start_noise: float = 0.05,
        ranges: Mapping[str, Bounds] | None = None,
    ) -> None:
        check_range("mass_range", mass_range)
        check_range("friction_range", friction_range)
        self.mj_model = read(path)
        self._model = convert(self.mj_model, label(path), edited=False)
        self._source = content(self.mj_model)
        self.substeps, self.start_noise = check_int("substeps", substeps), start_noise
        self.mass_range, self.friction_range = mass_range, friction_range
        self._ranges = dict(ranges or {})
        for name, bounds in self._ranges.items():
            field_of(self._model, name)
            check_range(f"The range of {name}", bounds, above_zero=False)

    @property
    def model(self) -> mjx.Model:
        if (source := content(self.mj_model)) != self._source:
            self._model = convert(self.mj_model, f"{type(self).__name__}.mj_model", edited=True)
            self._source = source
        return self._model

    @_ComputedDefault
    def dt(self) -> float:  # type: ignore[override]
        return self.substeps * self.mj_model.opt.timestep

    @_ComputedDefault
    def action_space(self) -> Box:  # type: ignore[override]
        limited = self.mj_model.actuator_ctrllimited.astype(bool)[:, None]
        low, high = np.where(limited, self.mj_model.actuator_ctrlrange, [-np.inf, np.inf]).T
        return Box(low, high)

    @functools.cached_property
    def mj_camera(self) -> Camera:  # type: ignore[override]
        return Camera(self.mj_model)

    @abc.abstractmethod
    def observe(self, data: mjx.Data, *info: Any) -> Obs:
        """An array, or a dict of arrays."""

    @abc.abstractmethod
    def reward(self, data: mjx.Data, action: Array, *info: Any) -> Array | Mapping[str, Array]:
        """The reward for the `data` that `action` led to. A dict's terms are summed, and logged."""

    def terminated(self, data: mjx.Data, *info: Any) -> Array | bool:
        return False

    def initial_info(self, key: Key) -> Any:
        """Optional: the task's own state at the start of an episode, as any pytree of arrays."""
        raise NotImplementedError

    def before_step(self, key: Key, data: mjx.Data, *info: Any) -> mjx.Data:
        """Optional: perturbs the robot, through `qvel` or `xfrc_applied`."""
        return data

    def to_controls(self, data: mjx.Data, action: Array, *info: Any) -> Array:
        """The actuators' controls for one step of the physics, such as targets or PD torques."""
        return action

    def after_step(self, key: Key, data: mjx.Data, action: Array, info: Any) -> Any:
        """The next `info`: the place to note the action, or to draw a new command."""
        return info

    def randomize(self, key: Key) -> Fields:
        """The fields of `mjx.Model` that this episode replaces. Override it to draw them otherwise.

        The constants that MuJoCo derives from masses and inertias follow.
        """
        model, (mass_key, friction_key), drawn = self.mj_model, jax.random.split(key), {}
        if varies(self.mass_range):
            scale = jax.random.uniform(mass_key, (model.nbody,), float, *self.mass_range)
            drawn["body_mass"] = scale * model.body_mass
            drawn["body_inertia"] = scale[:, None] * model.body_inertia
        if varies(self.friction_range):
            scale = jax.random.uniform(friction_key, (), float, *self.friction_range)
            drawn["geom_friction"] = self.model.geom_friction.at[:, 0].multiply(scale)
            drawn["pair_friction"] = self.model.pair_friction.at[:, :2].multiply(scale)
        return drawn | randomization.scaled(key, self.model, self._ranges, drawn)

    def start(self, key: Key, data: mjx.Data, *info: Any) -> mjx.Data:
        """Sets `qpos` and `qvel` for a new episode, within the joints' ranges.

        Free and ball joints keep their positions, and a joint that an equality ties to another follows.
        """
        model = self.mj_model
        scalar = model.jnt_type >= mujoco.mjtJoint.mjJNT_SLIDE.value
        noise = self.start_noise * jax.random.uniform(key, (scalar.sum() + model.nv,), minval=-1)
        if model.nkey:
            for name in ("qpos", "qvel", "act", "ctrl", "mocap_pos", "mocap_quat"):
                value = getattr(model, f"key_{name.replace('mocap_', 'm')}")[0]
                value = jnp.asarray(value.reshape(getattr(data, name).shape), float)
                data = data.replace(**{name: value})
        limited, places = model.jnt_limited.astype(bool)[:, None], model.jnt_qposadr[scalar]
        low, high = np.where(limited, model.jnt_range, [-np.inf, np.inf])[scalar].T
        qpos = jnp.asarray(data.qpos)
        qpos = qpos.at[places].set(jnp.clip(qpos[places] + noise[model.nv :], low, high))
        return derived.coupled(model, data.replace(qpos=qpos, qvel=data.qvel + noise[: model.nv]))

    def reset(self, key: Key) -> tuple[_MjxState, Obs]:
        info = self.initial_info(jax.random.fold_in(key, 2)) if self._has_info() else None
        return self._call(self.begin_episode, key, info=info)

    def begin_episode(self, key: Key, info: Any = None) -> tuple[_MjxState, Obs]:
        """`reset` with a given `info`. A `restart` of your own can end with this."""
        start_key, model_key = jax.random.split(key)
        data = mjx.make_data(self.mj_model, impl="jax")
        if self._ranges:  # here, since the model may be edited after the constructor
            randomization.require_effect(self.model, self._ranges, data)
        drawn = randomization.checked(self.model, self.randomize(model_key))
        self._require_ranges_in(drawn)
        if derived.INERTIAL & drawn.keys():
            drawn = derived.constants(self.model.tree_replace(drawn), data) | drawn
        model = self.model.tree_replace(drawn)
        data = mjx.forward(model, self._call(self.start, start_key, data, info=info))
        data = derived.completed(model, data, data.qvel)
        state: _MjxState = {"data": data, "model": drawn}
        if self._has_info():
            state["info"] = info
        return state, self._call(self.observe, data, info=info)

    def _require_ranges_in(self, drawn: Fields) -> None:
        """Refuses a range that an overridden `randomize` does not apply."""
        named = [("body_mass", self.mass_range), ("geom_friction", self.friction_range)]
        for given, bounds in [*named, *self._ranges.items()]:
            name, _ = field_of(self.model, given)
            if varies(bounds) and name not in drawn:
                raise UsageError(
                    f"{type(self).__name__}.randomize does not draw {name}, so its range would have "
                    "no effect. Return super().randomize(key) | your own fields, or drop the range."
                )

    def step(self, key: Key, state: _MjxState, action: Array) -> tuple[_MjxState, Outcome]:
        before_key, after_key = jax.random.split(key)
        model = self.model.tree_replace(state["model"])
        call = functools.partial(self._call, info=state.get("info"))
        data = call(self.before_step, before_key, state["data"])
        data = self._simulate(model, data, action, state.get("info"))
        reward, terms = call(self.reward, data, action), None
        if isinstance(reward, Mapping):
            terms = {f"reward/{name}": jnp.asarray(term, float) for name, term in reward.items()}
            reward = sum(terms.values(), jnp.zeros(()))
        terminated, state = call(self.terminated, data), state | {"data": data}
        if self._has_info():
            state["info"] = call(self.after_step, after_key, data, action)
        elif self._overrides("after_step"):
            self._after_step_without_info(after_key, data, action)
        obs = self._call(self.observe, data, info=state.get("info"))
        return state, Outcome(obs, reward, terminated, metrics=terms)

    def _after_step_without_info(self, key: Key, data: mjx.Data, action: Array) -> None:
        hook: Callable[..., object] = self.after_step
        takes_info = len(inspect.signature(hook).parameters) > 3
        if (hook(key, data, action, None) if takes_info else hook(key, data, action)) is not None:
            raise UsageError(
                f"{type(self).__name__}.after_step returns the next info{diagnostics.defined_at(hook)}, "
                "but the task keeps none. Write initial_info(self, key), or to change data, "
                "before_step."
            )

    def _simulate(self, model: mjx.Model, data: mjx.Data, action: Array, info: Any) -> mjx.Data:
        def substep(count: int, before: tuple[mjx.Data, Array]) -> tuple[mjx.Data, Array]:
            data, _ = before
            given = self._call(self.to_controls, data, action, info=info)
            controls = jnp.asarray(given, data.ctrl.dtype)
            if controls.shape != data.ctrl.shape:
                raise UsageError(
                    f"{type(self).__name__}.to_controls must give one number for each of the "
                    f"{model.nu} actuators, not the shape {controls.shape}."
                )
            return self._integrate(model, data.replace(ctrl=controls)), data.qvel

        data, earlier_qvel = jax.lax.fori_loop(0, self.substeps, substep, (data, data.qvel))
        return derived.completed(model, data, earlier_qvel)

    def _integrate(self, model: mjx.Model, data: mjx.Data) -> mjx.Data:
        return derived.step(self.mj_model, model, data)

    def _call(self, hook: Callable[..., T], *args: object, info: Any) -> T:
        """Calls a hook, which takes `info` only in a task that has one."""
        return hook(*args, info) if self._has_info() else hook(*args)

    def _has_info(self) -> bool:
        return self._overrides("initial_info")

    def _overrides(self, hook: str) -> bool:
        """Whether the subclass, or an attribute of this object, replaces `hook`."""
        return getattr(getattr(self, hook), "__func__", None) is not getattr(MjxEnv, hook)

    def pose(self, state: _MjxState) -> Pose:
        return pose_of(state["data"])
