"""The process behind `Camera`: a model and then poses come in on stdin, and pictures go out."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import mujoco


def _answers() -> Iterator[np.ndarray | None]:
    import mujoco  # here, so that a missing GL library is reported as an answer

    mujoco.set_mju_user_warning(lambda message: None)
    model, index, (width, height) = pickle.load(sys.stdin.buffer)
    model.vis.global_.offheight, model.vis.global_.offwidth = height, width
    # Large shadow maps, multisampling and fine meshes take most of a software renderer's time.
    quality = model.vis.quality
    quality.shadowsize, quality.offsamples, quality.numslices, quality.numstacks = 1024, 0, 16, 8
    model.vis.headlight.ambient, model.mat_reflectance = 0.35, 0
    planes = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
    for size, material in zip(model.geom_size[planes], model.geom_matid[planes], strict=True):
        if material >= 0 and size[:2].all() and not model.mat_texuniform[material]:
            model.mat_texrepeat[material] /= size[:2]
            model.mat_texuniform[material] = True
    model.geom_size[planes, :2] = 0  # drawn endless, as it collides
    data, renderer = mujoco.MjData(model), mujoco.Renderer(model, height, width)
    camera = _camera(model, data)
    if index is not None:
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, index
    yield None
    while True:
        for name, value in pickle.load(sys.stdin.buffer).items():
            getattr(data, name)[:] = value
        mujoco.mj_fwdPosition(model, data)
        if camera.trackbodyid > 0:
            camera.lookat = data.subtree_com[camera.trackbodyid]
        renderer.update_scene(data, camera)
        renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        yield renderer.render()


def _camera(model: mujoco.MjModel, data: mujoco.MjData) -> mujoco.MjvCamera:
    """A camera that frames the bodies, and tracks the first one if that can travel."""
    import mujoco

    mujoco.mj_fwdPosition(model, data)
    camera = mujoco.MjvCamera()
    camera.azimuth, camera.elevation = 90, -15
    moving = model.geom_bodyid > 0
    if not moving.any():
        return camera
    first = model.jnt_bodyid[0] if model.njnt else 0
    free = np.isin(model.jnt_type, (mujoco.mjtJoint.mjJNT_FREE, mujoco.mjtJoint.mjJNT_SLIDE))
    if (free & ~model.jnt_limited.astype(bool) & (model.jnt_bodyid == first)).any():
        camera.trackbodyid, camera.lookat = first, data.subtree_com[first]
    else:
        camera.lookat, camera.elevation = data.xanchor[0] if model.njnt else 0, -35
    reach = np.linalg.norm(data.geom_xpos - camera.lookat, axis=1) + model.geom_rbound
    travel = np.abs(model.jnt_range[free & model.jnt_limited.astype(bool)]).max(initial=0)
    camera.distance = 3.2 * reach[moving].max() + 1.8 * travel
    return camera


def main() -> None:
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not land among the pictures
    try:
        for answer in _answers():
            pickle.dump(answer, out)
            out.flush()
    except Exception as error:
        pickle.dump(f"{type(error).__name__}: {error}"[:200], out)
        out.flush()


if __name__ == "__main__":
    main()
