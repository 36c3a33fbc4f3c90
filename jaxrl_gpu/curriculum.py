"""An environment's adjustable values during a run, and the function that moves them."""

import inspect
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxrl_gpu import mistakes
from jaxrl_gpu.envs.adjustable import Values, changed
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.trees import Metrics

Curriculum = Callable[[dict[str, jax.Array], jax.Array, Metrics], Values]
"""From `(values, progress, episodes)` to the values for the next update."""

_FEWEST_RECENT = 100


class Course(NamedTuple):
    """Where a curriculum stands.

    Attributes:
        episodes: The means of the recent ones' "return", "length" and metrics. 0 until one ends.
        count: How many episodes those stand for.
    """

    values: dict[str, jax.Array]
    episodes: Metrics
    count: jax.Array  # type: ignore[assignment]

    @classmethod
    def begin(cls, values: dict[str, jax.Array], metrics: Iterable[str]) -> Self:
        zero = jnp.zeros((), jnp.float32)
        return cls(values, dict.fromkeys([*metrics, "return", "length"], zero), zero)

    def noting(self, sums: Metrics, ended: jax.Array, num_envs: int) -> Self:
        """Takes in the `sums` of the episodes that have just `ended`.

        They displace older ones, so that the means are of about one for each environment. Fewer
        would mostly be those that fail early.
        """
        ended = ended.astype(jnp.float32)
        older = jnp.clip(max(num_envs, _FEWEST_RECENT) - ended, 0, self.count)
        weight = 1 / jnp.maximum(older + ended, 1)
        means = {k: mean + weight * (sums[k] - ended * mean) for k, mean in self.episodes.items()}
        return self._replace(episodes=means, count=older + ended)

    def following(self, curriculum: Curriculum, progress: jax.Array) -> Self:
        with mistakes.explained("The curriculum"):
            try:
                result = curriculum(dict(self.values), progress, dict(self.episodes))
            except KeyError as error:
                raise UsageError(
                    f"The curriculum reads {error}, which is not there{mistakes.raised_at(error)}. Its "
                    f"values are {', '.join(self.values)}, and its episodes have "
                    f"{', '.join(self.episodes)}."
                ) from error
        try:
            return self._replace(values=changed(self.values, result))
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
