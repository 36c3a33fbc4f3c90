"""Parallelised Q-learning (Gallici et al., 2025): Q(λ), with neither replay nor a target network.

Many environments take the place of replay, and LayerNorm that of the target network.
"""

from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.agents import parts
from jaxrl_gpu.agents.base import Rollout, Spec
from jaxrl_gpu.agents.parts import distributions
from jaxrl_gpu.agents.parts.on_policy import OnPolicy, OnPolicyState
from jaxrl_gpu.agents.parts.recurrence import Batch, Seen
from jaxrl_gpu.agents.parts.rows import sum_last
from jaxrl_gpu.errors import UsageError, check_float
from jaxrl_gpu.networks import Network
from jaxrl_gpu.support import trees
from jaxrl_gpu.support.trees import Action, Carry, Key, Metrics, Obs, Params


class PQN(OnPolicy[OnPolicyState]):
    """PQN, for discrete actions. With several choices at once, Q is the sum of one term for each."""

    learning_rate: float = 1e-3
    """The optimiser's step size, at the start."""
    final_rate_fraction: float = 0.0
    """The share of the learning rate that annealing ends at."""
    gamma: float = 0.99
    """The discount."""
    q_lambda: float = 0.9
    """The returns' balance between the next Q-value (0) and the rewards that followed (1)."""
    initial_epsilon: float = 1.0
    """The chance of a random action, at the start."""
    final_epsilon: float = 0.05
    """What that chance falls to."""
    exploration_fraction: float = 0.1
    """The share of the run over which it falls."""
    reward_scale: float = 0.1
    """Rewards are multiplied by this. Q-values should stay within about ±10."""
    num_minibatches: int = 32
    """Gradient steps per pass. It must divide num_envs × rollout_length."""
    max_grad_norm: float = 10.0
    """Gradients with a larger norm are scaled down to it."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """The layers of the Q-network, which is both the actor and the critic."""
    critic_hidden_sizes: tuple[int, ...] | None = None
    """Takes the place of hidden_sizes."""

    def act(
        self, state: OnPolicyState, key: Key, carry: Carry, obs: Obs, explore: bool
    ) -> tuple[Carry, Action, None]:
        spec, seen = state.spec, self._see(state, carry, obs)
        q = self._outputs(state.params, spec, seen)
        action = _choices(spec, q, seen).mode()
        if explore:
            action_key, coin_key = jax.random.split(key)
            any_allowed = _choices(spec, jnp.zeros_like(q), seen).sample(action_key)
            explores = jax.random.uniform(coin_key, (len(q),), jnp.float32) < self.epsilon(state)
            untaught = (q == 0).all(axis=1)  # as Q is until the first reward, so no action is best
            action = trees.where(explores | untaught, any_allowed, action)
        return seen.carry, action, None

    def learn(
        self, state: OnPolicyState, memory: None, key: Key, rollout: Rollout
    ) -> tuple[OnPolicyState, None, Metrics]:
        """G[t] = r[t] + γ·(λ·G[t + 1] + (1 - λ)·V(next_obs[t])), which is V + GAE for V = max Q."""
        value, next_value = self._values(state, rollout, type(self).value)
        returns = value + parts.gae(rollout, value, next_value, self.gamma, self.q_lambda)
        learned, metrics = self._fit(state, key, rollout, target=self.reward_scale * returns)
        return learned, None, metrics | {"epsilon": self.epsilon(state)}

    def loss(self, params: Params, state: OnPolicyState, batch: Batch) -> tuple[Array, Metrics]:
        """½·(Q(s, a) - G)², and what to log."""
        spec = state.spec
        q = _q_of(_choices(spec, self._outputs(params, spec, batch), batch), batch.action)
        error = 0.5 * parts.squared_error(q, batch.target)
        metrics = {"critic_loss": error, "q": q / self.reward_scale}
        mean = spec.masked_mean(batch.valid)
        return mean(error), trees.reduce_together(mean, metrics)

    def value(self, state: OnPolicyState, obs: Obs, carry: Carry = None) -> Array:
        """The largest Q among the allowed actions, in the environment's units.

        `carry` is the one that `act` returned for `obs`.
        """
        seen = Seen(state.normalizer.normalize(obs), carry, self._mask(state, obs))
        choices = _choices(state.spec, self._outputs(state.params, state.spec, seen), seen)
        return _q_of(choices, choices.mode()) / self.reward_scale

    def epsilon(self, state: OnPolicyState) -> Array:
        fallen = jnp.minimum(self._progress(state) / self.exploration_fraction, 1)
        return self.initial_epsilon + fallen * (self.final_epsilon - self.initial_epsilon)

    def _outputs(self, params: Params, spec: Spec, seen: Seen | Batch) -> Array:
        return cast(Array, self._network(spec).apply(params["critic"], seen.obs, seen.carry))

    def _network(self, spec: Spec) -> Network:
        sizes = self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes
        outputs = distributions.count_outputs(spec.action_space)
        head = self._head(self.actor_network, sizes, outputs, layer_norm=True, output_scale=0.0)
        return Network(self.actor_view(spec), self.encoder, self.actor_network, head)

    def init(self, key: Key, spec: Spec) -> tuple[OnPolicyState, None]:
        key, gru_key = jax.random.split(key)
        weights = self._network(spec).init(key, spec.blank_obs(), self.initial_carry(1))
        return self._first_state(gru_key, spec, {"critic": weights}), None

    def check(self, spec: Spec) -> None:
        if distributions.count_continuous(spec.action_space):
            raise UsageError(f"PQN needs discrete actions, not {spec.action_space}. Use PPO.")
        super().check(spec)
        for name in ("gamma", "q_lambda", "initial_epsilon", "final_epsilon"):
            check_float(name, getattr(self, name), 0, 1)
        check_float("exploration_fraction", self.exploration_fraction, 0, 1, above=True)
        check_float("reward_scale", self.reward_scale, 0, above=True)
        for name in ("keys", "network"):
            if getattr(self, f"critic_{name}") is not None:
                raise UsageError(f"PQN has one network. Set actor_{name}, and not critic_{name}.")


def _choices(spec: Spec, q: Array, seen: Seen | Batch) -> distributions.Distribution:
    """Q-values as logits, so that the mode is the best action that the mask allows."""
    return distributions.distribution_over(spec.action_space, q, None, seen.mask)


def _q_of(choices: distributions.Distribution, action: Action) -> Array:
    each = choices.parts if isinstance(choices, distributions.Joint) else [choices]
    terms = []
    for choice, chosen in zip(each, jax.tree.leaves(action), strict=True):
        q = cast(distributions.Categorical, choice).logits
        own = jnp.where(chosen[..., None] == jnp.arange(q.shape[-1]), q, 0)
        terms.append(sum_last(own.reshape(len(q), -1)))
    return sum(terms[1:], terms[0])
