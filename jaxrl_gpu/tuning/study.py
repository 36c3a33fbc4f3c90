"""Optuna's part: it proposes trials, says which to stop, and keeps them all in one file."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxrl_gpu.envs.loading import needs
from jaxrl_gpu.tuning.bench import LEGS
from jaxrl_gpu.tuning.space import Dimension, Range, Settings

with needs("tune"):
    import optuna
    import sqlalchemy
    from optuna.trial import TrialState


class Trial(NamedTuple):
    """One that is going on."""

    handle: optuna.Trial
    settings: Settings


class Ended(NamedTuple):
    """`scores` has one for each leg that it ran. It is `finished` if that was all of them."""

    number: int
    settings: Settings
    scores: list[float]
    finished: bool
    note: str

    @property
    def state(self) -> str:
        return "finished" if self.finished else "failed" if self.note else "stopped"


def pruner(prune: bool) -> optuna.pruners.BasePruner:
    """After a quarter and after half of the budget, only the better half of the trials go on."""
    if not prune:
        return optuna.pruners.NopPruner()
    return optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2)


class Study:
    """Opening it queues again the trials that were going on when its process ended."""

    def __init__(self, file: Path, space: Sequence[Dimension], seed: int, prune: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        url = sqlalchemy.URL.create("sqlite", database=str(file)).render_as_string()
        self._space = space
        self._study = optuna.create_study(
            storage=url,
            study_name="tune",
            direction="maximize",
            pruner=pruner(prune),
            load_if_exists=True,
        )
        # With the seed alone, a study that continues would draw its first trials again.
        seed = (seed + 1_000_003 * len(self._study.trials)) % 2**32
        with warnings.catch_warnings(action="ignore"):  # that an option is experimental
            # A constant liar keeps the trials that train together from being alike.
            self._study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            self._study.enqueue_trial(trial.params)
            self._study.tell(trial.number, state=TrialState.FAIL)

    def ask(self, fixed: Trial | None) -> Trial | None:
        """A trial with the untraced settings of `fixed`. None if a queued one with others is next."""
        shared = self._untried() if fixed is None else self._untraced(fixed)
        queued = self._study.get_trials(deepcopy=False, states=[TrialState.WAITING])
        if not queued and shared:
            self._study.enqueue_trial(shared)
        elif (
            queued
            and fixed
            and not shared.items() <= queued[0].system_attrs["fixed_params"].items()
        ):
            return None
        handle = self._study.ask()
        return Trial(handle, self._settings({d.name: _suggest(handle, d) for d in self._space}))

    def _untraced(self, trial: Trial) -> dict[str, object]:
        return {
            each.name: trial.handle.params[each.name] for each in self._space if not each.traced
        }

    def _untried(self) -> dict[str, object]:
        """Untraced choices are drawn too seldom to leave it to chance that each is tried."""
        tried = {item for trial in self._study.get_trials(False) for item in trial.params.items()}
        choices = [
            (name, word)
            for name, values, traced in self._space
            if not traced and not isinstance(values, Range)
            for word in reversed(values)
        ]
        return dict(choice for choice in choices if choice not in tried)

    def report(self, trial: Trial, leg: int, score: float) -> bool:
        """Takes its score after that many legs, and says whether it goes on."""
        if score == -math.inf:
            self.fail(trial, "The weights or the physics of a seed became NaN or infinite.")
            return False
        trial.handle.report(score, leg)
        if leg == LEGS:
            self._study.tell(trial.handle, score)
        elif trial.handle.should_prune():
            self._study.tell(trial.handle, state=TrialState.PRUNED)
        else:
            return True
        return False

    def fail(self, trial: Trial, why: str) -> None:
        """As pruned, since the sampler learns nothing from what Optuna calls failed."""
        trial.handle.set_user_attr("note", why)
        self._study.tell(trial.handle, state=TrialState.PRUNED)

    def ended(self) -> list[Ended]:
        trials = self._study.get_trials(False, states=[TrialState.COMPLETE, TrialState.PRUNED])
        return [
            Ended(
                number=trial.number,
                settings=self._settings(trial.params),
                scores=[score for _, score in sorted(trial.intermediate_values.items())],
                finished=trial.state == TrialState.COMPLETE,
                note=trial.user_attrs.get("note", ""),
            )
            for trial in trials
        ]

    def _settings(self, params: dict[str, object]) -> Settings:
        """Optuna knows a choice by its word."""
        return {
            name: params[name] if isinstance(values, Range) else values[str(params[name])]
            for name, values, _ in self._space
        }


def _suggest(handle: optuna.Trial, dimension: Dimension) -> object:
    name, values, _ = dimension
    if not isinstance(values, Range):
        return handle.suggest_categorical(name, list(values))
    if values.whole:
        return handle.suggest_int(name, int(values.low), int(values.high), log=values.log)
    return handle.suggest_float(name, values.low, values.high, log=values.log)
