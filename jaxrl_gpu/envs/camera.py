"""Pictures of a MuJoCo model, with or without a display.

They are drawn in another process. MuJoCo chooses its GL library once, as it is imported, and a
software renderer brings its own LLVM, which can crash beside XLA's.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_gpu.envs.canvas import HEIGHT, WIDTH
from jaxrl_gpu.errors import UsageError


@contextlib.contextmanager
def silent_mujoco() -> Iterator[None]:
    """MuJoCo's remarks on a model would go to the terminal and to ./MUJOCO_LOG.TXT."""
    import mujoco

    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)


def pose_of(data: Any) -> dict[str, Any]:
    return {name: getattr(data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}


class Camera:
    """Starts its process for the first picture, and ends it when it is dropped."""

    def __init__(self, model: Any) -> None:
        self._model, self._process = model, None

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": self._model, "_process": None}

    def draw(self, pose: dict[str, Any]) -> np.ndarray:
        """`pose` has fields of `MjData`, such as `qpos`."""
        self._process = self._process or self._start()
        pixels = _ask(self._process, {name: np.asarray(value) for name, value in pose.items()})
        if isinstance(pixels, str):
            self._process = None
            raise UsageError(f"MuJoCo could not draw the picture: {pixels}.")
        return pixels

    def _start(self) -> Any:
        usual = ("egl", "osmesa", "glfw") if sys.platform == "linux" else ("cgl",)
        chosen, causes = os.environ.get("MUJOCO_GL", ""), []
        for library in [chosen] if chosen in ("egl", "osmesa", "glfw", "cgl") else usual:
            process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("camera_process.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={k: v for k, v in os.environ.items() if k != "PYOPENGL_PLATFORM"}
                | {"MUJOCO_GL": library},
                start_new_session=True,
            )
            stop = weakref.finalize(self, _stop, process)
            if (cause := _ask(process, (self._model, HEIGHT, WIDTH))) is None:
                return process
            stop()
            causes.append(f"{library}: {cause}")
        raise UsageError(
            "Drawing a MuJoCo model needs a GL library. On Debian or Ubuntu: apt install libegl1 "
            f"libgl1-mesa-dri (or libosmesa6). Tried {'; '.join(causes)}."
        )


def _ask(process: Any, request: Any) -> Any:
    """The answer, which is a string if it failed."""
    try:
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except (OSError, EOFError):
        return f"its process ended with status {process.wait()}"


def _stop(process: Any) -> None:
    process.kill()
    with contextlib.suppress(OSError), process:
        pass
