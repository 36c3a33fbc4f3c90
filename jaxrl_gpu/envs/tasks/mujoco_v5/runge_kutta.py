"""MuJoCo's RK4 as one loop over its stages. MJX's holds the dynamics twice, too much for a kernel."""

import jax
import jax.numpy as jnp
from jax import Array
from mujoco import mjx
from mujoco.mjx._src.forward import _advance

from jaxrl_gpu.support.trees import where

_WEIGHTS = 1 / 6, 1 / 3, 1 / 3, 1 / 6
_REACH = 0.5, 0.5, 1.0, 0.0
"""The share of the step at which each stage's slopes are used for the next."""
_Slopes = tuple[Array, Array, Array]


def step(model: mjx.Model, first: mjx.Data) -> mjx.Data:
    """One RK4 step. As in MuJoCo, derived fields such as `xpos` are those of the last stage."""
    start = {name: getattr(first, name) for name in ("qpos", "qvel", "act", "time")}

    def stage(k: Array, before: tuple[mjx.Data, _Slopes]) -> tuple[mjx.Data, _Slopes]:
        data, means = mjx.forward(model, before[0]), before[1]
        slopes, weight, reach = _slopes(data), jnp.array(_WEIGHTS)[k], jnp.array(_REACH)[k]
        means = jax.tree.map(lambda mean, slope: mean + weight * slope, means, slopes)
        used = where(k < 3, jax.tree.map(lambda slope: reach * slope, slopes), means)
        return _advance(model, data.replace(**start), *used), means

    return jax.lax.fori_loop(0, 4, stage, (first, jax.tree.map(jnp.zeros_like, _slopes(first))))[0]


def _slopes(data: mjx.Data) -> _Slopes:
    return data.act_dot, data.qacc, data.qvel
