"""Property-based tests that draw the same examples in every run."""

from hypothesis import HealthCheck, Phase, given, settings


def for_all(strategy, examples, check):
    """It does not shrink a failing example, since each try compiles a kernel."""
    seeded = settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    seeded(given(strategy)(lambda example: check(example)))()
