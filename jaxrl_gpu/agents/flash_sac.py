"""FlashSAC (Kim et al., 2026): SAC with bounded weights, features and values.

Weights and features are normalised, rewards are scaled to fit a fixed range of returns, and the
critics are distributional over that range.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.agents.base import Rollout, Spec
from jaxrl_gpu.agents.parts import Gaussian
from jaxrl_gpu.agents.parts.off_policy import OffPolicyState, action_box
from jaxrl_gpu.agents.parts.returns import ReturnScale, project_to_bins
from jaxrl_gpu.agents.sac import SAC, temperature
from jaxrl_gpu.errors import UsageError, check_float, check_int
from jaxrl_gpu.networks import Activation, Network
from jaxrl_gpu.replay import Replay, Sample
from jaxrl_gpu.support.trees import Carry, Key, Loss, Metrics, Obs, Params, Tree, where

_MIN_LOG_STD, _MAX_LOG_STD = -10.0, 2.0
_MAX_HORIZON = 100
_HEADROOM = 2.0
"""A value at the very end of the range would be too low, since its distribution has only one side."""
_MOMENTUM, _EXPANSION, _ROUNDING = 0.01, 4, 1e-5
_RETURN_SCALE = "critics_return_statistics"  # the entry of `params` that holds a `ReturnScale`


class HeldNoise(NamedTuple):
    noise: Array
    steps_left: Array


class FlashMemory(NamedTuple):
    replay: Replay
    returns: Array
    """Each environment's discounted sum of the rewards of its episode so far."""


