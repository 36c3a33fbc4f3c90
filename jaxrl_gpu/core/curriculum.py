"""An environment's adjustable values during a run, and the curriculum that changes them."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import partial_eval

from jaxrl_gpu.envs.adjustable import Values, changed
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.support import diagnostics
from jaxrl_gpu.support.trees import Metrics

Curriculum = Callable[[dict[str, jax.Array], jax.Array, Metrics], Values]
"""A function from `(values, progress, episodes)` to the values for the next update."""


class CurriculumState(NamedTuple):
    """The state of a curriculum."""

    values: dict[str, jax.Array]
    progress: jax.Array
    """The largest fraction of the budget so far, so that extending the run does not lower it."""
    at_level: jax.Array
    """How many episodes have ended since a level last moved, up to one per environment."""

    @classmethod
    def init(cls, values: dict[str, jax.Array]) -> Self:
        return cls(values, progress=jnp.zeros((), jnp.float32), at_level=jnp.zeros((), jnp.float32))

    def update(
        self,
        curriculum: Curriculum,
        progress: jax.Array,
        sums: Metrics,
        count: jax.Array,
        num_envs: int,
    ) -> Self:
        """One call of `curriculum`, on the `count` episodes that have ended since the last.

        Without an episode there is no mean, so the values that it computes from one stay as they
        are. That holds for a rule of any form, also one that would take NaN for a failure.

        A level also waits until `num_envs` episodes have ended since the last move. The first to
        end were mostly played at the level before, and short ones come before long ones.

        Args:
            sums: The sums of those episodes' "return", "length" and metrics.
        """
        if "count" in sums:
            raise UsageError(
                "A curriculum reads the number of episodes as 'count', and the environment has a "
                "metric of that name. Rename the metric."
            )
        progress = jnp.maximum(self.progress, progress.astype(jnp.float32))
        count = count.astype(jnp.float32)
        at_level = jnp.minimum(self.at_level + count, num_envs)
        episodes = {name: total / count for name, total in sums.items()} | {"count": count}
        proposed, inputs = _call(curriculum, self.values, progress, episodes)

        values, moved = dict(proposed), jnp.zeros((), bool)
        for name, before in self.values.items():
            if inputs[name].means:
                values[name] = jnp.where(count > 0, values[name], before)
            if inputs[name].is_level:
                values[name] = jnp.where(at_level >= num_envs, values[name], before)
                moved |= (values[name] != before).any()
        return type(self)(values, progress, at_level=jnp.where(moved, 0, at_level))


class _Inputs(NamedTuple):
    """What a curriculum computes one value from."""

    itself: bool
    means: bool
    count_of_episodes: bool

    @property
    def is_level(self) -> bool:
        """A level steps by the means however few episodes ended, as in `level + (return > bar)`."""
        return self.itself and self.means and not self.count_of_episodes


def _call(
    curriculum: Curriculum, values: dict[str, jax.Array], progress: jax.Array, episodes: Metrics
) -> tuple[dict[str, jax.Array], dict[str, _Inputs]]:
    """The values that `curriculum` proposes, and the inputs of each."""
    rule = functools.partial(_checked_values, curriculum)
    args, structure = jax.tree.flatten((values, progress, episodes))
    traced = jax.make_jaxpr(rule)(values, progress, episodes)
    names, inputs = sorted(values), {}  # in the order in which JAX flattens a dict
    for name in names:
        _, is_read = partial_eval.dce_jaxpr(traced.jaxpr, [each == name for each in names])
        read_values, _, read_episodes = jax.tree.unflatten(structure, is_read)
        reads_count = read_episodes.pop("count")
        inputs[name] = _Inputs(read_values[name], any(read_episodes.values()), reads_count)
    return dict(zip(names, jaxpr_as_fun(traced)(*args), strict=True)), inputs


def _checked_values(
    curriculum: Curriculum, values: dict[str, jax.Array], progress: jax.Array, episodes: Metrics
) -> dict[str, jax.Array]:
    with diagnostics.explained("The curriculum"):
        try:
            result = curriculum(dict(values), progress, dict(episodes))
        except KeyError as error:
            raise UsageError(
                f"The curriculum reads {error}, which is not there{diagnostics.raised_at(error)}. Its "
                f"values are {', '.join(values)}, and its episodes have {', '.join(episodes)}."
            ) from error
    try:
        return changed(values, result)
    except UsageError as error:
        place, name = diagnostics.defined_at(curriculum), next(iter(values))
        raise UsageError(
            f"The curriculum's result does not fit{place}. {error} Write for example "
            f"return values | {{{name!r}: new}}."
        ) from None


def check_curriculum(curriculum: Curriculum, state: CurriculumState | None) -> CurriculumState:
    """Checks the function's signature, and that the environment has values to adjust."""
    try:
        inspect.signature(curriculum).bind("values", "progress", "episodes")
    except TypeError:
        given = diagnostics.defined_at(curriculum) or f", not {curriculum!r}"
        raise UsageError(
            f"curriculum must be a function of (values, progress, episodes){given}. Write it with "
            "those three arguments, and pass it without calling it."
        ) from None
    if state is None:
        raise UsageError(
            "A curriculum changes an environment's adjustable values, and this one has none. Name "
            "its attributes in `adjustable`, or for Playground pass adjustable=(...) as an option."
        )
    return state
