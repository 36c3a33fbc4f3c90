"""The search: a study's trials take their turns on benches."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxrl_gpu.config import Config, checked
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.loop import check_settings
from jaxrl_gpu.population import OF_ENV
from jaxrl_gpu.tuning.bench import Bench, InTurn, Population, engine_of, in_whole_legs
from jaxrl_gpu.tuning.space import Dimension, Settings, applied
from jaxrl_gpu.tuning.study import Study, Trial

_FEWEST_DRAWS = 6
"""Sizes and choices are drawn so often in a study, or twice for each choice if that is more."""


@dataclass
class Search:
    """Making one checks its settings, and compiles and writes nothing.

    Attributes:
        config: What the trials change. Its seeds are those of every trial.
        together: The most trials in one population.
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
        with contextlib.closing(
            engine_of(applied(self.config, floats).replace(num_seeds=1))
        ) as engine:
            self.config = self.config.replace(num_envs=engine.config.num_envs)
            self.in_one_program = engine.in_one_program
            for each in self.space:
                for value in each.extremes:
                    config = checked(applied(engine.config, {each.name: value}))
                    check_settings(config.agent)
                    if each.traced:  # whether a size fits may depend on the others that are drawn
                        config.agent.check(engine.spec)

    def run(self, study: Study, trials: int, show: Callable[[], None]) -> None:
        """Until the study has that many ended trials. `show` is called whenever some may have ended."""
        untraced = [len(each.extremes) for each in self.space if not each.traced]
        per_bench = max(trials // max(_FEWEST_DRAWS, 2 * max(untraced)), 1) if untraced else trials
        while (left := trials - len(study.ended())) > 0:
            first = study.ask(None)
            assert first is not None
            count = min(left, per_bench)
            if not self.in_one_program or not self._floats(first):
                count = 1
            try:
                bench = self._bench(first, min(self.together, count))
            except UsageError as error:  # sizes that do not go together
                study.fail(first, str(error))
                show()
                continue
            with contextlib.closing(bench):
                self._take_turns(study, bench, first, count, show)

    def config_of(self, settings: Settings) -> Config:
        return in_whole_legs(applied(self.config, settings))

    def _floats(self, trial: Trial) -> Settings:
        return {each.name: trial.settings[each.name] for each in self.space if each.traced}

    def _bench(self, first: Trial, seats: int) -> Bench:
        """With that trial in its first seat."""
        floats = self._floats(first)
        config = self.config_of({k: v for k, v in first.settings.items() if k not in floats})
        bench = Population(config, floats, seats) if self.in_one_program else InTurn(config)
        bench.seat({0: floats})
        return bench

    def _take_turns(
        self, study: Study, bench: Bench, first: Trial, count: int, show: Callable[[], None]
    ) -> None:
        """Runs `count` trials that share the sizes and choices of the `first`."""
        seated, legs, left = {0: first}, [0] * bench.seats, count - 1
        while True:
            arriving = {}
            for seat in range(bench.seats):
                if seat not in seated and left and (trial := study.ask(first)):
                    seated[seat], legs[seat], left = trial, 0, left - 1
                    arriving[seat] = self._floats(trial)
            if not seated:
                return
            if arriving:
                bench.seat(arriving)
            found = bench.run_leg()
            # The best first: the pruner judges each against those that it has heard of so far.
            for seat in sorted(seated, key=lambda seat: -found[seat]):
                legs[seat] += 1
                if not study.report(seated[seat], legs[seat], found[seat]):
                    del seated[seat]
            show()
