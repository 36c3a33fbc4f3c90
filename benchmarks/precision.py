"""One step of MJX's humanoid: the kernel and XLA in float32, each against XLA in float64."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

import jaxrl_gpu as jrl
from jaxrl_gpu.kernels.verify.comparison import differences


def _stepper() -> Any:
    env = jrl.make("brax/humanoid", backend="mjx")

    def step(qpos: Any, qvel: Any, warm: Any, action: Any) -> Any:
        state = env.reset(jax.random.key(0))[0]
        data = state.pipeline_state.replace(qpos=qpos, qvel=qvel, qacc_warmstart=warm)
        data = env.step(None, state.replace(pipeline_state=data), action)[0].pipeline_state
        return data.qpos, data.qvel, data.qacc_warmstart

    def start(key: jax.Array) -> Any:
        data = env.reset(key)[0].pipeline_state
        return data.qpos, data.qvel, data.qacc_warmstart

    return start, step


def main() -> None:
    (start, step), random = _stepper(), np.random.default_rng(0)
    kernel, xla = jax.jit(jax.vmap(jrl.fuse(step))), jax.jit(jax.vmap(step))
    state, cases = jax.jit(jax.vmap(jrl.fuse(start)))(jax.random.split(jax.random.key(0), 64)), []
    for _ in range(30):
        cases.append((*state, np.float32(random.uniform(-1, 1, (64, 17)))))
        state = kernel(*cases[-1])
    args = [np.concatenate(column) for column in zip(*cases, strict=True)]
    found = {"kernel": kernel(*args), "XLA": xla(*args)}
    with jax.enable_x64():
        exact = jax.jit(jax.vmap(_stepper()[1]))
        found["float64"] = exact(*map(np.float64, args))
        nudged = [np.float64(a) * (1 + 6e-8 * random.uniform(-1, 1, a.shape)) for a in args]
        found["float64 from inputs off by one rounding"] = exact(*nudged)
    sizes = [np.median(np.abs(np.asarray(a)).max(1)) for a in found["float64"]]
    print("The largest position, velocity and acceleration: {:.3g}, {:.3g}, {:.3g}".format(*sizes))
    for a, b in [("kernel", "XLA"), *((name, "float64") for name in found if name != "float64")]:
        pairs = zip(*jax.device_get((found[a], found[b])), strict=True)
        absolute = [np.median(np.abs(ours - theirs).max(1)) for ours, theirs in pairs]
        relative = np.percentile(differences(found[a][:2], found[b][:2], 0, len(args[0])), [50, 99])
        print(f"{a} against {b}")
        print("  median absolute difference in each: {:.0e}, {:.0e}, {:.0e}".format(*absolute))
        print("  relative, in the first two: median {:.0e}, 99% {:.0e}".format(*relative))
