"""FlashSAC (Kim et al., 2026): SAC in which a critic's errors have no room to grow.

Weights and features keep their norms, rewards are scaled to fit a fixed range of returns, and the
critics predict a distribution over that range.
"""

import math
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.agents import parts
from jaxrl_gpu.agents.base import Rollout, Spec
from jaxrl_gpu.agents.parts import OffPolicyState
from jaxrl_gpu.agents.parts.returns import ReturnScale, projected
from jaxrl_gpu.agents.parts.unit_network import UnitNetwork, to_unit_norms
from jaxrl_gpu.agents.sac import SAC, temperature
from jaxrl_gpu.errors import UsageError, check_float, check_int
from jaxrl_gpu.networks import Network
from jaxrl_gpu.replay import Replay, Sample
from jaxrl_gpu.support import trees
from jaxrl_gpu.support.trees import Carry, Key, Metrics, Obs, Params, Tree

_LOG_STD_LOW, _LOG_STD_HIGH = -10.0, 2.0
_LONGEST_HORIZON = 100
_HEADROOM = 2.0
"""A value at the very end of the range would be too low, since its distribution has only one side."""


class HeldNoise(NamedTuple):
    noise: Array
    steps_left: Array


class FlashMemory(NamedTuple):
    replay: Replay
    returns: Array
    """Each environment's discounted sum of the rewards of its episode so far."""


