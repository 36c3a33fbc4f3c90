"""An environment's adjustable values during a run, and the function that moves them."""

import inspect
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import partial_eval

from jaxrl_gpu import mistakes
from jaxrl_gpu.envs.adjustable import Values, changed
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.trees import Metrics

Curriculum = Callable[[dict[str, jax.Array], jax.Array, Metrics], Values]
"""From `(values, progress, episodes)` to the values for the next update."""


class Course(NamedTuple):
    """Where a curriculum stands. `progress` is kept so that extending the run does not lower it."""

    values: dict[str, jax.Array]
    progress: jax.Array

    def following(
        self, curriculum: Curriculum, progress: jax.Array, sums: Metrics, count: jax.Array
    ) -> Self:
        """One call of `curriculum`, on the `count` episodes that have ended since the last.

        Without an episode there is no mean, so the values that it computes from one stay as they
        are. That holds for a rule of any form, also one that would take NaN for a failure.

        Args:
            sums: Of those episodes' "return", "length" and metrics.
        """
        if "count" in sums:
            raise UsageError(
                "A curriculum reads the number of episodes as 'count', and the environment has a "
                "metric of that name. Rename the metric."
            )
        progress = jnp.maximum(self.progress, progress.astype(jnp.float32))
        count = count.astype(jnp.float32)
        means = {name: total / count for name, total in sums.items()}

        def rule(means: Metrics) -> dict[str, jax.Array]:
            return self._values_by(curriculum, progress, means | {"count": count})

        traced = jax.make_jaxpr(rule)(means)
        results = jaxpr_as_fun(traced)(*jax.tree.leaves(means))
        values = {}
        for k, name in enumerate(sorted(self.values)):
            _, read = partial_eval.dce_jaxpr(traced.jaxpr, [j == k for j in range(len(results))])
            waits = any(read) & (count == 0)
            values[name] = jnp.where(waits, self.values[name], results[k])
        return self._replace(values=values, progress=progress)

    def _values_by(
        self, curriculum: Curriculum, progress: jax.Array, episodes: Metrics
    ) -> dict[str, jax.Array]:
        with mistakes.explained("The curriculum"):
            try:
                result = curriculum(dict(self.values), progress, dict(episodes))
            except KeyError as error:
                raise UsageError(
                    f"The curriculum reads {error}, which is not there{mistakes.raised_at(error)}. Its "
                    f"values are {', '.join(self.values)}, and its episodes have "
                    f"{', '.join(episodes)}."
                ) from error
        try:
            return changed(self.values, result)
        except UsageError as error:
            place, name = mistakes.returned_at(curriculum), next(iter(self.values))
            raise UsageError(
                f"The curriculum's result does not fit{place}. {error} Write for example "
                f"return values | {{{name!r}: new}}."
            ) from None


def checked_course(curriculum: Curriculum, course: Course | None) -> Course:
    """`course`, if there is one and `curriculum` can be called on it."""
    try:
        inspect.signature(curriculum).bind("values", "progress", "episodes")
    except TypeError:
        given = mistakes.defined_at(curriculum) or f", not {curriculum!r}"
        raise UsageError(
            f"curriculum must be a function of (values, progress, episodes){given}. Write it with "
            "those three arguments, and pass it without calling it."
        ) from None
    if course is None:
        raise UsageError(
            "A curriculum changes an environment's adjustable values, and this one has none. Name "
            "its attributes in `adjustable`, or for Playground pass adjustable=(...) as an option."
        )
    return course
