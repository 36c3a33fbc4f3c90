"""The search: a study's trials train, one batch after another."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxrl_gpu.config import Config, checked
from jaxrl_gpu.core.loop import check_settings
from jaxrl_gpu.core.population import OF_ENV
from jaxrl_gpu.errors import OutOfMemory, TooLarge, UsageError
from jaxrl_gpu.tuning.batch import LEGS, Batch, InTurn, Population, launched
from jaxrl_gpu.tuning.space import Dimension, Hyperparameters, Range, applied
from jaxrl_gpu.tuning.study import Study, Trial

_FEWEST_DRAWS = 6
"""Sizes and choices are drawn at least so often in a study, and twice for each choice."""
_MOST_UNEQUAL = 0.05
"""The share by which rounding to whole updates may move a trial's steps from the common budget."""


@dataclass
class Search:
    """Making one checks its settings, and compiles and writes nothing.

    Attributes:
        config: What the trials change. Its seeds are those of every trial.
        together: The most trials in one batch.
    """

    config: Config
    space: Sequence[Dimension]
    together: int

    def __post_init__(self) -> None:
        for name, values in self.config.sweep.items():
            # One value of the environment's is how an earlier study's winner holds it.
            if len(values) > 1 or not name.lower().startswith(OF_ENV):
                raise UsageError(f"A study takes the place of a sweep. Search {name}, or set it.")
        floats = {each.name: each.extremes[0] for each in self.space if each.traced}
        run = launched(applied(self.config, floats).replace(num_seeds=1))
        with contextlib.closing(run.engine) as engine:
            self.config = self.config.replace(num_envs=engine.config.num_envs)
            self.in_one_program, self.settings = engine.in_one_program, run.settings
            for each in self.space:
                for value in each.extremes:
                    config = checked(applied(engine.config, {each.name: value}))
                    check_settings(config.agent)
                    if each.traced:  # whether a size fits may depend on the others that are drawn
                        config.agent.check(engine.spec)
        self._budget = self._common_budget()
        self._batch: Batch | None = None
        self._compiled_for: object = None

    def config_of(self, settings: Hyperparameters) -> Config:
        """With the nearest budget to the common one at which every leg has as many updates."""
        config = applied(self.config, settings)
        unit = _unit(config)
        return config.replace(total_steps=max(round(self._budget / unit), 1) * unit)

    def _common_budget(self) -> int:
        """A trial with larger updates must not win by the steps that rounding up would give it."""
        sizes, units = self._sizes, self._units()
        budget = math.ceil(self.config.total_steps / max(units)) * max(units)
        errors = [abs(round(budget / unit) * unit - budget) for unit in units]
        if any(isinstance(each.values, Range) for each in sizes):
            errors.append(max(units) // 2)
        if max(errors) > _MOST_UNEQUAL * budget:
            raise UsageError(
                f"total_steps is too small to give every {' and '.join(d.name for d in sizes)} the "
                f"same budget. Raise it to {round(max(units) / 2 / _MOST_UNEQUAL):,}, or search "
                "among powers of two."
            )
        return budget

    def check_older_budgets(self) -> None:
        """For a study of format 2, which rounded each trial's budget up by its own update's size."""
        least = min(math.ceil(self.config.total_steps / unit) * unit for unit in self._units())
        if least < (1 - _MOST_UNEQUAL) * self._budget:
            raise UsageError(
                f"This study gave its trials from {least:,} to {self._budget:,} steps, by their "
                "sizes, so they cannot be ranked. Start a new study, which gives all one budget."
            )

    @property
    def _sizes(self) -> list[Dimension]:
        """Those that decide the steps of an update."""
        return [each for each in self.space if each.name in ("num_envs", "rollout_length")]

    def _units(self) -> list[int]:
        """The `_unit` of the untuned config, and of each combination of the sizes' extremes."""
        extremes = ([(each.name, value) for value in each.extremes] for each in self._sizes)
        corners = [(), *itertools.product(*extremes)]
        return [_unit(applied(self.config, dict(corner))) for corner in corners]

    def run(
        self, study: Study, trials: int, show: Callable[[], None], stage: Callable[[str], None]
    ) -> None:
        """Until the study has that many ended trials, or has tried every setting.

        Args:
            show: Is called whenever some may have ended.
            stage: Is told when the batches have to shrink.
        """
        most = min(self.together, self._most_alike(trials))
        try:
            while batch := study.ask(min(most, trials - len(study.ended()))):
                try:
                    self._train(study, batch, show)
                except (UsageError, OutOfMemory) as error:
                    self._close()
                    if isinstance(error, TooLarge | OutOfMemory) and len(batch) > 1:
                        most = len(batch) // 2
                        stage(
                            f"{len(batch)} trials do not fit in memory together, so trying {most}"
                        )
                    else:  # sizes that do not go together
                        study.fail(batch[0], str(error))
                        show()
                    study.requeue()
        finally:
            self._close()

    def _most_alike(self, trials: int) -> int:
        """The most trials that may share one draw of the sizes and choices."""
        if not self.in_one_program or not any(each.traced for each in self.space):
            return 1
        untraced = [len(each.extremes) for each in self.space if not each.traced]
        return max(trials // max(_FEWEST_DRAWS, 2 * max(untraced)), 1) if untraced else trials

    def _train(self, study: Study, trials: list[Trial], show: Callable[[], None]) -> None:
        """Until each has finished or was stopped."""
        batch, going = self._started(trials), dict(enumerate(trials))
        for leg in range(1, LEGS + 1):
            scores = batch.run_leg()
            # The best first: the pruner judges each against those that it has heard of so far.
            for k in sorted(going, key=lambda k: -scores[k]):
                if not study.report(going[k], leg, scores[k]):
                    del going[k]
            show()
            if not going:
                return

    def _started(self, trials: list[Trial]) -> Batch:
        """The last batch's program serves again if only floats have changed."""
        traced = [each.name for each in self.space if each.traced]
        floats = [{name: trial.settings[name] for name in traced} for trial in trials]
        shared = {name: value for name, value in trials[0].settings.items() if name not in traced}
        if self._batch is None or self._compiled_for != (shared, len(trials)):
            self._close()
            config = self.config_of(shared)
            self._batch = Population(config, floats) if self.in_one_program else InTurn(config)
            self._compiled_for = shared, len(trials)
        self._batch.start(floats)
        return self._batch

    def _close(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            batch.close()


def _unit(config: Config) -> int:
    """The steps of one update in every leg."""
    return LEGS * config.num_envs * config.agent.rollout_length
