"""Parallelised Q-learning (Gallici et al., 2025): Q(λ), with neither replay nor a target network.

Many environments replace the replay buffer, and LayerNorm replaces the target network.
"""

from typing import cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_gpu.agents import parts
from jaxrl_gpu.agents.base import Rollout, Spec
from jaxrl_gpu.agents.parts import distributions
from jaxrl_gpu.agents.parts.on_policy import Batch, OnPolicy, OnPolicyState, PolicyInput
from jaxrl_gpu.errors import UsageError, check_float
from jaxrl_gpu.networks import Network
from jaxrl_gpu.support import trees
from jaxrl_gpu.support.trees import Action, Carry, Key, Loss, Metrics, Obs, Params


class PQN(OnPolicy[OnPolicyState]):
    """PQN, for discrete actions. With several choices at once, Q is the sum of one term for each."""

    gamma: float = 0.99
    """Discount factor."""
    q_lambda: float = 0.9
    """λ of the Q(λ) returns: one-step targets at 0, Monte Carlo returns at 1."""
    initial_epsilon: float = 1.0
    """Initial ε of ε-greedy exploration."""
    final_epsilon: float = 0.05
    """Final ε."""
    exploration_fraction: float = 0.1
    """Fraction of the run over which ε decays linearly."""
    reward_scale: float = 0.1
    """Multiplier of rewards. Q-values should stay within about ±10."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """Hidden layer sizes of the Q-network."""
    critic_hidden_sizes: tuple[int, ...] | None = None
    """Overrides hidden_sizes."""
    learning_rate: float = 1e-3
    final_rate_fraction: float = 0.0
    num_minibatches: int = 32
    max_grad_norm: float = 10.0

    def act(
        self, state: OnPolicyState, key: Key, carry: Carry, obs: Obs, explore: bool
    ) -> tuple[Carry, Action, None]:
        spec, inputs = state.spec, self._policy_input(state, carry, obs)
        q = self._q_values(state.params, spec, inputs)
        action = _as_logits(spec, q, inputs).mode()
        if explore:
            action_key, coin_key = jax.random.split(key)
            random_action = _as_logits(spec, jnp.zeros_like(q), inputs).sample(action_key)
            explores = jax.random.uniform(coin_key, (len(q),), jnp.float32) < self.epsilon(state)
            untrained = (q == 0).all(axis=1)  # Q is 0 until the first reward, so no action is best
            action = trees.where(explores | untrained, random_action, action)
        return inputs.carry, action, None

    def learn(
        self, state: OnPolicyState, memory: None, key: Key, rollout: Rollout
    ) -> tuple[OnPolicyState, None, Metrics]:
        """G[t] = r[t] + γ·(λ·G[t + 1] + (1 - λ)·V(next_obs[t])), which is V + GAE for V = max Q."""
        value, next_value = self._values(state, rollout, type(self).value)
        returns = value + parts.gae(rollout, value, next_value, self.gamma, self.q_lambda)
        target = self.reward_scale * returns
        learned, metrics = self._train_epochs(state, key, rollout, target=target)
        return learned, None, metrics | {"epsilon": self.epsilon(state)}

    def loss(self, params: Params, state: OnPolicyState, batch: Batch) -> Loss:
        """½·(Q(s, a) - G)², and metrics to log."""
        spec = state.spec
        q = _q_of(_as_logits(spec, self._q_values(params, spec, batch), batch), batch.action)
        error = 0.5 * parts.squared_error(q, batch.target)
        metrics = {"critic_loss": error, "q": q / self.reward_scale}
        mean = spec.masked_mean(batch.valid)
        return mean(error), trees.reduce_together(mean, metrics)

    def value(self, state: OnPolicyState, obs: Obs, carry: Carry = None) -> Array:
        """The largest Q of an allowed action, in the reward's units. `carry` is the one after `obs`."""
        inputs = PolicyInput(state.normalizer.normalize(obs), carry, self._mask(state, obs))
        choices = _as_logits(state.spec, self._q_values(state.params, state.spec, inputs), inputs)
        return _q_of(choices, choices.mode()) / self.reward_scale

    def epsilon(self, state: OnPolicyState) -> Array:
        updates = state.spec.num_updates
        decay = optax.linear_schedule(self.initial_epsilon, self.final_epsilon, updates)
        return jnp.asarray(decay(state.updates / self.exploration_fraction))

    def _q_values(self, params: Params, spec: Spec, inputs: PolicyInput | Batch) -> Array:
        return cast(Array, self._network(spec).apply(params["critic"], inputs.obs, inputs.carry))

    def _network(self, spec: Spec) -> Network:
        sizes = self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes
        outputs = distributions.count_outputs(spec.action_space)
        head = self._head(self.actor_network, sizes, outputs, layer_norm=True, output_scale=0.0)
        return Network(self.actor_view(spec), self.encoder, self.actor_network, head)

    def init(self, key: Key, spec: Spec) -> tuple[OnPolicyState, None]:
        key, gru_key = jax.random.split(key)
        weights = self._network(spec).init(key, spec.blank_obs(), self.initial_carry(1))
        return self._initial_state(gru_key, spec, {"critic": weights}), None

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


def _as_logits(spec: Spec, q: Array, inputs: PolicyInput | Batch) -> distributions.Distribution:
    """Q-values as logits, so that the mode is the best action that the mask allows."""
    return distributions.distribution_over(spec.action_space, q, None, inputs.mask)


def _q_of(choices: distributions.Distribution, action: Action) -> Array:
    each = choices.parts if isinstance(choices, distributions.Independent) else [choices]
    terms = []
    for choice, chosen in zip(each, jax.tree.leaves(action), strict=True):
        q = cast(distributions.Categorical, choice).logits
        own = jnp.where(chosen[..., None] == jnp.arange(q.shape[-1]), q, 0)
        terms.append(distributions.sum_last(own.reshape(len(q), -1)))
    return sum(terms[1:], terms[0])
