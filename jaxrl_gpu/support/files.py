"""Paths that users give, and atomic writes."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl_gpu.errors import UsageError

AnyPath = str | os.PathLike[str]


def absolute(path: AnyPath) -> Path:
    if re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):  # a Path keeps one slash of two
        raise UsageError(
            f"{path} is a URL, and only local paths work. Use a local folder and copy it, or mount "
            "the bucket."
        )
    return Path(os.path.abspath(os.path.expanduser(path)))


def why_unwritable(folder: Path) -> str | None:
    """None if `folder` could be created and written to. Writes nothing."""
    nearest = next(p for p in (folder, *folder.parents) if os.path.lexists(p))
    if not nearest.is_dir():
        return f"{nearest} is not a directory"
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"there is no permission to write in {nearest}"
    return None


def output_file(name: AnyPath, suffixes: Sequence[str]) -> Path:
    """The path of a file that is about to be written. Writes nothing."""
    path = absolute(name)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(f"The output must end in {' or '.join(suffixes)}, and be a file: {name}")
    if cause := why_unwritable(path.parent):
        raise UsageError(f"{path} cannot be written: {cause}.")
    return path


def explain(error: OSError) -> str:
    """The cause and the fix."""
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Make room on the disk" if full else "Check the disk and the permissions"
    return f"{str(error.strerror or error).rstrip('.')}. {fix}, and try again."


@contextlib.contextmanager
def accessing(path: Path, verb: str, kind: type[Exception] = UsageError) -> Iterator[None]:
    """Turns the system's errors into one that says that `path` cannot be read, or written."""
    try:
        yield
    except OSError as error:
        raise kind(f"{path} cannot be {verb}: {explain(error)}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to, with the same suffix. It takes the place of `path` if all goes well."""
    partial = path.with_name(f".{path.stem}.partial-{os.getpid()}{path.suffix.lower()}")
    with accessing(path, "written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomic(path: Path, content: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
