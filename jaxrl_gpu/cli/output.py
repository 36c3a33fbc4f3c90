"""Files that commands write."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.files import absolute, replacing, why_unwritable


def checked(name: str | Path, suffixes: Sequence[str]) -> Path:
    path = absolute(name)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(
            f"The output must be a file that ends in {' or '.join(suffixes)}, not {name}."
        )
    if cause := why_unwritable(path.parent):
        raise UsageError(f"{path} cannot be written: {cause}.")
    return path


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """`replacing`, which also makes the folder and tells the user how it went."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            yield partial
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror or error}.") from error
    print(f"Wrote {path}")
