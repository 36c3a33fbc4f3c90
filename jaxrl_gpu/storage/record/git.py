"""Which version of the user's project a run was made with."""

import os
import subprocess
import sysconfig
from pathlib import Path

from jaxrl_gpu.storage import config_files
from jaxrl_gpu.storage.format.encoding import JsonObject

_PATIENCE_SECONDS = 10
_CODE = ":(top)*.py", ":(top)*.xml", ":(top)*.urdf", ":(top,glob,exclude)**/runs/**"


def versions_of(folder: Path) -> list[JsonObject]:
    """The commit around a run's project, and whether it has changes. Empty outside a repository.

    An untracked file is a change only if it is code or a model, since runs' own files are untracked.
    """
    if not _is_the_users(folder):
        folder = Path.cwd()
    try:
        commit = _git(folder, "rev-parse", "--verify", "HEAD")
        edited = _git(folder, "status", "--porcelain", "--untracked-files=no")
        new = _git(folder, "ls-files", "--others", "--exclude-standard", *_CODE)
    except (OSError, subprocess.SubprocessError):
        return []
    return [{"commit": commit, "changed": bool(edited or new)}]


def in_words(versions: list[JsonObject]) -> str:
    return ", then ".join(v["commit"] + " with changes" * bool(v["changed"]) for v in versions)


def _is_the_users(folder: Path) -> bool:
    """A bundled config, an installed command or a notebook's kernel tells nothing of their project."""
    commands, library = (Path(sysconfig.get_path(name)) for name in ("scripts", "stdlib"))
    is_ours = folder in (config_files.starter(), commands) or folder.is_relative_to(library.parent)
    return folder.is_dir() and not is_ours


def _git(folder: Path, *args: str) -> str:
    command = ["git", "--no-optional-locks", "-C", os.fspath(folder), *args]
    done = subprocess.run(command, capture_output=True, check=True, timeout=_PATIENCE_SECONDS)
    return os.fsdecode(done.stdout).strip()