class FlashSAC(SAC):
    """FlashSAC, for bounded continuous actions, with networks sized for a laptop's CPU."""

    target_entropy: float = math.log(0.15 * math.sqrt(2 * math.pi * math.e))
    """Target entropy per action dimension. The default is that of a Gaussian with std 0.15."""
    center_entropy: bool = False
    """Unused: the temperature starts too low for the bonus to outweigh a goal."""
    hidden_sizes: tuple[int, ...] = (32,)
    """Width of the actor."""
    critic_hidden_sizes: tuple[int, ...] | None = (64,)
    """Width of a critic. None: the same as the actor's."""
    residual_blocks: int = 1
    """Number of residual blocks: two layers with BatchNorm, the first four times as wide."""
    normalize_obs: bool = False
    """Normalise observations by running statistics, before the networks' own BatchNorm."""
    num_bins: int = 101
    """Number of atoms of the distributional critics."""
    max_return: float = 5.0
    """The atoms span ±max_return. Rewards are scaled so that returns and targets fit."""
    longest_hold: int = 16
    """Exploration noise is repeated for n steps, up to this many, with probability ∝ 1 / n²."""
    learning_rate: float = 1e-3
    final_rate_fraction: float = 0.5
    tau: float = 0.01
    actor_every: int = 2
    initial_alpha: float = 0.01

    def critic_loss(self, params: Params, state: OffPolicyState, batch: Sample, key: Key) -> Loss:
        """The cross-entropy from r + γ·(Z(s', a') - α·log π(a'|s')), for the lower target critic Z."""
        spec, rows = state.spec, len(batch.valid)
        next_action, log_prob = self.sample(params, spec, batch.next_obs, key)
        # Both steps pass as one batch, so that BatchNorm treats Q and its target alike.
        current = batch.obs, batch.action.reshape(rows, -1), batch.valid
        following = batch.next_obs, next_action, batch.valid
        obs, action, valid = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), current, following)
        critic = _training_mode(self.make_critic(), spec, valid)

        apply = functools.partial(critic.apply, mutable="statistics")

        def both(weights: Any) -> tuple[Array, Tree]:
            variables = weights | params["critics_statistics"]
            return jax.vmap(apply, (0, None, None))(variables, obs, action)

        next_probs = jax.nn.softmax(both(state.targets["critics"])[0][:, rows:])
        first, second = next_probs @ self._bins()
        lower = where(first <= second, next_probs[0], next_probs[1])
        soft = self._bins() - (temperature(state) * log_prob)[:, None]
        returns = batch.reward[:, None] + batch.discount[:, None] * soft
        target = project_to_bins(returns, lower, self.max_return)

        logits, statistics = both(params["critics"])
        log_probs = jax.nn.log_softmax(logits[:, :rows])
        mean = spec.masked_mean(batch.valid)
        loss = mean(-(target * log_probs).sum(-1).mean(0))
        q = mean(jnp.minimum(first, second)) / self._reward_factor(state)
        metrics = {"critic_loss": loss, "q": q, "entropy": -mean(log_prob)}
        scale = self._widened_scale(state, batch, lower)
        return loss, metrics | {"critics_statistics": statistics, _RETURN_SCALE: scale}

    def _widened_scale(self, state: OffPolicyState, batch: Sample, next_probs: Array) -> Any:
        """Widens the range of values by what it clips off the targets, summed over the horizon.

        A range that ended at the best return so far would hide every policy that is worth more.
        """
        returns = _HEADROOM * batch.reward[:, None] + batch.discount[:, None] * self._bins()
        cut_off = (next_probs * jnp.maximum(abs(returns) - self.max_return, 0)).sum(-1)
        lacking = cut_off / jnp.maximum(1 - batch.discount, 1 / _MAX_HORIZON)
        most = jnp.where(batch.valid, lacking, 0).max() / self._reward_factor(state)
        scale = cast(ReturnScale, state.params[_RETURN_SCALE])
        return scale.widened(self.tau * most, state.spec.axis_name)

    def actor_loss(self, params: Params, state: OffPolicyState, batch: Sample, key: Key) -> Loss:
        """SAC's loss, with the actor's BatchNorm in training mode and the critics' in inference mode."""
        actor = _training_mode(self._actor(state.spec), state.spec, batch.valid)
        variables = _variables(params, "actor")
        outputs, statistics = actor.apply(variables, batch.obs, mutable="statistics")
        action, log_prob = self._gaussian(outputs).squashed_sample(key)
        loss = self._actor_loss_of(params, state, batch, action, log_prob)
        return loss, {"actor_statistics": cast(Array, statistics)}

    def apply_actor(self, params: Params, spec: Spec, obs: Obs) -> Array:
        return cast(Array, self._actor(spec).apply(_variables(params, "actor"), obs))

    def apply_critics(self, params: Params, obs: Obs, action: Array) -> Array:
        """The means of both critics' distributions, as `[2, row]`."""
        variables = _variables(params, "critics")
        logits = jax.vmap(self.make_critic().apply, (0, None, None))(variables, obs, action)
        return jax.nn.softmax(cast(Array, logits)) @ self._bins()

    def _gaussian(self, outputs: Array) -> Gaussian:
        mean, raw = jnp.split(outputs, 2, axis=1)
        fraction = jax.nn.sigmoid(2 * raw)
        return Gaussian(mean, _MIN_LOG_STD + (_MAX_LOG_STD - _MIN_LOG_STD) * fraction)

    def _bins(self) -> Array:
        return self.max_return * jnp.linspace(-1, 1, self.num_bins, dtype=jnp.float32)

    # Exploration.

    def exploring_carry(self, spec: Spec) -> HeldNoise:
        shape = spec.num_envs, action_box(spec).size
        return HeldNoise(jnp.zeros(shape, jnp.float32), jnp.zeros(shape[0], jnp.int32))

    def _explore(
        self, params: Params, spec: Spec, obs: Obs, key: Key, carry: Carry
    ) -> tuple[HeldNoise, Array]:
        held, (noise_key, hold_key) = cast(HeldNoise, carry), jax.random.split(key)
        log_probs = -2 * jnp.log(jnp.arange(1, self.longest_hold + 1, dtype=jnp.float32))
        steps = 1 + jax.random.categorical(hold_key, log_probs, shape=held.steps_left.shape)
        noise = jax.random.normal(noise_key, held.noise.shape, jnp.float32)
        held = where(held.steps_left > 0, held, HeldNoise(noise, steps.astype(jnp.int32)))
        policy = self.distribution(params, spec, obs)
        action = jnp.tanh(policy.mean + jnp.exp(policy.log_std) * held.noise)
        return held._replace(steps_left=held.steps_left - 1), action

    # Reward scaling and weight normalisation.

    def learn(  # type: ignore[override]
        self, state: OffPolicyState, memory: FlashMemory, key: Key, rollout: Rollout
    ) -> tuple[OffPolicyState, FlashMemory, Metrics]:
        scale = cast(ReturnScale, state.params[_RETURN_SCALE])
        scale, returns = scale.update(memory.returns, rollout, self.gamma, state.spec.axis_name)
        state = state._replace(params=state.params | {_RETURN_SCALE: scale})
        state, replay, metrics = super().learn(state, memory.replay, key, rollout)
        return state, FlashMemory(replay, returns), metrics

    def _reward_factor(self, state: OffPolicyState) -> Array:
        scale = cast(ReturnScale, state.params[_RETURN_SCALE])
        return self.reward_scale / scale.unit(self.max_return / jnp.maximum(self.reward_scale, 1))

    def _project(self, name: str, weights: Any) -> Tree:
        if name not in ("actor", "critics"):
            return weights
        return {"params": weights["params"] | {"head": to_unit_norms(weights["params"]["head"])}}

    # Networks and initialisation.

    def make_critic(self, layer_norm: bool = False) -> Network:
        """A critic with one logit per bin."""
        critic = super().make_critic()
        return critic.clone(head=critic.head.clone(output_size=self.num_bins))

    def _head(
        self, body: nn.Module | None, sizes: tuple[int, ...], outputs: int, **options: Any
    ) -> nn.Module:
        widths = sizes if body is None else ()
        return UnitNetwork(widths, self.residual_blocks, outputs, self.activation, self.bfloat16)

    def init_params(self, key: Key, spec: Spec) -> Params:
        params: dict[str, Any] = super().init_params(key, spec)
        for name in ("actor", "critics"):
            params[f"{name}_statistics"] = {"statistics": params[name]["statistics"]}
            params[name] = self._project(name, params[name])
        return params | {_RETURN_SCALE: ReturnScale.create()}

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
            raise UsageError("FlashSAC does not center its entropy. Leave center_entropy off.")
        if self.layer_norm:
            raise UsageError("FlashSAC's networks have their own norms. Leave layer_norm off.")


