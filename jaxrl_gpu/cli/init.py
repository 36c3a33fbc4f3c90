"""`jaxrl-gpu init`."""

from __future__ import annotations

import shlex
import shutil

from jaxrl_gpu.cli import flags
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.files import absolute


def main(args: list[str]) -> None:
    flags.call(copy_starter, args, "init")


def copy_starter(directory: str, /) -> None:
    """Copy out a starter project: train.py, configs/, agents/ and envs/.

    Args:
        directory: Where to. No file in it is overwritten.
    """
    from jaxrl_gpu.run.project import starter

    source, target = starter(), absolute(directory)
    patterns = "train.py", "configs/*.py", "agents/*.py", "envs/*.py", "envs/*.xml"
    files = [
        path.relative_to(source) for pattern in patterns for path in sorted(source.glob(pattern))
    ]
    for name in files:
        if (target / name).exists():
            raise UsageError(f"{target / name} already exists. Choose an empty directory.")
    try:
        for folder in {name.parent for name in files}:
            (target / folder).mkdir(parents=True, exist_ok=True)
        for name in files:
            shutil.copyfile(source / name, target / name)
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be written: {error.strerror}.") from error
    print(
        f"Next: cd {shlex.quote(str(target))} && python train.py --config configs/rocket_landing_ppo.py"
    )
