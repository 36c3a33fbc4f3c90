"""Finds and reads the mesh files that a URDF names."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_gpu.errors import UsageError

_PACKAGE = "package://"


def find(name: str, urdf: Path, folder: str, strip_path: bool) -> Path:
    """`folder` and `strip_path` are MuJoCo's `meshdir` and `strippath`."""
    path, beside = name.replace("\\", "/").removeprefix("file://"), urdf.absolute().parent
    places = [beside / folder / Path(path).name] if strip_path else []
    if path.startswith(_PACKAGE):
        package, _, inside = path.removeprefix(_PACKAGE).partition("/")
        places += [each / inside for each in _package_folders(package, beside)]
        mend = f"Put the package {package} around or beside the file, or on ROS_PACKAGE_PATH."
    else:
        places += [beside / folder / path, beside / path]
        mend = f"It is looked for from {beside}."
    if (found := next((place for place in places if place.is_file()), None)) is None:
        raise UsageError(f"There is no mesh {name}. {mend}")
    return found


def _package_folders(package: str, beside: Path) -> Iterator[Path]:
    """The nearest first. A download's folder may have another name, such as NAME-main."""
    above = [Path(os.path.abspath(beside)), *Path(os.path.abspath(beside)).parents]
    yield from (folder for folder in above if folder.name == package)
    yield from (folder / package for folder in above)
    for variable, inside in (("ROS_PACKAGE_PATH", ""), ("AMENT_PREFIX_PATH", "share")):
        for entry in map(Path, filter(None, os.environ.get(variable, "").split(os.pathsep))):
            yield entry if entry.name == package else entry / inside / package
    yield from (f for f in above if (f / "package.xml").is_file() or f.name.startswith(package))


def read(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Its vertices in metres, and its triangles. MuJoCo itself reads no COLLADA, and no STL in text."""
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
