"""`jaxrl-gpu doctor`."""

import contextlib
import subprocess
import warnings
from pathlib import Path

from jaxrl_gpu.errors import TrainingError, UsageError

_EXTRAS = "playground gymnax gymnasium dm_control envpool torch stable-baselines3 onnx imageio-ffmpeg wandb"


def main() -> None:
    """Report the devices, the versions, and whether each platform runs kernels."""
    import jax

    from jaxrl_gpu.engines import budget
    from jaxrl_gpu.engines.devices import start
    from jaxrl_gpu.kernels.backends.cache import cache_dir
    from jaxrl_gpu.kernels.backends.platforms import BACK_ENDS, devices_of, platform_of
    from jaxrl_gpu.storage.record import run_record

    def show(topic: str, text: object) -> None:
        print(f"{topic + ':':10}{text}", flush=True)

    found_in = {"Versions": run_record.versions(), "Extras": run_record.installed(_EXTRAS)}
    for topic, versions in found_in.items():
        show(topic, ", ".join(f"{name} {version}" for name, version in versions.items()) or "none")
    problems = []
    try:
        start()
    except UsageError as error:
        raise TrainingError(str(error)) from error
    devices = jax.local_devices()
    kinds = ", ".join(f"{device} ({device.device_kind})" for device in devices)
    show("Devices", f"{kinds}; {budget.capacity() / 1e9:.1f} GB on the first")
    if (gpus := _nvidia_gpus()) and jax.default_backend() != "gpu":
        problems.append(
            f"JAX does not see this NVIDIA GPU: {', '.join(gpus)}. Install the 'cuda' extra "
            "('cuda12' before driver 580), and check the driver, JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )
    for platform in dict.fromkeys([platform_of(devices[0]), *BACK_ENDS]):
        if not (found := devices_of(platform)):
            show(platform.upper(), "no device")
            continue
        with jax.default_device(found[0]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stepping, works = _try_fuse(platform)
        show(platform.upper(), stepping)
        if platform in BACK_ENDS and not works:
            problems.append(f"Kernels do not work here: {stepping}. Use --no-fuse.")
    show("Cache", cache_dir())
    if problems:
        raise TrainingError(" ".join(problems))
    print("No problem found.")


def _try_fuse(platform: str) -> tuple[str, bool]:
    """How an environment steps on the default device, and whether that is a correct kernel."""
    from jaxrl_gpu.envs import Vectorize, check_fused
    from jaxrl_gpu.kernels.backends.cpu.native import processor
    from jaxrl_gpu.kernels.backends.cuda.kernel import driver_version

    envs = Vectorize("classic/Pendulum-v1", 1)
    if not envs.is_fused():
        return envs.describe_stepping(), False
    agreement = check_fused(envs.env)
    if platform == "cpu":
        machine = f"{processor().cpu} with a vector width of {processor().width} floats"
    else:
        machine = f"driver {driver_version() or 'unknown'}"
    verdict = "agrees with XLA" if agreement else agreement
    return f"{envs.describe_stepping()} ({machine}), which {verdict}", agreement.ok


def _nvidia_gpus() -> list[str]:
    """Asks the driver's tool, or without a driver the PCI bus."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, timeout=20).strip().splitlines()
    return [
        f"PCI {path.parent.name}"
        for path in Path("/sys/bus/pci/devices").glob("*/vendor")
        if path.read_text().strip() == "0x10de"
        and path.with_name("class").read_text().startswith("0x03")
    ]
