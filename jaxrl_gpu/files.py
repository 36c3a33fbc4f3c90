"""Paths that users give, and files that a crash leaves whole."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def why_unwritable(folder: Path) -> str | None:
    """None if `folder` could be created and written to. Writes nothing."""
    nearest = next(p for p in (folder, *folder.parents) if os.path.lexists(p))
    if not nearest.is_dir():
        return f"{nearest} is not a directory"
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"there is no permission to write in {nearest}"
    return None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to, with the same suffix. It takes the place of `path` if all goes well."""
    partial = path.with_name(f".{path.stem}.partial-{os.getpid()}{path.suffix.lower()}")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
