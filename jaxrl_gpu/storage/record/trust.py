"""Which code a resume may run, of all that a run directory names.

A directory may come from anyone, and its record names modules to import and a config file to run.
Unless the user trusts it, only the project that they are working in may supply those.
"""

import hashlib
import importlib.util
import json
import sys
from pathlib import Path

from jaxrl_gpu.kernels.backends import cache
from jaxrl_gpu.storage import config_files
from jaxrl_gpu.support.imports import is_installed, is_own_code

_PARTS_OF_AGENTS_AND_TASKS = (
    "optax.",
    "flax.linen.",
    "jax._src.nn.",
    "jaxrl_gpu.agents.",
    "jaxrl_gpu.envs.tasks.",
    "jaxrl_gpu.envs.wrappers.",
)
"""Packages whose classes and functions only compute."""


def note_as_own(folder: Path, record: object) -> None:
    """Notes in the user's cache that they wrote this very `record` there, so it names their code."""
    cache.write(_note(folder, record), b"")


def is_own(folder: Path, record: object) -> bool:
    return cache.read(_note(folder, record)) is not None


def _note(folder: Path, record: object) -> str:
    identity = json.dumps([str(folder.resolve()), record], sort_keys=True)
    return f"own-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


class OwnProject:
    """The current folder, the bundled project, and the user's folders on Python's path.

    What may have come with the run in `run_dir` is no part of it: that directory, and the folder
    of the project in which it lies, such as `runs/`.
    """

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir.resolve()
        on_path = [Path(each) for each in sys.path if not is_installed(Path(each).absolute())]
        folders = (each.resolve() for each in (Path.cwd(), *on_path, config_files.starter()))
        self.folders = [f for f in dict.fromkeys(folders) if not f.is_relative_to(self._run_dir)]

    def holds(self, file: Path) -> bool:
        file = file.resolve()
        for folder in self.folders:
            if file != folder and file.is_relative_to(folder):
                entry = folder / file.relative_to(folder).parts[0]
                is_library = is_installed(file) and folder != config_files.starter().resolve()
                if not (self._run_dir.is_relative_to(entry) or is_library):
                    return True
        return False

    def allows(self, module: str) -> bool:
        """Whether it may be imported. Finding out runs nothing."""
        if f"{module}.".startswith(_PARTS_OF_AGENTS_AND_TASKS):
            return True
        if module in sys.modules and is_own_code(module):  # the user is running it already
            return True
        package = module.partition(".")[0]
        try:
            found = importlib.util.find_spec(package) if package != "jaxrl_gpu" else None
        except (ImportError, ValueError):
            return False
        if found is None:
            return False
        places = map(Path, found.submodule_search_locations or [found.origin or ""])
        return all(place.exists() and self.holds(place) for place in places)

    def config_file(self, recorded: Path) -> Path | None:
        """That file, or its counterpart if the project has moved or was cloned."""
        relative = recorded.relative_to(config_files.project_of(recorded))
        candidates = [recorded, *(folder / relative for folder in self.folders)]
        return next((file for file in candidates if file.is_file() and self.holds(file)), None)
