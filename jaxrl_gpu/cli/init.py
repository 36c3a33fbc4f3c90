"""`jaxrl-gpu init`."""

import shlex
import shutil

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.support.files import absolute, replacing


def main(directory: str, /) -> None:
    """Create a starter project: train.py, configs/, agents/ and envs/.

    Args:
        directory: Where to create it. No file in it is overwritten.
    """
    from jaxrl_gpu.storage.config_files import starter

    source, target = starter(), absolute(directory)
    patterns = "train.py", "configs/*.py", "agents/*.py", "envs/*.py", "envs/*.xml"
    files = [path.relative_to(source) for each in patterns for path in sorted(source.glob(each))]
    for name in files:
        if (target / name).exists():
            raise UsageError(f"{target / name} already exists. Choose an empty directory.")
    for name in files:
        with replacing(target / name) as partial:
            shutil.copyfile(source / name, partial)
    print(f"Next: cd {shlex.quote(str(target))} && python train.py --config rocket_landing_ppo")