def _variables(params: Any, network: str) -> dict[str, Any]:
    return params[network] | params[f"{network}_statistics"]


def _training_mode(network: Network, spec: Spec, valid: Array) -> Network:
    """`network` with BatchNorm over the `valid` rows of all devices."""
    weights = valid / jnp.maximum(spec.sum(valid.sum(dtype=jnp.float32)), 1)
    return network.clone(head=network.head.clone(row_mean=lambda x: spec.sum(weights @ x)))


class UnitNetwork(nn.Module):
    """BatchNorm; for each width a layer and `blocks` residual blocks; RMSNorm; a linear output.

    `to_unit_norms` normalises its weights. Running statistics are in the collection "statistics".
    """

    widths: Sequence[int]
    blocks: int
    output_size: int
    activation: Activation = "relu"
    bfloat16: bool = False
    row_mean: Callable[[Array], Array] | None = None
    """The mean of `[row, feature]` over a training batch. None: inference mode."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        activation = getattr(nn, self.activation)

        def dense(name: str, x: Array, size: int, bfloat16: bool = self.bfloat16) -> Array:
            layer = nn.Dense(
                size,
                use_bias=name == "output",
                kernel_init=nn.initializers.lecun_uniform(),
                dtype=jnp.bfloat16 if bfloat16 else jnp.float32,
                name=name,
            )
            return layer(x).astype(jnp.float32)

        def layer(name: str, x: Array, size: int) -> Array:
            return activation(_BatchNorm(self.row_mean, name=f"{name}_norm")(dense(name, x, size)))

        x = _BatchNorm(self.row_mean, name="input_norm")(x)
        for k, width in enumerate(self.widths):
            x = dense(f"hidden_{k}", x, width)
            for block in range(k * self.blocks, (k + 1) * self.blocks):
                wide = layer(f"block_{block}_in", x, _EXPANSION * width)
                x += layer(f"block_{block}_out", wide, width)
        return dense("output", nn.RMSNorm(name="final_norm")(x), self.output_size, bfloat16=False)


class _BatchNorm(nn.Module):
    """BatchNorm that takes the batch mean from its caller, who knows the valid rows and the devices."""

    row_mean: Callable[[Array], Array] | None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[1:]
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        running_mean = self.variable("statistics", "mean", jnp.zeros, shape, jnp.float32)
        running_variance = self.variable("statistics", "variance", jnp.ones, shape, jnp.float32)
        mean, variance = running_mean.value, running_variance.value
        if self.row_mean is not None:
            mean = self.row_mean(x)
            variance = self.row_mean((x - mean) ** 2)
            running_mean.value += _MOMENTUM * (mean - running_mean.value)
            # A feature that does not vary says nothing of its scale. Were its variance to fall to
            # 0, the running mean's lag would be magnified, and acting would differ from training.
            varies = variance > (_ROUNDING * mean) ** 2
            running_variance.value += _MOMENTUM * varies * (variance - running_variance.value)
        return (x - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + bias


def to_unit_norms(layers: dict[str, Any]) -> dict[str, Any]:
    """Normalises the weights of each unit of a `UnitNetwork`, or of a stack of them, to norm 1.

    A norm's scales and biases together get a mean square of 1 for each feature.
    """

    def project(layer: dict[str, Array]) -> dict[str, Array]:
        if (kernel := layer.get("kernel")) is not None:
            squares = (kernel**2).sum(-2, keepdims=True)
            return layer | {"kernel": kernel * jax.lax.rsqrt(squares + 1e-16)}
        squares = sum(array**2 for array in layer.values()).mean(-1, keepdims=True)  # type: ignore[union-attr]
        return {name: array * jax.lax.rsqrt(squares + 1e-16) for name, array in layer.items()}

    return {name: project(layer) for name, layer in layers.items()}
