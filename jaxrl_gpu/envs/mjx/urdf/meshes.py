"""Finds and reads the mesh files that a URDF names."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from jaxrl_gpu.errors import UsageError

_PACKAGE, _MANIFEST = "package://", "package.xml"


def find(name: str, urdf: Path, folder: str, strip_path: bool) -> Path:
    """The file of the mesh `name`. `folder` and `strip_path` are MuJoCo's `meshdir`, `strippath`."""
    path, home = name.replace("\\", "/").removeprefix("file://"), urdf.absolute().parent
    stripped = [home / folder / Path(path).name] if strip_path else []
    places: Iterable[Path]
    if path.startswith(_PACKAGE):
        package, _, inside = path.removeprefix(_PACKAGE).partition("/")
        places = (each / inside for each in _package_folders(package, home))
        fix = f"Put the package {package} around or next to the file, or on ROS_PACKAGE_PATH."
    else:
        places = home / folder / path, home / path
        fix = f"It is looked for from {home}."
    if (found := next(filter(Path.is_file, itertools.chain(stripped, places)), None)) is None:
        raise UsageError(f"There is no mesh {name}. {fix}")
    return found


def _package_folders(package: str, home: Path) -> Iterator[Path]:
    """Candidates for a package's folder, nearest first. A download's may be named NAME-main."""
    above = [Path(os.path.abspath(home)), *Path(os.path.abspath(home)).parents]
    yield from (folder for folder in above if package in (folder.name, _declared_name(folder)))
    yield from (folder / package for folder in above)
    yield from (entry / "share" / package for entry in _entries_of("AMENT_PREFIX_PATH"))
    for entry in _entries_of("ROS_PACKAGE_PATH"):
        yield entry if entry.name == package else entry / package
        below = (manifest.parent for manifest in entry.rglob(_MANIFEST))
        yield from (folder for folder in below if _declared_name(folder) == package)
    yield from (f for f in above if f.name.startswith(package) and _declared_name(f) is None)


def _entries_of(variable: str) -> list[Path]:
    return [Path(entry) for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def _declared_name(folder: Path) -> str | None:
    try:
        return ElementTree.parse(folder / _MANIFEST).findtext("name", "").strip()
    except (OSError, ElementTree.ParseError):
        return None


def read(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """A mesh's vertices in metres, and its triangles. MuJoCo reads no COLLADA and no ASCII STL."""
    import trimesh

    try:
        scene: Any = trimesh.load_scene(file, skip_materials=True)
        if file.suffix.lower() == ".dae":  # the one format that states its unit
            scene = scene.convert_units("meters", guess=False) if scene.units else scene
        mesh = scene.to_mesh()
    except Exception as error:  # each format's reader has errors of its own
        raise UsageError(f"The mesh {file} cannot be read: {error}") from error
    if len(mesh.vertices) < 4:
        raise UsageError(f"The mesh {file} cannot be read, or has under four vertices.")
    return np.asarray(mesh.vertices), np.asarray(mesh.faces)
