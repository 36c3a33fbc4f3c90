"""Builds MuJoCo's model from a URDF's description."""

import itertools
from pathlib import Path
from xml.etree import ElementTree

import mujoco
import numpy as np

from jaxrl_gpu.envs.mjx.urdf import meshes
from jaxrl_gpu.envs.mjx.urdf.description import Geometry, Link, Urdf, UrdfJoint, number, numbers
from jaxrl_gpu.errors import UsageError

_HINGE, _SLIDE = mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE
_GEOM = mujoco.mjtGeom
_SCALAR = {"revolute": _HINGE, "continuous": _HINGE, "prismatic": _SLIDE}
_WORLD = "world"

_LEAST_MASS, _LEAST_INERTIA = 1e-9, 1e-12
"""MuJoCo refuses a moving body without mass, such as the middle link of a universal joint."""
_SLIGHT = 0.15
"""Many files give a link moments of inertia that no body has, such as one above the other two's sum.

Those are raised to the nearest possible, if that adds less than this share to its rigid body's.
"""


class Builder:
    """Builds the `MjSpec` of one robot, whose position servos have the gains `kp` and `kd`."""

    def __init__(self, robot: Urdf, file: Path, kp: float, kd: float) -> None:
        self.robot, self.file, self.kp, self.kd = robot, file, kp, kd
        extension = ElementTree.Element("mujoco") if robot.extension is None else robot.extension
        try:
            self.spec = mujoco.MjSpec.from_string(ElementTree.tostring(extension, "unicode"))
        except ValueError as error:
            raise UsageError(f"MuJoCo cannot read its <mujoco> element: {error}") from error
        self.spec.modelname, self.spec.compiler.degree = robot.name, False
        if extension.find("option[@integrator]") is None:
            self.spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST  # stable if stiff
        # MuJoCo's own defaults for URDF
        self.spec.compiler.fusestatic = extension.find("compiler[@fusestatic='false']") is None
        self._draws_visuals = extension.find("compiler[@discardvisual='false']") is not None
        self._meshes: dict[object, str] = {}

    def build(self, height: float | None, self_collisions: bool) -> mujoco.MjSpec:
        spec, root = self.spec, self.robot.links[self.robot.root]
        if root.name == _WORLD and height is not None:
            raise UsageError("height needs a root link that no joint ties to a link named world.")
        body = spec.worldbody if root.name == _WORLD else spec.worldbody.add_body(name=root.name)
        if height is not None:
            self._require_mass(root.name, "root")
            body.add_freejoint()
            body.pos[2] = height
        self._add_link(body, root, moves=height is not None, anchored=height is None)
        self._add_couplings()
        if self_collisions:
            self._exclude_neighbours(self._welded(root.name), fixed_in_place=height is None)
        else:
            for geom in spec.geoms:
                geom.conaffinity = 0
        if height is not None:
            spec.worldbody.add_geom(name="floor", type=_GEOM.mjGEOM_PLANE, size=(0, 0, 1))
        return spec

    # Links.

    def _add_link(self, body: mujoco.MjsBody, link: Link, moves: bool, anchored: bool) -> None:
        """Adds `link` and its subtree. `moves`: it has a joint. `anchored`: it is a fixed root."""
        if link.name != _WORLD:
            self._set_inertia(body, link, moves)
        for shape in link.collisions:
            self._add_geom(body, shape)
        for shape in link.visuals if self._draws_visuals else ():
            geom = self._add_geom(body, shape)
            geom.contype, geom.conaffinity, geom.density, geom.group = 0, 0, 0, 1
        for joint in self.robot.joints_below(link.name):
            is_free = joint.type == "floating" and anchored  # as only the world's children can be
            parent = self.spec.worldbody if is_free else body
            child = parent.add_body(name=joint.child, pos=joint.origin.pos, quat=joint.origin.quat)
            self._add_joint(child, joint, is_free)
            below = self.robot.links[joint.child]
            self._add_link(child, below, moves=joint.type != "fixed", anchored=False)

    def _set_inertia(self, body: mujoco.MjsBody, link: Link, moves: bool) -> None:
        moments, axes = np.linalg.eigh(link.inertia if link.mass else np.zeros((3, 3)))
        if not self.spec.compiler.balanceinertia:
            moments = self._possible(link, moments)
        moments = np.maximum(moments, _LEAST_INERTIA * moves)
        axes[:, 0] *= np.sign(np.linalg.det(axes))
        principal = np.zeros(4)
        mujoco.mju_mat2Quat(principal, axes.ravel())
        mujoco.mju_mulQuat(body.iquat, link.centre.quat, principal)
        body.mass, body.inertia = max(link.mass, _LEAST_MASS * moves), moments
        body.ipos, body.explicitinertial = link.centre.pos, True

    def _possible(self, link: Link, moments: np.ndarray) -> np.ndarray:
        """The nearest principal moments that a body can have. They come in rising order."""
        raised = np.maximum(moments, 0)
        raised[:2] += max(raised[2] * (1 + 1e-9) - raised[0] - raised[1], 0) / 2
        body = self._welded(self._top_of(link.name))
        about_joint = sum(a.inertia.trace() + 2 * a.mass * sum(a.centre.pos**2) for a in body)
        if (raised - moments).sum() > _SLIGHT * about_joint + _LEAST_INERTIA:
            raise UsageError(
                f"No body can have the inertia of the link '{link.name}', whose principal moments "
                f"are {moments.tolist()}. Correct it, or to have them averaged, add "
                '<mujoco><compiler balanceinertia="true"/></mujoco> to the <robot>.'
            )
        return raised

    def _top_of(self, link: str) -> str:
        """The highest link that fixed joints make one body with it."""
        above = [j.parent for j in self.robot.joints if j.child == link and j.type == "fixed"]
        return self._top_of(above[0]) if above else link

    def _add_geom(self, body: mujoco.MjsBody, shape: Geometry) -> mujoco.MjsGeom:
        name = shape.name if self.spec.geom(shape.name) is None else ""  # URDF's need not be unique
        geom = body.add_geom(name=name, pos=shape.origin.pos, quat=shape.origin.quat)
        element = shape.geometry
        radius, length = number(element, "radius", 0), number(element, "length", 0)
        if element.tag == "box":
            geom.type, geom.size = _GEOM.mjGEOM_BOX, numbers(element, "size", (0, 0, 0)) / 2
        elif element.tag in ("sphere", "cylinder", "capsule"):
            geom.type = getattr(_GEOM, f"mjGEOM_{element.tag.upper()}")
            geom.size = radius, length / 2, 0
        elif element.tag == "mesh":
            geom.type, geom.meshname = _GEOM.mjGEOM_MESH, self._mesh(element)
        else:
            raise UsageError(f"The link '{body.name}' has a <{element.tag}>, which URDF lacks.")
        return geom

    def _mesh(self, element: ElementTree.Element) -> str:
        """Adds a mesh once, and returns a unique name: files in different folders often share one."""
        given, scale = element.get("filename", ""), numbers(element, "scale", (1, 1, 1))
        file = meshes.find(given, self.file, self.spec.meshdir, self.spec.strippath)
        if (key := (file, *scale)) not in self._meshes:
            names = (file.stem + (f"_{k}" if k else "") for k in itertools.count())
            name = self._meshes[key] = next(n for n in names if n not in self._meshes.values())
            vertices, faces = meshes.read(file)
            faces = faces if scale.prod() > 0 else faces[:, ::-1]  # a mirror turns them inside out
            mesh = self.spec.add_mesh(name=name, inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL)
            mesh.uservert, mesh.userface = (vertices * scale).ravel(), faces.ravel()
        return self._meshes[key]

    # Joints.

    def _add_joint(self, body: mujoco.MjsBody, joint: UrdfJoint, is_free: bool) -> None:
        if joint.type == "fixed":
            return
        self._require_mass(joint.child, f"joint '{joint.name}'")
        if is_free:
            body.add_freejoint(name=joint.name)
            return
        for suffix, kind, axis in _degrees_of_freedom(joint):
            added = body.add_joint(name=joint.name + suffix, type=kind, axis=axis)
            if joint.dynamics is not None:  # or else the <mujoco> element's defaults apply
                added.damping[0], added.frictionloss = joint.dynamics
            is_locked = joint.limits is not None and joint.limits[0] == joint.limits[1]
            if joint.limits is not None and not is_locked:
                added.range = joint.limits
            driven = joint.type in (*_SCALAR, "planar") and joint.mimic is None and not is_locked
            if driven and joint.effort != 0:
                self._add_servo(added, joint.effort)

    def _add_servo(self, joint: mujoco.MjsJoint, effort: float | None) -> None:
        servo = self.spec.add_actuator(name=joint.name, target=joint.name)
        servo.trntype, servo.biastype = mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtBias.mjBIAS_AFFINE
        servo.gainprm[0], servo.biasprm[1:3] = self.kp, (-self.kp, -self.kd)
        servo.ctrlrange = joint.range
        if effort is not None:
            joint.actfrcrange = -effort, effort

    def _add_couplings(self) -> None:
        """Equalities, for the joints that follow another and for those whose two limits are one."""
        scalar = [joint.name for joint in self.robot.joints if joint.type in _SCALAR]
        for joint in self.robot.joints:
            if joint.mimic is not None:
                leader, multiplier, offset = joint.mimic
                if leader == joint.name or not {joint.name, leader} <= {*scalar}:
                    raise UsageError(
                        f"The joint '{joint.name}' mimics '{leader}'. They must be two revolute, "
                        "continuous or prismatic joints."
                    )
            elif joint.limits is not None and joint.limits[0] == joint.limits[1]:
                leader, multiplier, offset = "", 0, joint.limits[0]
            else:
                continue
            equality = self.spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1=joint.name)
            equality.name2, equality.data[:5] = leader, (offset, multiplier, 0, 0, 0)
            equality.solref[0], equality.solimp[:2] = 2 * self.spec.option.timestep, 0.999  # rigid

    def _require_mass(self, link: str, what: str) -> None:
        compiler = self.spec.compiler
        from_shapes = compiler.inertiafromgeom == mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_TRUE
        if not (self._mass_from(link) or compiler.boundmass or from_shapes):
            raise UsageError(
                f"The {what} moves no mass, since the link '{link}' has none. Give that an "
                "<inertial>, or make the joint fixed."
            )

    def _mass_from(self, link: str) -> float:
        below = (self._mass_from(joint.child) for joint in self.robot.joints_below(link))
        return self.robot.links[link].mass + sum(below)

    # Contacts.

    def _welded(self, link: str) -> list[Link]:
        """`link`, and those below it that fixed joints make one body with it."""
        below = (joint.child for joint in self.robot.joints_below(link) if joint.type == "fixed")
        return [self.robot.links[link], *itertools.chain(*map(self._welded, below))]

    def _next_bodies(self, body: list[Link]) -> list[tuple[UrdfJoint, list[Link]]]:
        joints = [joint for link in body for joint in self.robot.joints_below(link.name)]
        return [(joint, self._welded(joint.child)) for joint in joints if joint.type != "fixed"]

    def _exclude_neighbours(self, body: list[Link], fixed_in_place: bool) -> None:
        """Excludes neighbours' contacts below `body` where MuJoCo does not: at a fixed or an empty link."""
        waiting = [(joint, other, fixed_in_place) for joint, other in self._next_bodies(body)]
        for joint, other, unseen in waiting:
            if joint.type == "floating":
                continue
            if not any(link.mass or link.collisions for link in other):
                waiting += [(after, beyond, True) for after, beyond in self._next_bodies(other)]
            elif unseen:
                pairs = itertools.product(self._solid(body, fixed_in_place), self._solid(other))
                for first, second in pairs:
                    self.spec.add_exclude(bodyname1=first, bodyname2=second)
        for _, other in self._next_bodies(body):
            self._exclude_neighbours(other, fixed_in_place=False)

    def _solid(self, body: list[Link], fixed_in_place: bool = False) -> list[str]:
        """The names of MuJoCo's bodies that hold its shapes."""
        solid = [link.name for link in body if link.collisions]
        is_fused = self.spec.compiler.fusestatic and not fixed_in_place
        return [body[0].name] if solid and is_fused else solid


def _degrees_of_freedom(joint: UrdfJoint) -> list[tuple[str, mujoco.mjtJoint, np.ndarray]]:
    """The name suffix, type and axis of each MuJoCo joint that stands for `joint`."""
    if joint.type in _SCALAR:
        return [("", _SCALAR[joint.type], joint.axis)]
    if joint.type == "planar":  # its axis is the plane's normal
        quat, frame = np.zeros(4), np.zeros(9)
        mujoco.mju_quatZ2Vec(quat, joint.axis)
        mujoco.mju_quat2Mat(frame, quat)
        x, y, normal = frame.reshape(3, 3).T
        return [("_TX", _SLIDE, x), ("_TY", _SLIDE, y), ("_RZ", _HINGE, normal)]
    slides = [(f"_T{name}", _SLIDE, axis) for name, axis in zip("XYZ", np.eye(3), strict=True)]
    return [*slides * (joint.type == "floating"), ("", mujoco.mjtJoint.mjJNT_BALL, np.eye(3)[2])]
