"""What a URDF file says, with the defaults of the format's specification filled in."""

import collections
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import mujoco
import numpy as np

from jaxrl_gpu.errors import UsageError

_JOINT_TYPES = "fixed", "revolute", "continuous", "prismatic", "planar", "floating", "spherical"


class Origin(NamedTuple):
    pos: np.ndarray
    quat: np.ndarray


class Geometry(NamedTuple):
    """A <collision> or <visual>. `geometry` is the element inside <geometry>, such as <box>."""

    name: str
    origin: Origin
    geometry: Element


class Link(NamedTuple):
    """A <link>, whose `inertia` is a matrix in the frame `centre`. No <inertial> means no mass."""

    name: str
    mass: float
    centre: Origin
    inertia: np.ndarray
    collisions: list[Geometry]
    visuals: list[Geometry]


class Mimic(NamedTuple):
    """The joint's position is `multiplier` times that of `joint`, plus `offset`."""

    joint: str
    multiplier: float
    offset: float


class Dynamics(NamedTuple):
    damping: float
    friction: float


class UrdfJoint(NamedTuple):
    """A <joint>. `limits` and `effort` are None where there is no limit."""

    name: str
    type: str
    parent: str
    child: str
    origin: Origin
    axis: np.ndarray
    limits: tuple[float, float] | None
    effort: float | None
    dynamics: Dynamics | None
    mimic: Mimic | None


class Urdf(NamedTuple):
    """A tree of links. `extension` is MuJoCo's own element, with settings for its compiler."""

    name: str
    root: str
    links: dict[str, Link]
    joints: list[UrdfJoint]
    extension: Element | None

    def joints_below(self, link: str) -> list[UrdfJoint]:
        return [joint for joint in self.joints if joint.parent == link]


def read(file: Path) -> Urdf:
    robot = _parse(file)
    if robot.tag != "robot":
        raise UsageError(f"It holds a <{robot.tag}>, not a <robot>. Give MJCF to MjxEnv itself.")
    read_here = [*robot, *robot.iterfind("link//*"), *robot.iterfind("joint//*")]
    if any(element.tag.startswith("xacro:") for element in read_here):
        raise UsageError("It is a xacro template. Expand it first: xacro FILE > robot.urdf")
    links = list(map(_link, robot.findall("link")))
    joints = list(map(_joint, robot.findall("joint")))
    for kind, names in (("link", [a.name for a in links]), ("joint", [a.name for a in joints])):
        for name, count in collections.Counter(names).items():
            if count > 1:
                raise UsageError(f"{count} {kind}s are named '{name}'. Rename all but one.")
    by_name = {link.name: link for link in links}
    root = _root(by_name, joints)
    return Urdf(robot.get("name", ""), root, by_name, joints, robot.find("mujoco"))


