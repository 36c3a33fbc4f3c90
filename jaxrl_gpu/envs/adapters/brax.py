"""The adapter for Brax."""

from jaxrl_gpu.envs.adapters.stateful import StateEnv, unwrap
from jaxrl_gpu.envs.base import Env
from jaxrl_gpu.envs.drawing.camera import Camera, MujocoRendering, Pose, pose_of
from jaxrl_gpu.envs.loading import Options, build, quiet, respell
from jaxrl_gpu.envs.mujoco_utils import silent_mujoco
from jaxrl_gpu.errors import UsageError, choose

with quiet():
    from brax import envs as brax_envs
    from brax.envs.wrappers import training

BACKENDS = ("spring", "positional", "generalized", "mjx")
_EPISODE_LENGTH = 1000
_REPLACED = (
    training.VmapWrapper,
    training.EpisodeWrapper,
    training.AutoResetWrapper,
    training.EvalWrapper,
)


class _RenderedEnv(MujocoRendering, StateEnv):
    """A Brax environment that has a MuJoCo model to render."""

    def __init__(self, env: brax_envs.Env) -> None:
        super().__init__(env, episode_length=_EPISODE_LENGTH)
        self.dt, self.mj_camera = float(getattr(env, "dt", self.dt)), Camera(env.sys.mj_model)

    def pose(self, state: brax_envs.State) -> Pose:
        data = state.pipeline_state
        if hasattr(data, "mocap_pos"):  # of the back ends, only MJX moves those bodies
            return pose_of(data) | {"qpos": getattr(data, "q", data.qpos)}
        return {"qpos": data.q} if hasattr(data, "q") else {}


def names() -> list[str]:
    return sorted(brax_envs._envs)


def _spelled(name: str, options: Options) -> Options:
    options = respell(brax_envs._envs[name], options)
    if "backend" in options:
        options["backend"] = choose("Brax back end", options["backend"], BACKENDS)
    return options


def load(name: str, options: Options) -> Env:
    options = _spelled(name, options)
    try:
        with quiet(), silent_mujoco():
            env = build(brax_envs._envs[name], options, f"brax/{name}")
    except UsageError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise UsageError(f"Brax cannot build '{name}' with {options}: {error}") from error
    return adapt(env)


def is_checked(name: str, options: Options) -> bool:
    options = _spelled(name, options)
    ours = brax_envs._envs[name].__module__.startswith("brax.")
    tested = [{"backend": backend} for backend in ("spring", "positional", "mjx")]
    return ours and name == "ant" and options in tested


def owns(env: object) -> bool:
    # Brax's wrappers also go around Playground's environments.
    return isinstance(env, brax_envs.Env) and isinstance(env.unwrapped, brax_envs.Env)


def adapt(env: brax_envs.Env) -> Env:
    """Takes off Brax's training wrappers and keeps their settings. `env` is not changed."""
    env, settings = unwrap(env, _REPLACED, refused=training.DomainRandomizationVmapWrapper)
    has_model = getattr(getattr(env, "sys", None), "mj_model", None) is not None
    adapted = _RenderedEnv(env) if has_model else StateEnv(env, episode_length=_EPISODE_LENGTH)
    vars(adapted).update(settings)
    return adapted
