"""A base class for a task on your own MJCF model, simulated by MJX."""

from __future__ import annotations

import abc
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.envs.camera import Camera, pose_of, silent_mujoco
from jaxrl_gpu.envs.loading import quiet
from jaxrl_gpu.errors import UsageError, whole
from jaxrl_gpu.spaces import Box

with quiet():
    import mujoco
    from mujoco import mjx

__all__ = ["MjxEnv"]

Array = jax.Array


class MjxEnv(Env):
    """Subclass this with `observe`, `reward` and, if episodes can fail, `terminated`.

    They are given `mjx.Data`. Actions are the actuators' controls, within their `ctrlrange`.

    Args:
        path: The MJCF file. Episodes start at its first keyframe, if it has one.
        substeps: Steps of the physics for each action.
        mass_range: In every episode, each body's mass is scaled by a factor from this range.
        friction_range: Likewise one factor for the sliding friction of all geoms.
        start_noise: The most that is added to each joint's first position and velocity.

    Attributes:
        mj_model: MuJoCo's model, to look up names: `self.mj_model.body("torso").id`.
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
        self.mj_model, self.model = _load(Path(path).expanduser())
        self.substeps, self.start_noise = whole("substeps", substeps), start_noise
        self.mass_range, self.friction_range = mass_range, friction_range
        self.dt, self._camera = self.substeps * self.mj_model.opt.timestep, Camera(self.mj_model)
        limited = self.mj_model.actuator_ctrllimited.astype(bool)[:, None]
        low, high = np.where(limited, self.mj_model.actuator_ctrlrange, [-np.inf, np.inf]).T
        self.action_space = Box(low, high)

    @abc.abstractmethod
    def observe(self, data: Any) -> Any:
        """An array, or a dict of arrays."""

    @abc.abstractmethod
    def reward(self, data: Any, action: Array) -> Array:
        """For the `data` that `action` led to."""

    def terminated(self, data: Any) -> Array | bool:
        return False

    def randomize(self, key: Array) -> dict[str, Array]:
        """The fields of `mjx.Model` that this episode replaces. Override it to vary others."""
        model, (mass_key, friction_key), fields = self.mj_model, jax.random.split(key), {}
        if tuple(self.mass_range) != (1, 1):
            scale = jax.random.uniform(mass_key, (model.nbody,), float, *self.mass_range)
            below = np.eye(model.nbody)
            for body in range(model.nbody - 1, 0, -1):
                below[model.body_parentid[body]] += below[body]
            fields["body_mass"] = scale * model.body_mass
            fields["body_inertia"] = scale[:, None] * model.body_inertia
            fields["body_subtreemass"] = below @ fields["body_mass"]
        if tuple(self.friction_range) != (1, 1):
            scale = jax.random.uniform(friction_key, (), float, *self.friction_range)
            fields["geom_friction"] = self.model.geom_friction.at[:, 0].multiply(scale)
            fields["pair_friction"] = self.model.pair_friction.at[:, :2].multiply(scale)
        return fields

    def start(self, key: Array, data: Any) -> Any:
        """Sets `qpos` and `qvel` for a new episode. Free and ball joints keep their positions."""
        model = self.mj_model
        scalar = model.jnt_type >= mujoco.mjtJoint.mjJNT_SLIDE.value
        noise = self.start_noise * jax.random.uniform(key, (scalar.sum() + model.nv,), minval=-1)
        if model.nkey:
            fields = {name: name for name in ("qpos", "qvel", "act", "ctrl")}
            for name, short in (fields | {"mocap_pos": "mpos", "mocap_quat": "mquat"}).items():
                value = getattr(model, f"key_{short}")[0].reshape(getattr(data, name).shape)
                data = data.replace(**{name: jnp.asarray(value, float)})
        qpos = jnp.asarray(data.qpos).at[model.jnt_qposadr[scalar]].add(noise[model.nv :])
        return data.replace(qpos=qpos, qvel=data.qvel + noise[: model.nv])

    def reset(self, key: Array) -> tuple[Any, Any]:
        start_key, model_key = jax.random.split(key)
        fields, data = self.randomize(model_key), mjx.make_data(self.mj_model, impl="jax")
        data = mjx.forward(self.model.replace(**fields), self.start(start_key, data))
        return {"data": data, "model": fields}, self.observe(data)

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Outcome]:
        model, data = self.model.replace(**state["model"]), state["data"].replace(ctrl=action)
        data = jax.lax.fori_loop(0, self.substeps, lambda _, data: mjx.step(model, data), data)
        outcome = Outcome(self.observe(data), self.reward(data, action), self.terminated(data))
        return state | {"data": data}, outcome

    def pose(self, state: Any) -> Any:
        return pose_of(state["data"])

    def render(self, pose: Any) -> np.ndarray:
        return self._camera.draw(pose)


def _load(path: Path) -> tuple[Any, Any]:
    if not path.is_file():
        raise UsageError(f"There is no MJCF file {path}.")
    try:
        with silent_mujoco():
            model = mujoco.MjModel.from_xml_path(str(path))
    except ValueError as error:
        wide = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
        cause = "it is UTF-16. Save it as UTF-8." if wide else " ".join(str(error).split())
        raise UsageError(f"MuJoCo cannot read {path}: {cause}") from error
    if not model.nu:
        raise UsageError(f"{path} has no actuator, so there is nothing to control. Add one.")
    try:
        with quiet():
            return model, mjx.put_model(model, impl="jax")
    except (NotImplementedError, ValueError) as error:
        raise UsageError(f"{path} uses a feature that MJX lacks: {error}") from error
