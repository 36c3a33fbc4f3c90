"""`checkpoints/<step>/`: arrays through Orbax, and a manifest that vouches for every file.

A checkpoint has items, each a flat dict from name to array, so its layout depends on no class.
"""

from __future__ import annotations

import json
import os
import shutil
import time
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from jaxrl_gpu import devices
from jaxrl_gpu.errors import TrainingError, UsageError
from jaxrl_gpu.files import write_whole
from jaxrl_gpu.run.directory import FORMAT, check_format

Arrays = Mapping[str, Any]

_MANIFEST = "manifest.json"
_PIECE = 32 * 2**20
"""Large arrays are written in pieces of this many bytes, which bounds the writer's own memory."""


class Damaged(Exception):
    """A checkpoint's files are not what was written."""


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _seal(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Checkpoint:
    """One checkpoint on disk.

    Attributes:
        progress: What the run recorded beside the arrays.
        shapes: For each item, the `[shape, dtype]` of each array.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            check_format(manifest, path)
            if manifest.pop("checksum") != _seal(manifest):
                raise Damaged(f"{_MANIFEST} has changed")
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{_MANIFEST} cannot be read") from error
        self.progress, self.shapes = manifest["progress"], manifest["shapes"]
        self._files: dict[str, int] = manifest["files"]

    def verify(self, skip: Sequence[str] = ()) -> None:
        """Compares every file with its checksum, but for those of the items in `skip`."""
        for name, checksum in self._files.items():
            try:
                if Path(name).parts[1] not in skip and _checksum(self.path / name) != checksum:
                    raise Damaged(f"{name} has changed")
            except OSError as error:
                raise Damaged(f"{name} cannot be read") from error

    def read(self, item: str, shardings: Arrays) -> dict[str, Any]:
        """An item's arrays, each placed as `shardings` says (None: in NumPy), whoever saved it."""
        if not shardings:
            return {}
        args = {
            name: ocp.ArrayRestoreArgs(sharding=place) if place else ocp.RestoreArgs(np.ndarray)
            for name, place in shardings.items()
        }
        handler = ocp.PyTreeCheckpointHandler()
        restore = ocp.args.PyTreeRestore(restore_args=args)
        return handler.restore(ocp.utils.epath.Path(self.path / "arrays" / item), args=restore)


class Checkpoints:
    """The checkpoints of a run. Saves go on in the background, one at a time.

    Attributes:
        seconds: How long the last save took, from start to end.
    """

    def __init__(self, run_dir: Path, keep: int = 1) -> None:
        self.path, self._keep, self.seconds = run_dir / "checkpoints", keep, 0.0
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        """Newest first."""
        names = os.listdir(self.path) if self.path.is_dir() else []
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def _readable(self) -> Iterator[Checkpoint]:
        for step in self.steps():
            try:
                yield Checkpoint(self.path / str(step))
            except Damaged:
                continue

    def best(self) -> Checkpoint | None:
        """The one with the highest evaluation return."""
        scored = [c for c in self._readable() if c.progress["score"] is not None]
        return max(scored, key=lambda checkpoint: checkpoint.progress["score"], default=None)

    def newest(self, skip: Sequence[str] = ()) -> Checkpoint | None:
        """The newest whole one, with a warning for each that is passed over. None if none exists."""
        causes = []
        for step in self.steps():
            try:
                checkpoint = Checkpoint(self.path / str(step))
                checkpoint.verify(skip)
            except Damaged as error:
                causes.append(f"The checkpoint {self.path / str(step)} is damaged: {error}.")
                continue
            for cause in causes:
                warnings.warn(f"{cause} Using the one at step {step}.", stacklevel=2)
            return checkpoint
        if causes:
            raise UsageError(f"{causes[0]} No whole one is left. Restore one from a backup.")
        return None

    def clear_after(self, step: int) -> None:
        """Removes unfinished saves, and sets damaged checkpoints past `step` aside."""
        for partial in self.path.glob(".partial-*"):
            shutil.rmtree(partial)
        for later in (s for s in self.steps() if s > step):
            (self.path / str(later)).rename(self.path / f"{later}.damaged-{time.time_ns()}")

    def save(self, step: int, items: Mapping[str, Arrays], progress: dict[str, Any]) -> None:
        """Starts a save. The arrays may be donated as soon as this returns."""
        self.wait()
        started, partial = time.monotonic(), self.path / f".partial-{step}"
        shapes = {
            item: {name: [list(a.shape), str(a.dtype)] for name, a in arrays.items()}
            for item, arrays in items.items()
        }
        manifest = {"format": FORMAT, "progress": progress, "shapes": shapes}
        failure = None
        try:
            partial.mkdir(parents=True, exist_ok=True)
            writer = _start_writing(partial / "arrays", items)
        except Exception as error:
            failure = error

        def finish() -> None:
            try:
                if failure is not None:
                    raise failure
                writer.close()
                if not devices.is_leader():
                    return
                self._commit(partial, self.path / str(step), manifest)
            except Exception as error:
                shutil.rmtree(partial, ignore_errors=True)
                cause = str(error).split(" [source locations")[0]
                raise TrainingError(
                    f"The checkpoint at step {step} could not be saved in {self.path}: {cause}. "
                    "Earlier ones are whole. If the disk is full, make room and resume."
                ) from error
            self._prune()
            self.seconds = time.monotonic() - started

        pool = ThreadPoolExecutor(1)
        self._saving = pool.submit(finish)
        pool.shutdown(wait=False)

    def check(self) -> None:
        """Raises if a save has failed."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def _commit(self, partial: Path, final: Path, manifest: dict[str, Any]) -> None:
        files = [path for path in sorted(partial.rglob("*")) if path.is_file()]
        manifest["files"] = {
            path.relative_to(partial).as_posix(): _checksum(path) for path in files
        }
        write_whole(partial / _MANIFEST, json.dumps({**manifest, "checksum": _seal(manifest)}))
        # After a power cut, a checkpoint must not be ahead of its own files or of the metrics.
        for path in (*files, *self.path.parent.glob("metrics.jsonl")):
            _sync(path)
        partial.rename(final)
        _sync(self.path)

    def _prune(self) -> None:
        best = self.best()
        for step in self.steps()[self._keep :]:
            if best is None or best.path.name != str(step):
                # Renamed first, so that a crash leaves no half of a checkpoint under its name.
                doomed = (self.path / str(step)).rename(self.path / f".partial-old-{step}")
                shutil.rmtree(doomed, ignore_errors=True)


def _start_writing(path: Path, items: Mapping[str, Arrays]) -> Any:
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    args = {}
    for item, arrays in items.items():
        if arrays:
            handler = ocp.PyTreeCheckpointHandler(use_compression=False)
            registry.add(item, ocp.args.PyTreeSave, handler)
            pieces = {name: ocp.SaveArgs(chunk_byte_size=_PIECE) for name in arrays}
            args[item] = ocp.args.PyTreeSave(
                dict(arrays), save_args=pieces, ocdbt_target_data_file_size=4 * _PIECE
            )
    writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(handler_registry=registry))
    writer.save(path, args=ocp.args.Composite(**args))
    return writer
