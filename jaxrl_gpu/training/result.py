"""What `train` returns."""

from dataclasses import dataclass
from pathlib import Path

from jaxrl_gpu import population
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.population import Row
from jaxrl_gpu.training.session import Session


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
    def failed(self) -> bool:
        return self.policy is None

    diverged = failed  # another name for it


@dataclass(frozen=True, repr=False)
class Result:
    """A finished or stopped run.

    Attributes:
        policy: In a population, that of the member with the best last evaluation.
        history: The rows of `metrics.jsonl`, those from before a resume included.
        steps: The steps that each member really took.
        stepping: How the environments were stepped: as a kernel or through XLA, and why.
        members: One for each seed of each point of the sweep.
        ranking: The points of the sweep, best first.
    """

    policy: Policy
    history: list[Row]
    steps: int
    run_dir: Path | None
    stepping: str
    members: list[Trained]
    ranking: list[population.Rank]

    path = property(lambda self: self.stepping, doc="Another name for `stepping`.")

    def __repr__(self) -> str:
        about = f"{self.policy}, {self.steps:,} steps, {self.stepping}"
        return f"Result({about}, run_dir={self.run_dir})"


def result_of(session: Session, stepping: str, run_dir: Path | None) -> Result:
    engine, rows = session.engine, session.log.history
    members = []
    for k, member in enumerate(engine.members):
        policy = None if k in session.failed else engine.policy(session.state, k)
        history = [row for row in rows if row.get("member", 0) == k]
        members.append(Trained(member.seed, member.settings, policy, history))
    policy = members[session.best_member()].policy
    assert policy is not None
    ranking = population.ranking(engine.members, session.standing())
    return Result(policy, rows, session.step, run_dir, stepping, members, ranking)
