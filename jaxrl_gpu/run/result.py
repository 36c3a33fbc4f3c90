"""What `train` returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from jaxrl_gpu.policy import Policy
from jaxrl_gpu.run import population
from jaxrl_gpu.run.directory import Row
from jaxrl_gpu.run.session import Session


@dataclass(frozen=True)
class Trained:
    """One member of a run.

    Attributes:
        settings: Its swept values.
        policy: None if its weights went non-finite.
    """

    seed: int
    settings: dict[str, float]
    policy: Policy | None
    history: list[Row]

    @property
    def diverged(self) -> bool:
        return self.policy is None


@dataclass(frozen=True, repr=False)
class Result:
    """A finished or stopped run.

    Attributes:
        policy: In a population, that of the member with the best last evaluation.
        history: The rows of `metrics.jsonl`, those from before a resume included.
        steps: The steps that each member really took.
        path: How the environments were stepped: as a kernel or through XLA, and why.
        members: One for each seed of each point of the sweep.
        ranking: The points of the sweep, best first.
    """

    policy: Policy
    history: list[Row]
    steps: int
    run_dir: Path | None
    path: str
    members: list[Trained]
    ranking: list[population.Rank]

    def __repr__(self) -> str:
        return f"Result({self.policy}, {self.steps:,} steps, {self.path}, run_dir={self.run_dir})"


def result_of(session: Session, path: str, run_dir: Path | None) -> Result:
    engine, rows = session.engine, session.log.history
    members = [
        Trained(
            *member,
            None if k in session.diverged else engine.policy(session.state, k),
            [row for row in rows if row.get("member", 0) == k],
        )
        for k, member in enumerate(engine.members)
    ]
    policy = members[session.best_member()].policy
    assert policy is not None
    ranking = population.ranking(engine.members, rows)
    return Result(policy, rows, session.step, run_dir, path, members, ranking)
