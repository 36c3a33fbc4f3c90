"""Videos of a policy: rendering frames, and encoding them."""

import base64
import contextlib
import io
import itertools
import math
import subprocess
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE
from typing import TypeGuard

import jax
from PIL import Image

from jaxrl_gpu.core.policy import Policy, RolloutState, start_rollout, step_rollout
from jaxrl_gpu.envs import Vectorize
from jaxrl_gpu.envs.base import Task, can_render, layers
from jaxrl_gpu.envs.drawing.canvas import HEIGHT, WIDTH
from jaxrl_gpu.envs.host.base import AnyTask
from jaxrl_gpu.envs.loading import needs
from jaxrl_gpu.errors import UsageError, check_float, check_int
from jaxrl_gpu.support.files import AnyPath, output_file, replacing
from jaxrl_gpu.support.trees import Key, Tree, unstack

SUFFIXES = ".mp4", ".gif", ".webp"
_MAX_SECONDS = 3600

_STEPS_WITHOUT_LIMIT = 1000
_MAX_STEPS, _MAX_FRAMES = 1_000_000, 10_000
"""All poses are held in RAM, and so are all frames unless the file is an MP4."""


def can_render_video(task: AnyTask) -> TypeGuard[Task]:
    return isinstance(task, Task) and can_render(task.env)


def _check_length(count: int, unit: str, most: int) -> None:
    if count > most:
        raise UsageError(f"The video needs {count:,} {unit} (limit {most:,}). Give fewer seconds.")


class Video:
    """A deterministic policy in real time, for `seconds`, or for one episode if None.

    As the last value of a notebook's cell, it plays inline.
    """

    def __init__(
        self, policy: Policy, task: AnyTask, seconds: float | None, fps: int, seed: int = 0
    ) -> None:
        if not can_render_video(task):
            raise UsageError(f"{task.name} cannot be drawn: it is no JAX Env with a render method.")
        if seconds is not None:
            check_float("seconds", seconds, 0, _MAX_SECONDS, above=True)
        self._policy, self._task, self._seconds = policy, task, seconds
        self._seed = check_int("seed", seed, 0)
        self._dt = task.dt * task.action_repeat
        self._stride = math.ceil(1 / (fps * self._dt) - 1e-3)
        self.fps = 1 / (self._stride * self._dt)
        episode = math.ceil((task.episode_length or _STEPS_WITHOUT_LIMIT) / task.action_repeat)
        self._steps = episode if seconds is None else math.ceil(seconds / self._dt)
        _check_length(self._steps, "steps", _MAX_STEPS)
        self._size: tuple[int, int] | None = None

    def view(self, camera: str | None, size: tuple[int, int] | None) -> None:
        """Sets the camera and the frame size. Frames that MuJoCo does not render are rescaled."""
        env = layers(self._task.env)[-1]
        if (own := getattr(env, "mj_camera", None)) is not None:
            env.mj_camera = own.viewing(camera, size)
        elif camera is not None:
            raise UsageError(f"{self._task.name} is not a MuJoCo model, so it has no cameras.")
        self._size = size

    def __iter__(self) -> Iterator[Image.Image]:
        envs, steps = Vectorize(self._task, 1), self._steps

        @jax.jit
        def run(policy: Policy, key: Key) -> tuple[Tree, jax.Array]:
            def step(now: RolloutState, key: Key) -> tuple[RolloutState, tuple[Tree, jax.Array]]:
                after, transition = step_rollout(policy, envs, key, now)
                return after, (envs.pose(now.envs), transition.done[0])

            keys = jax.random.split(key, steps + 1)
            return jax.lax.scan(step, start_rollout(policy, envs, keys[0]), keys[1:])[1]

        poses, done = jax.device_get(run(self._policy, jax.random.key(self._seed)))
        end = done.argmax() + 1 if self._seconds is None and done.any() else steps
        shown = jax.tree.map(lambda a: a[: end : self._stride, 0], poses)
        for pose in unstack(shown, -(-end // self._stride)):
            frame = Image.fromarray(self._task.render(pose))
            yield frame if self._size is None else frame.resize(self._size)

    def save(self, path: AnyPath) -> None:
        """Writes an .mp4 (with the `video` extra), .gif or .webp file."""
        with replacing(output_file(path, SUFFIXES)) as partial:
            if partial.suffix == ".mp4":
                self._write_mp4(partial)
            else:
                partial.write_bytes(self.animation(partial.suffix[1:].upper()))

    def _repr_html_(self) -> str:
        data = base64.b64encode(self.animation("WEBP")).decode()
        return f'<img alt="The policy in motion" src="data:image/webp;base64,{data}">'

    def __repr__(self) -> str:
        return "Video(it plays in a notebook; elsewhere, call save)"

    def animation(self, kind: str) -> bytes:
        """The video as a looping GIF or WEBP."""
        larger = max(math.prod(self._size or ()) / (WIDTH * HEIGHT), 1)
        _check_length(self._steps // self._stride, f"frames as a {kind}", int(_MAX_FRAMES / larger))
        (first, *rest), file = self, io.BytesIO()
        options = {"duration": round(1000 / self.fps), "loop": 0}
        if kind == "WEBP":
            options |= {"quality": 60, "method": 0}  # small, and quick to encode
        first.save(file, kind, save_all=True, append_images=rest, **options)
        return file.getvalue()

    def _write_mp4(self, path: Path) -> None:
        """Runs ffmpeg directly, since imageio's writer does not report failures."""
        with needs("video"):
            from imageio_ffmpeg import get_ffmpeg_exe
        first = next(frames := iter(self))
        source = f"-f rawvideo -pix_fmt rgb24 -s {first.width}x{first.height} -r {self.fps} -i -"
        even = "pad=ceil(iw/2)*2:ceil(ih/2)*2"
        flags = f"-v error -xerror -y {source} -vf {even} -vcodec libx264 -pix_fmt yuv420p".split()
        ffmpeg = subprocess.Popen([get_ffmpeg_exe(), *flags, path], stdin=PIPE, stderr=PIPE)
        assert ffmpeg.stdin is not None
        try:
            with contextlib.suppress(BrokenPipeError):
                ffmpeg.stdin.writelines(f.tobytes() for f in itertools.chain([first], frames))
        finally:
            stderr = ffmpeg.communicate()[1].decode(errors="replace").strip()
        if ffmpeg.returncode or stderr:
            raise OSError(stderr.rpartition("\n")[2] or "ffmpeg was stopped; is the disk full?")
