"""`jaxrl-gpu doctor`."""

from __future__ import annotations

import shutil
import subprocess
import warnings
from pathlib import Path

from jaxrl_gpu.cli import flags
from jaxrl_gpu.errors import TrainingError, UsageError

_EXTRAS = "playground gymnax gymnasium dm_control envpool torch stable-baselines3 onnx imageio-ffmpeg wandb"


def main(args: list[str]) -> None:
    flags.call(examine, args, "doctor")


def examine() -> None:
    """Report the devices, the versions, the vector width, and whether fuse works."""
    import jax

    from jaxrl_gpu.kernels.cache import cache_dir
    from jaxrl_gpu.run import memory, settings

    def show(topic: str, text: object) -> None:
        print(f"{topic + ':':10}{text}", flush=True)

    show("Versions", ", ".join(f"{k} {v}" for k, v in settings.versions().items()))
    show("Extras", ", ".join(f"{k} {v}" for k, v in settings.installed(_EXTRAS).items()) or "none")
    problems = []
    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        raise TrainingError(f"JAX cannot start: {error}") from error
    kinds = ", ".join(f"{device} ({device.device_kind})" for device in devices)
    show("Devices", f"{kinds}; {memory.capacity() / 1e9:.1f} GB on the first")
    if (cards := _nvidia_cards()) and jax.default_backend() != "gpu":
        problems.append(
            f"JAX does not see this NVIDIA card: {', '.join(cards)}. Install the 'cuda' extra, "
            "and check the driver, JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            show("fuse", _try_fuse())
    except UsageError as error:
        show("fuse", "does not work")
        problems.append(str(error))
    show("Cache", cache_dir())
    if problems:
        raise TrainingError(" ".join(problems))
    print("No problem found.")


def _try_fuse() -> str:
    import jax

    from jaxrl_gpu.envs import check_fused
    from jaxrl_gpu.kernels.native import host

    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        agreement = check_fused("classic/Pendulum-v1")
    if not agreement:
        raise UsageError(f"A kernel differs from XLA by {agreement.median:.1e}. Use --no-fuse.")
    return f"works, on {host().cpu} with a vector width of {host().width} floats"


def _nvidia_cards() -> list[str]:
    """By the driver's tool, or without a driver by the PCI bus."""
    if tool := shutil.which("nvidia-smi"):
        try:
            command = [tool, "--query-gpu=name", "--format=csv,noheader"]
            found = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
            return found.stdout.strip().splitlines()
        except (OSError, subprocess.SubprocessError):
            pass
    return [
        f"PCI {path.parent.name}"
        for path in Path("/sys/bus/pci/devices").glob("*/vendor")
        if path.read_text().strip() == "0x10de"
        and path.with_name("class").read_text().startswith("0x03")
    ]
