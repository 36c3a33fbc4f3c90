"""Orients MJX's friction pyramids as C MuJoCo does.

Where a capsule meets a plane, C MuJoCo lines the pyramid up with the capsule. MJX gives that up
within 30° of upright, which changes one step in six of the Ant's. Other tasks keep MJX's way.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array
from mujoco import mjx
from mujoco.mjx._src.collision_driver import _COLLISION_FUNC

_PAIR = mjx.GeomType.PLANE, mjx.GeomType.CAPSULE
_usual = _COLLISION_FUNC[_PAIR]
_wanted = contextvars.ContextVar("along_capsules", default=False)


@contextlib.contextmanager
def along_capsules() -> Iterator[None]:
    """Uses C MuJoCo's orientation in the physics that this thread traces within the block."""
    token = _wanted.set(True)
    try:
        yield
    finally:
        _wanted.reset(token)


@functools.wraps(_usual)
def _collide(model: mjx.Model, data: mjx.Data, key: Any, geoms: Array) -> tuple[Array, ...]:
    distance, place, frame = _usual(model, data, key, geoms)
    if not _wanted.get():
        return distance, place, frame
    normal, tangent = frame[:, 0], frame[:, 1]
    axis = jnp.repeat(data.geom_xmat[geoms[:, 1], :, 2], 2, axis=0)  # a contact at each end
    flat = axis - normal * (normal * axis).sum(1, keepdims=True)
    length = jnp.linalg.norm(flat, axis=1, keepdims=True)
    tangent = jnp.where(length > 1e-6, flat / jnp.maximum(length, 1e-6), tangent)
    return distance, place, jnp.stack([normal, tangent, jnp.cross(normal, tangent)], axis=1)


_COLLISION_FUNC[_PAIR] = _collide
