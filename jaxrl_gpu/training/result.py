"""What `train` returns, and `load_run` reads again later."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl_gpu.agents import Agent
from jaxrl_gpu.core import population
from jaxrl_gpu.core.evaluation import task_for_policy
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.core.population import Member, MetricsRow, Rank
from jaxrl_gpu.envs.host.base import AnyTask
from jaxrl_gpu.envs.registry import make
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.report import curves
from jaxrl_gpu.report.video import Video
from jaxrl_gpu.storage import loading

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(frozen=True)
class TrainedMember:
    """One seed of one point of a sweep. Its `policy` is None if its weights went non-finite."""

    seed: int
    settings: dict[str, float]
    policy: Policy | None
    history: list[MetricsRow]

    @property
    def failed(self) -> bool:
        """Whether its weights went non-finite."""
        return self.policy is None


@dataclass(frozen=True, repr=False)
class Result:
    """A finished or stopped run.

    Attributes:
        policy: In a population, that of the member with the best last evaluation.
        history: The rows of `metrics.jsonl`, those from before a resume included.
        steps: The steps that each member really took.
        run_dir: None if the run was not saved.
        stepping: How the environments were stepped: as a kernel or through XLA, and why.
        members: One for each seed of each point of the sweep.
        ranking: The points of the sweep, best first.
    """

    policy: Policy
    history: list[MetricsRow]
    steps: int
    run_dir: Path | None
    stepping: str
    members: list[TrainedMember]
    ranking: list[Rank]
    _task: AnyTask | None = field(default=None, compare=False)
    _trust: bool = field(default=True, compare=False)

    def __repr__(self) -> str:
        about = f"{self.policy}, {self.steps:,} steps, {self.stepping}"
        return f"Result({about}, run_dir={self.run_dir})"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_task": None}  # compiled code cannot be pickled

    def table(self) -> DataFrame:
        """The history, with a column for the seed and for each swept setting.

        A metric that a row lacks, such as `eval/return` between two evaluations, is NaN.
        """
        import pandas

        records = []
        for row in self.history:
            member = self.members[row.get("member", 0)]
            # A swept value named like a metric, such as an agent's `step`, must not hide it.
            swept = {f"agent.{k}" if k in row else k: v for k, v in member.settings.items()}
            records.append({"seed": member.seed} | swept | row)
        return pandas.DataFrame(records, columns=None if records else ["seed", "step"])

    def plot(
        self,
        metric: str | None = None,
        *,
        across: str = "step",
        ax: Axes | None = None,
        label: str = "",
    ) -> Figure:
        """A line for each point of the sweep: the interquartile mean over its seeds.

        The band around it is the 95% confidence interval.

        Args:
            metric: Any in `history`. By default the evaluation return, or else the training return.
            across: "step" or "seconds".
            ax: Draw here, for example to compare several runs.
            label: Names this run in the legend.
        """
        from jaxrl_gpu.report import figures

        logged = population.metrics_in(self.history)
        metric = metric or next((name for name in curves.RETURNS if name in logged), None)
        if metric is None:
            raise UsageError("There is no return to plot, since no episode has ended yet.")
        metric, across = choose("metric", metric, logged), choose("axis", across, curves.ACROSS)
        members = [Member(member.seed, member.settings) for member in self.members]
        lines = curves.lines_of(members, self.history)
        lines = [a._replace(label=", ".join(filter(None, (label, a.label)))) for a in lines]
        drawn = curves.curves_of(lines, metric, across, curves.interval)
        return figures.plot(drawn, metric, across, ax)

    def video(
        self,
        seconds: float | None = 8.0,
        *,
        member: int | None = None,
        env: object = None,
        seed: int = 0,
    ) -> Video:
        """The deterministic policy in motion. It plays in a notebook, and `save(path)` writes it.

        Args:
            seconds: How long to play. None: one episode.
            member: The index of a member of a population. By default the best.
            env: Anything that `make` takes. By default, where the run evaluates.
            seed: The random seed of the episode.
        """
        policy = self.policy
        if member is not None:
            failed = [k for k, each in enumerate(self.members) if each.failed]
            number = population.checked_member(member, len(self.members), failed)
            policy = self.members[number].policy or policy
        task = self._own_task() if env is None else task_for_policy(policy.spec, make(env))
        return Video(policy, task, seconds, fps=25, seed=seed)

    def _own_task(self) -> AnyTask:
        if self._task is not None:
            return self._task
        if self.run_dir is None:
            raise UsageError("A copy of a result has no environment. Pass one as env.")
        return loading.load_task(self.run_dir, self._trust)


def load_run(
    run_dir: str | os.PathLike[str], *, trust: bool = False, agent: Agent | None = None
) -> Result:
    """What `train` returned for a run, of this release or an earlier one. It builds no environment.

    The run may still be training, or have been killed. Then the policies, `steps` and `ranking` are
    those of its newest checkpoint, while `history` has every row.

    Args:
        run_dir: The run, or the folder of one of its checkpoints.
        trust: Import the run's own agent, and for `video` its environment, which runs their code.
        agent: The run's agent, in place of a recorded class that cannot be imported.
    """
    directory, _ = loading.locate(run_dir)
    directory.read_run_record()
    loaded = loading.load_members(run_dir, "newest", trust, agent)
    record, progress, history = loaded.record, loaded.progress, directory.rows.read()
    policies = {k: loaded.policy(k) for k in range(len(record.members)) if k not in progress.failed}
    standing = [row for row in history if row["step"] <= progress.step]
    return Result(
        policy=policies[progress.best_member],
        history=history,
        steps=progress.step,
        run_dir=directory.path,
        stepping=record.stepping,
        members=trained_members(record.members, policies, history),
        ranking=population.ranking(record.members, standing),
        _trust=trust,
    )


def trained_members(
    members: Sequence[Member], policies: Mapping[int, Policy], rows: Sequence[MetricsRow]
) -> list[TrainedMember]:
    histories = population.histories(rows, len(members))
    return [
        TrainedMember(member.seed, member.settings, policies.get(k), histories[k])
        for k, member in enumerate(members)
    ]
