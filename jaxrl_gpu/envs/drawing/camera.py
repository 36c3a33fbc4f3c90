"""Renders a MuJoCo model, with or without a display.

Rendering runs in another process. MuJoCo chooses its GL library once, as it is imported, and a
software renderer brings its own LLVM, which can crash in one process with XLA's.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from jax.typing import ArrayLike

from jaxrl_gpu.envs.drawing.canvas import HEIGHT, WIDTH
from jaxrl_gpu.envs.mujoco_utils import actuator_names
from jaxrl_gpu.errors import UsageError, choose

Size = tuple[int, int]
"""Width and height, in pixels."""
Pose = dict[str, ArrayLike]
"""Fields of `MjData`, such as `qpos`."""


def pose_of(data: object) -> Pose:
    return {name: getattr(data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}


class Camera:
    """A view by the model's camera `index`, or from the side. Its process lives until it is collected."""

    def __init__(
        self, model: mujoco.MjModel, index: int | None = None, size: Size = (WIDTH, HEIGHT)
    ) -> None:
        self._model, self._view = model, (index, size)
        self._process: subprocess.Popen[bytes] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_process": None}

    @property
    def actuators(self) -> tuple[str, ...]:
        return actuator_names(self._model)

    def viewing(self, name: str | None, size: Size | None) -> "Camera":
        """Another camera on the same model."""
        known = [self._model.camera(k).name or str(k) for k in range(self._model.ncam)]
        if name is not None and not known:
            raise UsageError("This model has no <camera>. Leave out --camera.")
        index = None if name is None else known.index(choose("camera", name, known))
        return Camera(self._model, index, size or self._view[1])

    def draw(self, pose: Pose) -> np.ndarray:
        self._process = self._process or self._start()
        pixels = _ask(self._process, {name: np.asarray(value) for name, value in pose.items()})
        if isinstance(pixels, str):
            self._process = None
            raise UsageError(f"MuJoCo could not draw the picture: {pixels}.")
        return pixels

    def _start(self) -> subprocess.Popen[bytes]:
        usual = ("egl", "osmesa", "glfw") if sys.platform == "linux" else ("cgl",)
        chosen, causes = os.environ.get("MUJOCO_GL", ""), []
        variables = {k: v for k, v in os.environ.items() if k != "PYOPENGL_PLATFORM"}
        for library in [chosen] if chosen in ("egl", "osmesa", "glfw", "cgl") else usual:
            process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("camera_process.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=variables | {"MUJOCO_GL": library},
                start_new_session=True,
            )
            stop = weakref.finalize(self, _stop, process)
            if (cause := _ask(process, (self._model, *self._view))) is None:
                return process
            stop()
            causes.append(f"{library}: {cause}")
        raise UsageError(
            "Drawing a MuJoCo model needs a GL library. On Debian or Ubuntu: apt install libegl1 "
            f"libgl1-mesa-dri (or libosmesa6). Tried {'; '.join(causes)}."
        )


class MujocoRendering:
    """Mixin for an environment that renders with its `mj_camera`."""

    mj_camera: Any

    def render(self, pose: Pose) -> np.ndarray:
        return self.mj_camera.draw(pose)


def _ask(process: Any, request: object) -> Any:
    """The process's answer to `request`. A string is an error message."""
    try:
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except (OSError, EOFError):
        return f"its process ended with status {process.wait()}"


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(OSError), process:
        pass
