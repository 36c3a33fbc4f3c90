"""A run from its launch to its end: it takes the directory, compiles, restores and trains."""

import contextlib
from typing import NamedTuple

import jax

from jaxrl_gpu.config import Config
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.core.population import Member, MetricsRow
from jaxrl_gpu.engines import devices
from jaxrl_gpu.errors import NotFinite, UsageError
from jaxrl_gpu.storage import loading
from jaxrl_gpu.storage.checkpoints import snapshot
from jaxrl_gpu.storage.checkpoints.store import Checkpoint, Checkpoints
from jaxrl_gpu.storage.directory import RunDirectory
from jaxrl_gpu.storage.record import trust
from jaxrl_gpu.training.loggers import Log
from jaxrl_gpu.training.progress import Monitor
from jaxrl_gpu.training.resolve import Launch
from jaxrl_gpu.training.session import Callback, Session


class Ending(NamedTuple):
    """Where a run finished or was stopped.

    Attributes:
        policies: None for a member that failed.
        standing: The rows to rank the members by.
    """

    members: list[Member]
    policies: list[Policy | None]
    history: list[MetricsRow]
    standing: list[MetricsRow]
    step: int
    stepping: str


def train(run: Launch, started: float, callback: Callback | None, monitor: Monitor) -> Ending:
    """`started` is the reading of `time.monotonic` from which seconds count."""
    engine, config, directory = run.engine, run.engine.config, run.directory
    own = directory if devices.is_leader() else None
    with contextlib.ExitStack() as stack:
        stack.callback(engine.close)
        stack.enter_context(engine.budget.explaining())
        checkpoints = Checkpoints(directory.path, config.keep_checkpoints) if directory else None
        with devices.failing_together():
            if own and run.before:  # what it holds must not change while it is read
                stack.enter_context(own.locked())
        checkpoint = _newest(checkpoints) if checkpoints and run.before else None
        step, weights = _first_step(config, checkpoint), None

        with devices.failing_together():
            if config.init_from is not None and checkpoint is None:
                weights = loading.weights_for(config, engine.spec)
            if own and not run.before:
                stack.enter_context(own.locked())
                own.check_fresh()
                _write_settings(run, own)

        monitor.stage("Compiling the environment's kernel")
        state, totals = engine.start(step, monitor.stage), engine.no_totals()
        if checkpoint is not None and run.before is not None:
            monitor.stage("Restoring the checkpoint")
            budget = run.before.spec.num_updates * config.num_envs * config.agent.rollout_length
            state, totals = snapshot.restore(
                checkpoint,
                state,
                totals,
                episodes=engine.restorable,
                curriculum_state=config.curriculum is not None,
                progress=min(step / budget, 1),
            )
            started -= checkpoint.progress.seconds
        elif weights is not None:
            state = engine.transfer(state, weights)

        log, stepping = stack.enter_context(Log(monitor)), engine.stepping
        with devices.failing_together():
            if own and checkpoints:  # only now is it certain that a resumed run can go on
                checkpoints.clear_after(step)
                log.write_to(own, step, config, run.settings)
                run.settings.note_stepping(stepping)
                _write_settings(run, own)

        session = Session(engine, state, totals, step, checkpoints, started, log, callback)
        del state  # the session owns it now
        monitor.begin(config, stepping, session.step, session.total)
        try:
            session.run()
        except NotFinite:  # a report must not take the run for one that is merely behind
            if own:
                run.settings.note_failure(session.step)
                _write_settings(run, own)
            raise
        rows = log.history, session.standing()
        return Ending(engine.members, session.policies(), *rows, session.step, stepping)


def _write_settings(run: Launch, directory: RunDirectory) -> None:
    directory.write_record(run.settings)
    if run.is_own:
        trust.note_as_own(directory.path, run.settings.naming_code)


def _newest(checkpoints: Checkpoints) -> Checkpoint | None:
    """The leader chooses, and every other process checks that it too sees that one whole."""
    with devices.failing_together():
        found = checkpoints.newest() if devices.is_leader() else None
    name = devices.from_leader(found.path.name if found else "")
    with devices.failing_together():
        if name and not devices.is_leader():
            if int(name) not in checkpoints.steps():
                raise UsageError(
                    f"Process {jax.process_index()} does not see {checkpoints.path / name}. Put the "
                    "run directory on a file system that all machines share."
                )
            found = Checkpoint(checkpoints.path / name)
            found.verify()
    return found


def _first_step(config: Config, checkpoint: Checkpoint | None) -> int:
    step = checkpoint.progress.step if checkpoint else 0
    if config.total_steps <= step - config.num_envs * config.agent.rollout_length:
        raise UsageError(
            f"total_steps is {config.total_steps:,}, but the run has already taken {step:,} steps. "
            "It counts from the start of the run, so raise it."
        )
    return step
