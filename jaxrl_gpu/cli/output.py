"""Files that commands write."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.files import absolute, replacing, why_unwritable


def checked(name: str | Path, suffixes: Sequence[str]) -> Path:
    path = absolute(name)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(f"The output must end in {' or '.join(suffixes)}, and be a file: {name}")
    if cause := why_unwritable(path.parent):
        raise UsageError(f"{path} cannot be written: {cause}.")
    return path


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """`replacing`, which also makes the folder and tells the user how it went."""
    with replacing(path) as partial:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
    print(f"Wrote {path}")
