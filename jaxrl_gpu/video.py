"""A policy in motion: frames, and the files that hold them."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs import Vectorize
from jaxrl_gpu.envs.base import Task, can_render
from jaxrl_gpu.envs.loading import require
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.trees import where

_STEPS_WITHOUT_LIMIT = 1000


def can_film(task: Any) -> bool:
    return isinstance(task, Task) and can_render(task.env)


class Film:
    """A deterministic policy for so many `seconds`, or with None for one episode, in real time."""

    def __init__(
        self, policy: Policy, task: Any, seconds: float | None, fps: float, seed: int = 0
    ) -> None:
        if not can_film(task):
            raise UsageError(
                f"{task.name} cannot be drawn: it is no JAX environment with a render method."
            )
        self._policy, self._task, self._seconds, self._seed = policy, task, seconds, seed
        self._dt = task.dt * task.action_repeat
        self._stride = math.ceil(1 / (fps * self._dt) - 1e-3)
        self.fps = 1 / (self._stride * self._dt)

    def __iter__(self) -> Iterator[np.ndarray]:
        task, envs = self._task, Vectorize(self._task, 1)
        whole = math.ceil((task.episode_length or _STEPS_WITHOUT_LIMIT) / task.action_repeat)
        steps = whole if self._seconds is None else math.ceil(self._seconds / self._dt)

        @jax.jit
        def play(policy: Policy, key: jax.Array) -> Any:
            def step(before: Any, key: jax.Array) -> Any:
                state, obs, carry = before
                carry, action = policy.step(carry, obs)
                after, transition = envs.step(key, state, action)
                carry = where(transition.done, policy.initial_carry(1), carry)
                return (after, transition.obs, carry), (envs.pose(state), transition.done[0])

            keys = jax.random.split(key, steps + 1)
            return jax.lax.scan(step, (*envs.reset(keys[0]), policy.initial_carry(1)), keys[1:])[1]

        poses, done = jax.device_get(play(self._policy, jax.random.key(self._seed)))
        end = done.argmax() + 1 if self._seconds is None and done.any() else steps
        for time in range(0, end, self._stride):
            yield task.render(jax.tree.map(lambda a, time=time: a[time, 0], poses))

    def animation(self, kind: str, **options: Any) -> bytes:
        """As a GIF or WEBP that loops."""
        from PIL import Image

        (first, *rest), file = map(Image.fromarray, self), io.BytesIO()
        timing = {"duration": round(1000 / self.fps), "loop": 0}
        first.save(file, kind, save_all=True, append_images=rest, **timing, **options)
        return file.getvalue()

    def write_mp4(self, path: Path) -> None:
        ffmpeg, writer = require("imageio_ffmpeg", "video"), None
        try:
            for frame in self:
                if writer is None:
                    options = {"fps": self.fps, "macro_block_size": 2, "ffmpeg_log_level": "error"}
                    writer = ffmpeg.write_frames(str(path), frame.shape[1::-1], **options)
                    writer.send(None)
                writer.send(np.ascontiguousarray(frame))
        finally:
            if writer is not None:
                writer.close()
