"""Files that commands write."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl_gpu.errors import UsageError


def checked(name: str | Path, suffixes: Sequence[str]) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(
            f"The output must be a file that ends in {' or '.join(suffixes)}, not {name}."
        )
    nearest = next(folder for folder in path.parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"{path} cannot be written: {nearest} is no writable directory.")
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to. It takes the place of `path` only if all goes well."""
    partial = path.with_name(f".partial-{os.getpid()}{path.suffix.lower()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)
    print(f"Wrote {path}")
