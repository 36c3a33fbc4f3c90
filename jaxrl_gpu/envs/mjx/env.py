"""A base class for a task on your own MJCF model, simulated by MJX."""

import abc
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypedDict

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from mujoco import mjx

from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.envs.drawing.camera import Camera, Filmed, Pose, pose_of
from jaxrl_gpu.envs.mjx import derived
from jaxrl_gpu.envs.mjx.model import content, convert, read
from jaxrl_gpu.errors import UsageError, whole
from jaxrl_gpu.spaces import Box
from jaxrl_gpu.trees import Key, Obs, T


class _Following(Generic[T]):
    """An attribute that is worked out whenever it is read, until one is assigned."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else self._compute(instance)


class _State(TypedDict):
    data: mjx.Data
    model: dict[str, Array]
    """The fields that this episode replaces."""


class MjxEnv(Filmed, Env[_State]):
    """Subclass this with `observe`, `reward` and, if episodes can fail, `terminated`.

    They are given `mjx.Data`. Actions are the actuators' controls, within their `ctrlrange`.

    Args:
        path: The MJCF file. Episodes start at its first keyframe, if it has one.
        substeps: Steps of the physics for each action.
        mass_range: In every episode, each body's mass is scaled by a factor from this range.
        friction_range: Likewise one factor for the sliding friction of all geoms.
        start_noise: The most that is added to each joint's first position and velocity.

    Attributes:
        mj_model: MuJoCo's model, to look up names, as in `self.mj_model.body("torso").id`, or to edit.
        model: MJX's, which follows those edits.
    """

    episode_length: int | None = 1000

    def __init__(
        self,
        path: str | os.PathLike[str],
        substeps: int = 1,
        mass_range: tuple[float, float] = (1.0, 1.0),
        friction_range: tuple[float, float] = (1.0, 1.0),
        start_noise: float = 0.05,
    ) -> None:
        for name, bounds in (("mass_range", mass_range), ("friction_range", friction_range)):
            if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1]:
                raise UsageError(f"{name} must be (low, high) above 0, not {bounds!r}.")
        self.mj_model = read(Path(path).expanduser())
        self._model, self._assigned = convert(self.mj_model, str(path), edited=False), False
        self._source = content(self.mj_model)
        self.substeps, self.start_noise = whole("substeps", substeps), start_noise
        self.mass_range, self.friction_range = mass_range, friction_range

    @property
    def model(self) -> mjx.Model:
        if (source := content(self.mj_model)) != self._source:
            if self._assigned:
                raise UsageError(
                    "mj_model was edited after model was replaced. Edit mj_model first."
                )
            self._model = convert(self.mj_model, f"{type(self).__name__}.mj_model", edited=True)
            self._source = source
        return self._model

    @model.setter
    def model(self, model: mjx.Model) -> None:
        self._model, self._assigned, self._source = model, True, content(self.mj_model)

    @_Following
    def dt(self) -> float:  # type: ignore[override]
        return self.substeps * self.mj_model.opt.timestep

    @_Following
    def action_space(self) -> Box:  # type: ignore[override]
        limited = self.mj_model.actuator_ctrllimited.astype(bool)[:, None]
        low, high = np.where(limited, self.mj_model.actuator_ctrlrange, [-np.inf, np.inf]).T
        return Box(low, high)

    @functools.cached_property
    def _camera(self) -> Camera:  # type: ignore[override]
        return Camera(self.mj_model)

    @abc.abstractmethod
    def observe(self, data: mjx.Data) -> Obs:
        """An array, or a dict of arrays."""

    @abc.abstractmethod
    def reward(self, data: mjx.Data, action: Array) -> Array:
        """For the `data` that `action` led to."""

    def terminated(self, data: mjx.Data) -> Array | bool:
        return False

    def randomize(self, key: Key) -> dict[str, Array]:
        """The fields of `mjx.Model` that this episode replaces. Override it to vary others.

        The constants that MuJoCo derives from masses and inertias follow.
        """
        model, (mass_key, friction_key), fields = self.mj_model, jax.random.split(key), {}
        if tuple(self.mass_range) != (1, 1):
            scale = jax.random.uniform(mass_key, (model.nbody,), float, *self.mass_range)
            fields["body_mass"] = scale * model.body_mass
            fields["body_inertia"] = scale[:, None] * model.body_inertia
        if tuple(self.friction_range) != (1, 1):
            scale = jax.random.uniform(friction_key, (), float, *self.friction_range)
            fields["geom_friction"] = self.model.geom_friction.at[:, 0].multiply(scale)
            fields["pair_friction"] = self.model.pair_friction.at[:, :2].multiply(scale)
        return fields

    def start(self, key: Key, data: mjx.Data) -> mjx.Data:
        """Sets `qpos` and `qvel` for a new episode, within the joints' ranges.

        Free and ball joints keep their positions.
        """
        model = self.mj_model
        scalar = model.jnt_type >= mujoco.mjtJoint.mjJNT_SLIDE.value
        noise = self.start_noise * jax.random.uniform(key, (scalar.sum() + model.nv,), minval=-1)
        if model.nkey:
            fields = {name: name for name in ("qpos", "qvel", "act", "ctrl")}
            for name, short in (fields | {"mocap_pos": "mpos", "mocap_quat": "mquat"}).items():
                value = getattr(model, f"key_{short}")[0].reshape(getattr(data, name).shape)
                data = data.replace(**{name: jnp.asarray(value, float)})
        limited, places = model.jnt_limited.astype(bool)[:, None], model.jnt_qposadr[scalar]
        low, high = np.where(limited, model.jnt_range, [-np.inf, np.inf])[scalar].T
        qpos = jnp.asarray(data.qpos)
        qpos = qpos.at[places].set(jnp.clip(qpos[places] + noise[model.nv :], low, high))
        return data.replace(qpos=qpos, qvel=data.qvel + noise[: model.nv])

    def reset(self, key: Key) -> tuple[_State, Obs]:
        start_key, model_key = jax.random.split(key)
        fields, data = self.randomize(model_key), mjx.make_data(self.mj_model, impl="jax")
        if derived.INERTIAL & fields.keys():
            fields = derived.constants(self.model.replace(**fields), data) | fields
        model = self.model.replace(**fields)
        data = mjx.forward(model, self.start(start_key, data))
        data = derived.completed(model, data, data.qvel)
        return {"data": data, "model": fields}, self.observe(data)

    def step(self, key: Key, state: _State, action: Array) -> tuple[_State, Outcome]:
        model, data = self.model.replace(**state["model"]), state["data"]
        data = data.replace(ctrl=jnp.asarray(action, data.ctrl.dtype))

        def substep(count: int, before: tuple[mjx.Data, Array]) -> tuple[mjx.Data, Array]:
            data, _ = before
            return mjx.step(model, data), data.qvel

        data = derived.completed(
            model, *jax.lax.fori_loop(0, self.substeps, substep, (data, data.qvel))
        )
        outcome = Outcome(self.observe(data), self.reward(data, action), self.terminated(data))
        return state | {"data": data}, outcome

    def pose(self, state: _State) -> Pose:
        return pose_of(state["data"])