class FlashSAC(SAC):
    """FlashSAC, for bounded continuous actions, with networks sized for a laptop's CPU."""

    learning_rate: float = 1e-3
    """The optimiser's step size, at the start."""
    final_rate_fraction: float = 0.5
    """The share of the learning rate that it falls to, along a cosine."""
    tau: float = 0.01
    """How far the target networks move towards the learned ones in each update."""
    actor_every: int = 2
    """The actor learns in one of this many gradient steps."""
    initial_alpha: float = 0.01
    """The first temperature: the weight of entropy beside the scaled reward."""
    target_entropy: float = math.log(0.15 * math.sqrt(2 * math.pi * math.e))
    """Per dimension of the action. The default is that of a Gaussian with deviation 0.15."""
    center_entropy: bool = False
    """Unused: the temperature starts too low for the bonus to outweigh a goal."""
    hidden_sizes: tuple[int, ...] = (32,)
    """The actor's width."""
    critic_hidden_sizes: tuple[int, ...] | None = (64,)
    """A critic's width. None: as the actor's."""
    residual_blocks: int = 1
    """Blocks of two layers with BatchNorm, the first four times as wide as the network."""
    normalize_obs: bool = False
    """Standardise observations by their running statistics, before the networks' own BatchNorm."""
    num_bins: int = 101
    """The returns to which a critic gives a probability."""
    max_return: float = 5.0
    """They span ± this, and rewards are scaled so that the returns and the critics' targets fit."""
    longest_hold: int = 16
    """Exploration noise is held for n steps up to this many, with a chance in proportion to 1 / n²."""

    def critic_loss(
        self, params: Params, state: OffPolicyState, batch: Sample, key: Key
    ) -> tuple[Array, Metrics]:
        """The cross-entropy from r + γ·(Z(s', a') - α·log π(a'|s')), for the lower target critic Z."""
        spec, rows = state.spec, len(batch.valid)
        next_action, log_prob = self.sample(params, spec, batch.next_obs, key)
        # Both steps pass as one batch, so that BatchNorm treats Q and its target alike.
        now = batch.obs, batch.action.reshape(rows, -1), batch.valid
        after = batch.next_obs, next_action, batch.valid
        *inputs, valid = jax.tree.map(lambda *halves: jnp.concatenate(halves), now, after)
        critics = _by_the_batch(self.make_critic(), spec, valid)

        def both(weights: Tree) -> tuple[Array, Tree]:
            each = jax.vmap(lambda own: critics.apply(own, *inputs, mutable="statistics"))
            return each(_variables(weights, params["critics_statistics"]))

        next_chances = jax.nn.softmax(both(state.targets["critics"])[0][:, rows:])
        first, second = next_chances @ self._bins()
        lower = trees.where(first <= second, next_chances[0], next_chances[1])
        soft = self._bins() - (temperature(state) * log_prob)[:, None]
        returns = batch.reward[:, None] + batch.discount[:, None] * soft
        target = projected(returns, lower, self.max_return)

        logits, statistics = both(params["critics"])
        log_chances = jax.nn.log_softmax(logits[:, :rows])
        mean = spec.masked_mean(batch.valid)
        loss = mean(-(target * log_chances).sum(-1).mean(0))
        q = mean(jnp.minimum(first, second)) / self._reward_factor(state)
        metrics = {"critic_loss": loss, "q": q, "entropy": -mean(log_prob)}
        scale = self._scale_with_room(state, batch, lower)
        return loss, metrics | {
            "critics_statistics": statistics,
            "critics_return_statistics": scale,
        }

    def _scale_with_room(self, state: OffPolicyState, batch: Sample, next_chances: Array) -> Any:
        """The range of values grows by what it cuts off a target, summed over the horizon.

        A range that ended at the best return so far would hide every policy that is worth more.
        """
        returns = _HEADROOM * batch.reward[:, None] + batch.discount[:, None] * self._bins()
        cut_off = (next_chances * jnp.maximum(abs(returns) - self.max_return, 0)).sum(-1)
        lacking = cut_off / jnp.maximum(1 - batch.discount, 1 / _LONGEST_HORIZON)
        most = jnp.where(batch.valid, lacking, 0).max() / self._reward_factor(state)
        scale = cast(ReturnScale, state.params["critics_return_statistics"])
        return scale.widened(self.tau * most, state.spec.axis_name)

    def actor_loss(
        self, params: Params, state: OffPolicyState, batch: Sample, key: Key
    ) -> tuple[Array, Metrics]:
        """SAC's, where the actor goes by the batch's statistics and the critics by their running ones."""
        actor = _by_the_batch(self._actor(state.spec), state.spec, batch.valid)
        variables = _variables(params["actor"], params["actor_statistics"])
        outputs, statistics = actor.apply(variables, batch.obs, mutable="statistics")
        action, log_prob = self._gaussian(outputs).squashed_sample(key)
        loss = self._actor_loss_of(params, state, batch, action, log_prob)
        return loss, {"actor_statistics": cast(Array, statistics)}

    def apply_actor(self, params: Params, spec: Spec, obs: Obs) -> Array:
        variables = _variables(params["actor"], params["actor_statistics"])
        return cast(Array, self._actor(spec).apply(variables, obs))

    def apply_critics(self, params: Params, obs: Obs, action: Array) -> Array:
        """The means of both critics' distributions, as `[2, row]`."""
        variables = _variables(params["critics"], params["critics_statistics"])
        logits = jax.vmap(self.make_critic().apply, (0, None, None))(variables, obs, action)
        return jax.nn.softmax(cast(Array, logits)) @ self._bins()

    def _gaussian(self, outputs: Array) -> parts.Gaussian:
        mean, raw = jnp.split(outputs, 2, axis=1)
        share = jax.nn.sigmoid(2 * raw)
        return parts.Gaussian(mean, _LOG_STD_LOW + (_LOG_STD_HIGH - _LOG_STD_LOW) * share)

    def _bins(self) -> Array:
        return self.max_return * jnp.linspace(-1, 1, self.num_bins, dtype=jnp.float32)

    # Exploration.

    def exploring_carry(self, spec: Spec) -> HeldNoise:
        shape = spec.num_envs, self._action_size(spec)
        return HeldNoise(jnp.zeros(shape, jnp.float32), jnp.zeros(shape[0], jnp.int32))

    def _explore(
        self, params: Params, spec: Spec, obs: Obs, key: Key, carry: Carry
    ) -> tuple[HeldNoise, Array]:
        held, (noise_key, hold_key) = cast(HeldNoise, carry), jax.random.split(key)
        log_chances = -2 * jnp.log(jnp.arange(1, self.longest_hold + 1, dtype=jnp.float32))
        steps = 1 + jax.random.categorical(hold_key, log_chances, shape=held.steps_left.shape)
        noise = jax.random.normal(noise_key, held.noise.shape, jnp.float32)
        held = trees.where(held.steps_left > 0, held, HeldNoise(noise, steps.astype(jnp.int32)))
        policy = self.distribution(params, spec, obs)
        action = jnp.tanh(policy.mean + jnp.exp(policy.log_std) * held.noise)
        return held._replace(steps_left=held.steps_left - 1), action

    # The scale of rewards, and of weights.

    def learn(  # type: ignore[override]
        self, state: OffPolicyState, memory: FlashMemory, key: Key, rollout: Rollout
    ) -> tuple[OffPolicyState, FlashMemory, Metrics]:
        scale = cast(ReturnScale, state.params["critics_return_statistics"])
        scale, returns = scale.update(memory.returns, rollout, self.gamma, state.spec.axis_name)
        state = state._replace(params=state.params | {"critics_return_statistics": scale})
        state, replay, metrics = super().learn(state, memory.replay, key, rollout)
        return state, FlashMemory(replay, returns), metrics

    def _reward_factor(self, state: OffPolicyState) -> Array:
        scale = cast(ReturnScale, state.params["critics_return_statistics"])
        return self.reward_scale / scale.unit(self.max_return / jnp.maximum(self.reward_scale, 1))

    def _constrained(self, name: str, weights: Any) -> Tree:
        if name not in ("actor", "critics"):
            return weights
        return {"params": weights["params"] | {"head": to_unit_norms(weights["params"]["head"])}}

    # The networks, and the start of a run.

    def make_critic(self, layer_norm: bool = False) -> Network:
        """With one output for each bin."""
        critic = super().make_critic()
        return critic.clone(head=critic.head.clone(output_size=self.num_bins))

    def _head(
        self, own: nn.Module | None, sizes: tuple[int, ...], outputs: int, **options: Any
    ) -> UnitNetwork:
        widths = sizes if own is None else ()
        return UnitNetwork(widths, self.residual_blocks, outputs, self.activation, self.bfloat16)

    def init_params(self, key: Key, spec: Spec) -> Params:
        params: dict[str, Any] = super().init_params(key, spec)
        for name in ("actor", "critics"):
            params[f"{name}_statistics"] = {"statistics": params[name]["statistics"]}
            params[name] = self._constrained(name, params[name])
        return params | {"critics_return_statistics": ReturnScale.create()}

    def init(self, key: Key, spec: Spec) -> tuple[OffPolicyState, FlashMemory]:  # type: ignore[override]
        state, replay = super().init(key, spec)
        return state, FlashMemory(replay, jnp.zeros(spec.num_envs, jnp.float32))

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_int("residual_blocks", self.residual_blocks)
        check_int("num_bins", self.num_bins, 2, most=10_000)
        check_int("longest_hold", self.longest_hold, most=10_000)
        check_float("max_return", self.max_return, 0, above=True)
        if self.center_entropy:
            raise UsageError(
                "FlashSAC does not center its entropy bonus. Leave center_entropy off."
            )
        if self.layer_norm:
            raise UsageError("FlashSAC's networks have their own norms. Leave layer_norm off.")


def _variables(weights: Any, statistics: Any) -> dict[str, Any]:
    return weights | statistics


def _by_the_batch(network: Network, spec: Spec, valid: Array) -> Network:
    """`network` with BatchNorm over the `valid` rows of all devices."""
    shares = valid / jnp.maximum(spec.sum(valid.sum(dtype=jnp.float32)), 1)
    return network.clone(head=network.head.clone(row_mean=lambda x: spec.sum(shares @ x)))
