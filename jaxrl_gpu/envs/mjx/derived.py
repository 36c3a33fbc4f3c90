"""What C MuJoCo derives from a model or a state, and MJX leaves stale, empty or wrong."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from mujoco import mjx

INERTIAL = frozenset(
    "body_mass body_inertia body_ipos body_iquat body_pos body_quat jnt_pos jnt_axis qpos0 "
    "dof_armature tendon_armature actuator_gear".split()
)
"""The fields of a model that `constants` depends on."""
_SLIDES_ONLY = 2  # a value of `body_simple`, for a body that MuJoCo treats as a point mass


def constants(model: mjx.Model, blank: mjx.Data) -> dict[str, Array]:
    """The part of `mj_setConst` that follows from inertia.

    The inverse weights, J·M⁻¹·Jᵀ in the reference pose, set how soft contacts and limits are.
    """
    below = np.eye(model.nbody)
    for body in range(model.nbody - 1, 0, -1):
        below[model.body_parentid[body]] += below[body]
    model = model.replace(body_subtreemass=below @ model.body_mass)
    data = blank.replace(qpos=model.qpos0)
    for stage in (mjx.kinematics, mjx.com_pos, mjx.tendon, mjx.crb, mjx.tendon_armature):
        data = stage(model, data)
    factor = jnp.linalg.cholesky(mjx.full_m(model, data))
    inverse = jax.scipy.linalg.solve_triangular(factor, jnp.eye(model.nv), lower=True)

    def weights(jacobians: Array) -> Array:
        return ((jacobians @ inverse.T) ** 2).sum(-1)

    each_body = jax.vmap(mjx.jac, (None, None, 0, 0))
    jacobians = each_body(model, data, data.xipos, np.arange(model.nbody))
    bodies = jnp.stack([weights(each.mT).mean(1) for each in jacobians], axis=1)
    point, of_point = model.body_simple == _SLIDES_ONLY, 1 / jnp.maximum(model.body_mass, 1e-15)
    dofs = _averaging(model) @ weights(jnp.eye(model.nv))
    moments = mjx.transmission(model, data)._impl.actuator_moment
    return {
        "body_subtreemass": model.body_subtreemass,
        "body_invweight0": jnp.where(point[:, None], of_point[:, None] * np.array([1, 0]), bodies),
        "dof_invweight0": jnp.where(point[model.dof_bodyid], of_point[model.dof_bodyid], dofs),
        "tendon_invweight0": weights(data._impl.ten_J),
        "actuator_acc0": jnp.linalg.norm(moments @ inverse.T @ inverse, axis=1),
    }


def _averaging(model: mjx.Model) -> np.ndarray:
    """The matrix that averages over the three axes of each free or ball joint's motions."""
    joints = model.dof_jntid
    triple = (np.arange(model.nv) - model.jnt_dofadr[joints]) // 3
    together = (joints[:, None] == joints) & (triple[:, None] == triple)
    return together / together.sum(1, keepdims=True)


def coupled(model: mujoco.MjModel, data: mjx.Data) -> mjx.Data:
    """`data` with each joint that an active equality constraint drives moved to satisfy it."""
    qpos, qvel = data.qpos, data.qvel
    for k in np.flatnonzero((model.eq_type == mujoco.mjtEq.mjEQ_JOINT.value) & model.eq_active0):
        follower, leader, terms = model.eq_obj1id[k], model.eq_obj2id[k], model.eq_data[k, 4::-1]
        place, offset, speed = model.jnt_qposadr[follower], terms[-1], 0.0
        if leader >= 0:
            moved = qpos[model.jnt_qposadr[leader]] - model.qpos0[model.jnt_qposadr[leader]]
            offset = jnp.polyval(terms, moved)
            speed = jnp.polyval(np.polyder(terms), moved) * qvel[model.jnt_dofadr[leader]]
        qpos = qpos.at[place].set(model.qpos0[place] + offset)
        qvel = qvel.at[model.jnt_dofadr[follower]].set(speed)
    return data.replace(qpos=qpos, qvel=qvel)


def step(source: mujoco.MjModel, model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """`mjx.step`, in which an actuator that is at its force limit does not damp, as in C.

    MJX's `implicitfast` treats its kv implicitly all the same, which adds kv·dt of inertia.
    """
    is_implicit = source.opt.integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    if not (is_implicit and source.actuator_forcelimited.any()):
        return mjx.step(model, data)
    data, (low, high) = mjx.forward(model, data), model.actuator_forcerange.T
    at_limit = (data.actuator_force <= low) | (data.actuator_force >= high)
    damps = ~(at_limit & source.actuator_forcelimited.astype(bool))
    undamped = model.replace(
        actuator_gainprm=model.actuator_gainprm.at[:, 2].multiply(damps),
        actuator_biasprm=model.actuator_biasprm.at[:, 2].multiply(damps),
    )
    return mjx.implicit(undamped, data)


def completed(model: mjx.Model, data: mjx.Data, earlier_qvel: Array) -> mjx.Data:
    """Fills in `cacc`, `cfrc_int`, `cfrc_ext`, `subtree_linvel`, `subtree_angmom` and all sensors.

    What the task does not read is never computed. Sensors read the velocity from before the step.
    """
    if not data._impl.efc_J.size:  # with no constraint to solve, MJX skips these sensors
        sensed = mjx.sensor_acc(model, data.replace(qvel=earlier_qvel))
        data = data.replace(sensordata=sensed.sensordata)
    return mjx.subtree_vel(model, mjx.rne_postconstraint(model, data))
