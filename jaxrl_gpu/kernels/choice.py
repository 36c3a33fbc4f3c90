"""Kernel or XLA: decided for each platform, when a program is first lowered for it."""

import contextlib
import hashlib
import json
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import jax
import jaxlib

from jaxrl_gpu.kernels import cache
from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.platforms import BACK_ENDS, devices_of, platform_of
from jaxrl_gpu.kernels.trial import MOST_WRONG, TOLERANCE, Agreement, Trial

if TYPE_CHECKING:
    from jaxrl_gpu.kernels.primitive import Program

_TRUSTED_SIZE = 16
"""One vector of instances, whose lanes all run the same code."""
_UNTRUSTED_SIZE = 200
"""Enough to tell one wrong instance in ten from chance. It leaves a GPU's last block part empty."""
_NO_BACK_END = "there are kernels only for CPUs and NVIDIA's GPUs"


class FuseWarning(UserWarning):
    """A function runs through XLA where a kernel was asked for."""


class Choice:
    """For a program, and any others that borrow its kernel.

    Args:
        name: What warnings call them.
        play: Compares the kernel with XLA in a trial.
        doubted: It gets a trial on trusted back ends too.
    """

    program: "Program"

    def __init__(self, name: str, play: Callable[[Trial], None], doubted: bool = False) -> None:
        self.name, self.play, self.doubted = name, play, doubted
        self._causes: dict[str, str | None] = {}
        self._everywhere: str | None = None
        self._told: set[str] = set()
        self._on_trust: set[str] = set()
        self._lock = threading.RLock()

    def refusal(self, platform: str) -> str | None:
        """Why they run through XLA there, or None. The first call compiles, checks and warns."""
        return None if platform in self._on_trust else self._verdict(platform)

    @contextlib.contextmanager
    def on_trust(self, device: jax.Device) -> Iterator[Callable[[], str | None] | None]:
        """Lets the block use kernels whose trial on a trusted back end is still to come.

        Yields that trial, which gives the `refusal` and may run in any thread, or None if there is
        none to come. If it refuses, discard all that was compiled and computed in the block.
        """
        platform, x64 = platform_of(device), jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def trial() -> str | None:
            with jax.enable_x64(x64):
                return self._verdict(platform)

        if not self._awaits_trial(platform, device):
            yield None
            return
        self._on_trust.add(platform)
        try:
            yield trial
        finally:
            self._on_trust.discard(platform)

    def _awaits_trial(self, platform: str, device: jax.Device) -> bool:
        trusted = platform in BACK_ENDS and BACK_ENDS[platform].trusted
        if not (trusted and self.doubted) or self._everywhere or platform in self._causes:
            return False
        try:
            return cache.read(_entry(platform, device, self._compile(platform))) is None
        except Unsupported as error:
            self._causes[platform] = str(error)
            return False

    def _verdict(self, platform: str) -> str | None:
        if platform not in BACK_ENDS:
            return self._everywhere or _NO_BACK_END
        with self._lock:
            if platform not in self._causes:
                self._causes[platform] = self._everywhere or self._decide(platform)
            cause = self._everywhere or self._causes[platform]
            if cause is not None and cause not in self._told:
                self._told.add(cause)
                message = f"{self.name} runs through XLA, not as a kernel, because {cause}."
                warnings.warn(message, FuseWarning, stacklevel=2)
        return cause

    def objection(self, platform: str) -> str | None:
        """Why they cannot be part of another kernel, which needs no kernels of their own."""
        if self.doubted:
            return self.refusal(platform)
        return self._everywhere or self._causes.get(platform)

    def refuse(self, cause: str, warn: bool = True) -> None:
        """Sends all that is lowered from now on through XLA."""
        self._everywhere = cause
        if not warn:
            self._told.add(cause)

    def compare(
        self, device: jax.Device, size: int, tolerance: float, play: Callable[[Trial], None]
    ) -> Agreement:
        """A trial on `device`. Raises `Unsupported` if they have no kernels that run there."""
        platform, x64 = platform_of(device), jax.config.jax_enable_x64  # type: ignore[attr-defined]
        self._compile(platform)
        trial = Trial(platform, size, tolerance)

        def run() -> None:
            with jax.default_device(device), jax.enable_x64(x64):
                play(trial)

        try:
            with ThreadPoolExecutor(1) as pool:  # a thread outside the caller's trace and mesh
                pool.submit(run).result()
        except Unsupported:
            raise
        except Exception as error:  # of the driver, of XLA, or of a JAX that has changed
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]
            raise Unsupported(f"its trial failed on the {device.device_kind} ({cause})") from error
        return trial.agreement()

    def _compile(self, platform: str) -> str:
        """The kernel's name."""
        if platform not in BACK_ENDS:
            raise Unsupported(_NO_BACK_END)
        return self.program.kernel(platform).name

    def _decide(self, platform: str) -> str | None:
        trusted = BACK_ENDS[platform].trusted
        # With no device of that platform, the program is only being compiled for one.
        devices = devices_of(platform) if self.doubted or not trusted else []
        try:
            name = self._compile(platform)
            for device in {d.device_kind: d for d in reversed(devices)}.values():
                agreement = self._first_use(platform, device, name)
                # A trusted back end's trial is too small to judge by less than half of it.
                if not agreement.passes(0.5 if trusted else MOST_WRONG):
                    return f"its kernel {agreement}"
        except Unsupported as error:
            return str(error)
        return None

    def _first_use(self, platform: str, device: jax.Device, name: str) -> Agreement:
        """For the kernel of that name: from the cache, or from a trial."""
        back_end, entry = BACK_ENDS[platform], _entry(platform, device, name)
        if (stored := cache.read(entry)) is not None:
            return Agreement.of(*json.loads(stored))
        size = _TRUSTED_SIZE if back_end.trusted else _UNTRUSTED_SIZE
        agreement = self.compare(device, size, TOLERANCE, self.play)
        if back_end.machine(device) is not None:
            cache.write(entry, json.dumps([*agreement, agreement.wrong]).encode())
        return agreement


def _entry(platform: str, device: jax.Device, name: str) -> str:
    """Where the cache keeps the result of that kernel's trial."""
    machine = BACK_ENDS[platform].machine(device)
    identity = repr((name, machine, jax.__version__, jaxlib.__version__))
    return f"agreement-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
