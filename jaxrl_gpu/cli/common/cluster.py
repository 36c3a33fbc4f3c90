"""Joins a command's process to those on other machines, through `jax.distributed`."""

import contextlib
import dataclasses
import os
import re
import sys
import traceback
from collections.abc import Iterator

import jax

from jaxrl_gpu.engines import devices
from jaxrl_gpu.errors import TrainingError, UsageError, check_int

_BY_HAND = "--coordinator HOST:PORT --num-processes N --process-id I"
_SILENCE_SECONDS = 60  # a process that sends no heartbeat for this long ends the others


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The flags for multi-node training. They differ by process, so no run records them."""

    distributed: bool = False
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None

    def __post_init__(self) -> None:
        if (self.coordinator, self.num_processes, self.process_id) == (None, None, None):
            return
        _, _, port = (self.coordinator or "").rpartition(":")
        if self.num_processes is None or self.process_id is None or not port.isdecimal():
            raise UsageError(f"Give all of {_BY_HAND}.")
        if not 0 <= self.process_id < check_int("num_processes", self.num_processes):
            raise UsageError(f"--process-id must be from 0 to {self.num_processes - 1}.")


def slurm_gpus() -> list[int] | None:
    """This task's share of the GPUs that it sees. JAX alone would give each task just one."""
    given = os.environ.get
    visible, layout = given("CUDA_VISIBLE_DEVICES"), given("SLURM_STEP_TASKS_PER_NODE")
    if not (visible and layout) or given("JAX_LOCAL_DEVICE_IDS"):
        return None
    # "2(x3),1" stands for three nodes with two tasks each, and one node with one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
    tasks_by_node = [int(n) for n, nodes in runs for _ in range(int(nodes or 1))]
    tasks = tasks_by_node[int(given("SLURM_NODEID", 0))]
    gpus, task = list(range(len(visible.split(",")))), int(given("SLURM_LOCALID", 0))
    share = len(gpus) // tasks
    # Slurm may have hidden the other tasks' GPUs already. It writes "2" or "a100:2".
    own = given("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(len(gpus))
    return gpus if own or not share else gpus[task * share : (task + 1) * share]


@contextlib.contextmanager
def joined(cluster: Cluster, num_devices: int | None) -> Iterator[None]:
    """Starts JAX, as one process of the cluster if the flags describe one."""
    if not cluster.distributed and cluster.coordinator is None:
        devices.start(num_devices or 1)
        yield
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.num_processes,
            cluster.process_id,
            local_device_ids=slurm_gpus(),
            heartbeat_timeout_seconds=_SILENCE_SECONDS,
        )
    except ValueError as error:
        raise UsageError(
            f"No cluster was detected ({str(error).rstrip('.')}). Give each process {_BY_HAND}."
        ) from error
    # Asking JAX for the number of processes would fix the number of CPU devices.
    processes = jax._src.distributed.global_state.num_processes  # type: ignore[attr-defined]
    try:
        devices.start((num_devices or 1) // processes)
        yield
    except (UsageError, TrainingError) as error:
        _leave(str(error), 2 if isinstance(error, UsageError) else 1)
    except jax.errors.JaxRuntimeError as error:
        _leave(f"{error}\nIf another process failed first, see its error. Resume them all.", 1)
    except Exception:
        traceback.print_exc()
        _leave("This process failed as shown above.", 1)


def _leave(message: str, status: int) -> None:
    """An orderly exit would wait for processes that are dead, or that wait for this one."""
    print(f"Error: {message}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(status)
