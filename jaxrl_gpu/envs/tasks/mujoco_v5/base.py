"""What the tasks share: their options, Gymnasium's models, and the start of an episode."""

import abc
import dataclasses
import importlib.util
import numbers
import os
from pathlib import Path
from typing import Any, ClassVar, dataclass_transform

import jax
import jax.numpy as jnp
import mujoco
from jax import Array
from mujoco import mjx

from jaxrl_gpu.envs.loading import needs
from jaxrl_gpu.envs.mjx import MjxEnv
from jaxrl_gpu.envs.mjx.model import read
from jaxrl_gpu.envs.mjx.randomization import Bounds
from jaxrl_gpu.envs.tasks.mujoco_v5 import runge_kutta
from jaxrl_gpu.envs.tasks.mujoco_v5.friction import along_capsules
from jaxrl_gpu.errors import UsageError, check_int
from jaxrl_gpu.support.trees import Key, Obs

XmlFile = str | os.PathLike[str]
Terms = dict[str, Array]
"""The parts of a reward."""
_STATE = "time", "qpos", "qvel", "act", "qacc_warmstart"


@dataclass_transform(kw_only_default=True, eq_default=False)
class _KeywordFields:
    """The annotated attributes of a subclass are the keywords of its constructor."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, kw_only=True, eq=False)


class V5Env(_KeywordFields, MjxEnv):
    """Base of the v5 tasks, whose options have the names and defaults of Gymnasium's."""

    xml_file: XmlFile = ""
    frame_skip: int = 5

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            _check(field.name, getattr(self, field.name), field.type)
        model = read(_find(self.xml_file))
        if model.opt.solver == mujoco.mjtSolver.mjSOL_PGS:  # which MJX lacks
            model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
        # float32 never meets the usual 1e-8, and the solver would iterate twice as long in vain.
        model.opt.tolerance = max(model.opt.tolerance, 1e-6)
        model.opt.ls_iterations = min(model.opt.ls_iterations, 8)
        MjxEnv.__init__(self, model, check_int("frame_skip", self.frame_skip))

    def begin_episode(self, key: Key, info: Any = None) -> tuple[Any, Obs]:
        """As in Gymnasium, there are no contact forces yet, and a quaternion keeps its noise."""
        drawn = self.start(key, mjx.make_data(self.mj_model, impl="jax"))
        with along_capsules():
            data = mjx.forward(self.model, drawn).replace(qpos=drawn.qpos)
        return {"data": data, "model": {}}, self.observe(data)

    def before_step(self, key: Key, data: mjx.Data, info: Any = None) -> mjx.Data:
        """Drops the last step's results. Otherwise a reset needs a solver too, too much for a kernel."""
        kept = {name: getattr(data, name) for name in _STATE}
        return mjx.make_data(self.mj_model, impl="jax").replace(**kept)

    def _integrate(self, model: mjx.Model, data: mjx.Data) -> mjx.Data:
        step = runge_kutta.step if model.opt.integrator == mjx.IntegratorType.RK4 else mjx.step
        with along_capsules():
            return step(model, data)


class NoisyStart(V5Env):
    """A task whose episodes start near the model's own pose, nearly at rest."""

    reset_noise_scale: float = 0.1

    normal_velocities: ClassVar[bool] = False
    """Whether the velocities' noise is Gaussian. Otherwise it is uniform, like the positions'."""

    def start(self, key: Key, data: mjx.Data, info: Any = None) -> mjx.Data:
        position_key, velocity_key = jax.random.split(key)
        draw = jax.random.normal if self.normal_velocities else uniform
        qpos = data.qpos + self.reset_noise_scale * uniform(position_key, data.qpos.shape)
        qvel = self.reset_noise_scale * draw(velocity_key, data.qvel.shape)
        return data.replace(qpos=qpos, qvel=qvel)


class Runner(NoisyStart):
    """A task that rewards speed along x. Its `info` is the x from before the step."""

    forward_reward_weight: float = 1.0
    ctrl_cost_weight: float = 0.1
    exclude_current_positions_from_observation: bool = True

    ground_coordinates: ClassVar[int] = 1
    """How many of the first entries of `qpos` are the position on the ground."""

    def x(self, data: mjx.Data) -> Array:
        return data.qpos[0]

    def initial_info(self, key: Key) -> Array:
        return jnp.zeros(())

    def begin_episode(self, key: Key, info: Any = None) -> tuple[Any, Obs]:
        state, obs = super().begin_episode(key, info)
        return state | {"info": self.x(state["data"])}, obs

    def after_step(self, key: Key, data: mjx.Data, action: Array, info: Array) -> Array:
        return self.x(data)

    def reward(self, data: mjx.Data, action: Array, info: Any = None) -> Terms:
        speed = (self.x(data) - info) / self.dt
        return {
            "forward": self.forward_reward_weight * speed,
            "ctrl": -self.ctrl_cost_weight * squares(action),
        }

    def observe(self, data: mjx.Data, info: Any = None) -> Array:
        hidden = self.ground_coordinates * self.exclude_current_positions_from_observation
        return jnp.concatenate([data.qpos[hidden:], *self.other_observations(data)])

    def other_observations(self, data: mjx.Data) -> list[Array]:
        return [data.qvel]


class Upright(Runner):
    """A runner that can fall."""

    healthy_reward: float = 1.0
    terminate_when_unhealthy: bool = True

    @abc.abstractmethod
    def is_healthy(self, data: mjx.Data) -> Array: ...

    def reward(self, data: mjx.Data, action: Array, info: Any = None) -> Terms:
        survive = self.healthy_reward * self.is_healthy(data)
        return super().reward(data, action, info) | {"survive": survive}

    def terminated(self, data: mjx.Data, info: Any = None) -> Array:
        return ~self.is_healthy(data) & self.terminate_when_unhealthy


def contact_forces(data: mjx.Data) -> Array:
    """The torque and force from outside on each body, as `[body, 6]`. The first is the world."""
    return data._impl.cfrc_ext


def uniform(key: Key, shape: tuple[int, ...]) -> Array:
    return jax.random.uniform(key, shape, minval=-1)


def squares(values: Array) -> Array:
    return (values**2).sum()


def inside(values: Array, bounds: Bounds) -> Array:
    low, high = bounds
    return ((low < values) & (values < high)).all()


def _find(xml_file: XmlFile) -> XmlFile:
    """As in Gymnasium, a path that starts with none of . / ~ is one of its own models."""
    if not isinstance(xml_file, str) or xml_file.startswith((".", "/", "~")):
        return xml_file
    with needs("gymnasium"):
        if (package := importlib.util.find_spec("gymnasium")) is None:
            raise ImportError("its models are in that package")
    return Path(str(package.origin)).parent / "envs/mujoco/assets" / xml_file


def _check(name: str, value: Any, kind: object) -> None:
    def is_number(value: object) -> bool:
        return isinstance(value, numbers.Real) and value == value  # noqa: PLR0124

    if kind is bool and value not in (True, False):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    if kind is float and not is_number(value):
        raise UsageError(f"{name} must be a number, not {value!r}.")
    if kind == Bounds:
        is_pair = isinstance(value, tuple | list) and len(value) == 2 and all(map(is_number, value))
        if not (is_pair and value[0] <= value[1]):
            raise UsageError(f"{name} must be two numbers, the lower one first, not {value!r}.")