def _parse(file: Path) -> Element:
    """Parses XML without namespaces, since Gazebo's elements often use undeclared prefixes."""
    parser, tree = expat.ParserCreate(), TreeBuilder()
    parser.StartElementHandler, parser.EndElementHandler = tree.start, tree.end
    try:
        parser.Parse(file.read_bytes().lstrip(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise UsageError(
            f"It cannot be read as XML: {error}. Correct that place, and save it as UTF-8."
        ) from error
    return tree.close()


def _root(links: dict[str, Link], joints: list[UrdfJoint]) -> str:
    if not links:
        raise UsageError("It has no <link>.")
    parents: dict[str, str] = {}
    for joint in joints:
        for name in (joint.parent, joint.child):
            if name not in links:
                raise UsageError(f"The joint '{joint.name}' names '{name}', which is no link.")
        if joint.child in parents:
            raise UsageError(f"'{joint.child}' is the child of two joints, and URDF has no loops.")
        parents[joint.child] = joint.parent
    roots = [name for name in links if name not in parents]
    reached = roots[:1]
    for name in reached:
        reached += [child for child, parent in parents.items() if parent == name]
    if len(reached) < len(links):
        apart = ", ".join(name for name in links if name not in reached)
        raise UsageError(f"Its links must form one tree. No joint leads to: {apart}.")
    return roots[0]


def _link(element: Element) -> Link:
    name, centre = _text(element, "name"), _origin(element.find("inertial"))
    mass = number(element.find("inertial/mass"), "value", 0)
    matrix = element.find("inertial/inertia")
    inertia = [[number(matrix, f"i{min(a, b)}{max(a, b)}", 0) for b in "xyz"] for a in "xyz"]
    if mass < 0:
        raise UsageError(f"The link '{name}' has a negative mass.")
    collisions, visuals = ([*map(_shape, element.findall(tag))] for tag in ("collision", "visual"))
    return Link(name, mass, centre, np.array(inertia), collisions, visuals)


def _shape(element: Element) -> Geometry:
    if (geometry := element.find("geometry/*")) is None:
        raise UsageError(f"A <{element.tag}> lacks its <geometry>.")
    return Geometry(element.get("name", ""), _origin(element), geometry)


def _joint(element: Element) -> UrdfJoint:
    name, kind = _text(element, "name"), _text(element, "type")
    if kind not in _JOINT_TYPES:
        raise UsageError(f"The joint '{name}' has the type '{kind}'. Use one of {_JOINT_TYPES}.")
    parent, child = element.find("parent"), element.find("child")
    limit, dynamics, mimic = map(element.find, ("limit", "dynamics", "mimic"))
    if parent is None or child is None:
        raise UsageError(f"The joint '{name}' needs a <parent> and a <child>.")
    axis = numbers(element.find("axis"), "xyz", (1, 0, 0))
    if not axis.any() and kind not in ("fixed", "floating", "spherical"):
        raise UsageError(f"The joint '{name}' has an axis of length 0.")
    limits = None
    if limit is not None and kind in ("revolute", "prismatic"):
        limits = number(limit, "lower", 0), number(limit, "upper", 0)
        if limits[0] > limits[1]:
            raise UsageError(f"The lower limit of the joint '{name}' is above its upper one.")
    has_effort = limit is not None and "effort" in limit.attrib
    losses = Dynamics(number(dynamics, "damping", 0), number(dynamics, "friction", 0))
    followed = None
    if mimic is not None and kind != "fixed":
        multiplier, offset = number(mimic, "multiplier", 1), number(mimic, "offset", 0)
        followed = Mimic(_text(mimic, "joint"), multiplier, offset)
    return UrdfJoint(
        name=name,
        type=kind,
        parent=_text(parent, "link"),
        child=_text(child, "link"),
        origin=_origin(element),
        axis=axis / (np.linalg.norm(axis) or 1),
        limits=limits,
        effort=abs(number(limit, "effort", 0)) if has_effort else None,
        dynamics=None if dynamics is None else losses,
        mimic=followed,
    )


def _origin(owner: Element | None) -> Origin:
    """The <origin> of `owner`. Roll, pitch and yaw turn about the fixed axes x, y and z."""
    origin, quat = None if owner is None else owner.find("origin"), np.zeros(4)
    mujoco.mju_euler2Quat(quat, numbers(origin, "rpy", (0, 0, 0)), "XYZ")
    return Origin(numbers(origin, "xyz", (0, 0, 0)), quat)


def _text(element: Element, attribute: str) -> str:
    if not (text := element.get(attribute)):
        raise UsageError(f"A <{element.tag}> lacks its {attribute}.")
    return text


def numbers(element: Element | None, attribute: str, default: tuple[float, ...]) -> np.ndarray:
    """The numbers in an attribute, which must be as many as `default` has."""
    if element is None or (text := element.get(attribute)) is None:
        return np.array(default, float)
    try:
        values = np.array(text.split(), float)
    except ValueError:
        values = np.array([])
    if len(values) != len(default) or not np.isfinite(values).all():
        wanted = "a number" if len(default) == 1 else f"{len(default)} numbers"
        fix = " Expand the file with xacro first." * ("$" in text)
        raise UsageError(f'<{element.tag} {attribute}="{text}"> must be {wanted}, as in 0.5.{fix}')
    return values


def number(element: Element | None, attribute: str, default: float) -> float:
    return float(numbers(element, attribute, (default,))[0])
