"""With or without a GRU. Both have the same methods, so an agent need not ask which it has."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.networks import Network
from jaxrl_gpu.support.trees import (
    Action,
    Carry,
    Key,
    Obs,
    Params,
    Tree,
    merge_leading,
    swap_leading,
)


class Seen(NamedTuple):
    """What an actor decides by. A `Batch` has the same three."""

    obs: Obs
    carry: Carry = None
    mask: Tree | None = None


_UNUSED = cast(Array, None)


class Batch(NamedTuple):
    """Steps of a rollout, as an on-policy loss reads them. What an agent does not use is None.

    Attributes:
        obs: Normalised.
        log_prob: Of the action, under the policy that took it.
        advantage: Standardised over the rollout.
        target: What the critic should say, in its own units.
        value: What it said before this update, likewise.
        carry: What the networks read beside `obs`.
        mask: The observation's `action_mask`, as it was before normalising.
    """

    obs: Obs
    action: Action
    valid: Array
    done: Array
    log_prob: Array = _UNUSED
    advantage: Array = _UNUSED
    target: Array = _UNUSED
    value: Array = _UNUSED
    carry: Carry = None
    mask: Tree | None = None


class Feedforward:
    """No carry. Steps are shuffled one by one."""

    def init(self, key: Key, obs: Obs) -> Params:
        return {}

    def step(self, params: Params, carry: Carry, obs: Obs) -> Carry:
        """The carry after one more observation."""
        return None

    def unroll(self, params: Params, carry: Carry, obs: Obs, done: Array) -> Carry:
        """The carry after each step of `[time, env]` sequences."""
        return None

    def to_rows(self, steps: Batch) -> Batch:
        """`[time, env]` steps as the rows that minibatches draw."""
        return merge_leading(steps)

    def to_steps(self, params: Params, rows: Batch, carry: Carry) -> Batch:
        """Rows that began at `carry` as single steps, each with its own carry."""
        return rows


class GRU(nn.Module):
    """A GRU over an embedding of the observations. `embed` ends in the GRU's own size."""

    embed: Network
    size: int

    @nn.compact
    def __call__(self, carry: Array, obs: Obs, done: Array | None = None) -> Array:
        """The state after `obs`, or with `done`, after each of `obs[time, env]`."""
        cell = nn.GRUCell(self.size, name="gru")
        if done is None:
            return cell(carry, self.embed(obs))[0]

        def step(cell: nn.Module, carry: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            embedded, ended = row
            carry, _ = cell(carry, embedded)
            return jnp.where(ended[:, None], 0, carry), carry

        inputs = self.embed(merge_leading(obs)).reshape(*done.shape, self.size)
        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return scan(cell, carry, (inputs, done))[1]


@dataclass(frozen=True)
class Recurrent(Feedforward):
    """A row is one environment's whole sequence, so that gradients go back through the rollout."""

    gru: GRU

    def init(self, key: Key, obs: Obs) -> Params:
        return {"gru": self.gru.init(key, jnp.zeros((1, self.gru.size), jnp.float32), obs)}

    def step(self, params: Params, carry: Carry, obs: Obs) -> Carry:
        return cast(Array, self.gru.apply(params["gru"], carry, obs))

    def unroll(self, params: Params, carry: Carry, obs: Obs, done: Array) -> Carry:
        return cast(Array, self.gru.apply(params["gru"], carry, obs, done))

    def to_rows(self, steps: Batch) -> Batch:
        return swap_leading(steps)

    def to_steps(self, params: Params, rows: Batch, carry: Carry) -> Batch:
        steps = swap_leading(rows)
        carries = self.unroll(params, carry, steps.obs, steps.done)
        return merge_leading(steps._replace(carry=carries))
