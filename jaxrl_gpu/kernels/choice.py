"""Kernel or XLA: decided for each platform, when a program is first lowered for it."""

import contextlib
import dataclasses
import hashlib
import json
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import jax
import jaxlib

from jaxrl_gpu.kernels.backends import cache
from jaxrl_gpu.kernels.backends.base import own_code
from jaxrl_gpu.kernels.backends.platforms import BACK_ENDS, devices_of, platform_of
from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.verify.comparison import TOLERANCE, Agreement, Trial

if TYPE_CHECKING:
    from jaxrl_gpu.kernels.primitive import Program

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
        self._being_checked: set[str] = set()
        self._lock = threading.RLock()

    def refusal(self, platform: str) -> str | None:
        """Why they run through XLA there, or None. The first call compiles, checks and warns."""
        return None if platform in self._being_checked else self._verdict(platform)

    @contextlib.contextmanager
    def checking(self, device: jax.Device) -> Iterator[Future[bool]]:
        """Runs the first-use check in another thread, and lets the block compile around the kernel.

        The block must run none of that. Yields whether the check failed, and then discard it all.
        """
        platform, x64 = platform_of(device), jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def fails() -> bool:
            with jax.enable_x64(x64):
                return self._verdict(platform) is not None

        if not self._awaits_trial(platform):
            self._verdict(platform)
            settled = Future[bool]()
            settled.set_result(False)
            yield settled
            return
        self._being_checked.add(platform)
        pool = ThreadPoolExecutor(1)
        try:
            yield pool.submit(fails)
        finally:
            pool.shutdown(wait=False)
            self._being_checked.discard(platform)

    def _awaits_trial(self, platform: str) -> bool:
        if platform not in BACK_ENDS or self._everywhere or platform in self._causes:
            return False
        try:
            name = self._compile(platform)
            entries = [_entry(platform, device, name) for device in self._to_try_on(platform)]
        except Unsupported as error:
            self._causes[platform] = str(error)
            return False
        return any(cache.read(entry) is None for entry in entries)

    def _to_try_on(self, platform: str) -> list[jax.Device]:
        """One device of each kind. With none, the program is only being compiled for that platform."""
        devices = devices_of(platform) if self.doubted or not BACK_ENDS[platform].trusted else []
        return list({device.device_kind: device for device in reversed(devices)}.values())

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
        try:
            name = self._compile(platform)
            for device in self._to_try_on(platform):
                if not (agreement := self._first_use(platform, device, name)):
                    return f"its kernel {agreement}"
        except Unsupported as error:
            return str(error)
        return None

    def _first_use(self, platform: str, device: jax.Device, name: str) -> Agreement:
        """For the kernel of that name: from the cache, or from a trial."""
        back_end, entry = BACK_ENDS[platform], _entry(platform, device, name)
        if (stored := cache.read(entry)) is not None:
            return Agreement(**json.loads(stored))
        agreement = self.compare(device, back_end.trial_size, TOLERANCE, self.play)
        if back_end.machine(device) is not None:
            cache.write(entry, json.dumps(dataclasses.asdict(agreement)).encode())
        return agreement


def _entry(platform: str, device: jax.Device, name: str) -> str:
    """Where the cache keeps the result of that kernel's trial, as this release runs one."""
    machine = BACK_ENDS[platform].machine(device)
    identity = repr((name, machine, jax.__version__, jaxlib.__version__, own_code()))
    return f"agreement-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
