"""TD3 (Fujimoto et al., 2018) on the public API alone: a template for your own agent."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.agents import Spec, parts
from jaxrl_gpu.agents.parts import Metrics, Obs, OffPolicyState, Params
from jaxrl_gpu.replay import Sample


class TD3(parts.OffPolicy):
    """Each field becomes a flag, and each float can be swept. The base class has the others."""

    action_noise: float = 0.1
    """Standard deviation of the exploration noise."""
    target_noise: float = 0.2
    """Standard deviation of the target policy smoothing noise."""
    target_noise_clip: float = 0.5
    """Clip range of the smoothing noise."""
    learning_rate: float = 1e-3
    actor_every: int = 2
    normalize_obs: bool = False

    with_targets = ("actor", "critics")
    delays_targets = True

    def action(self, params: Params, spec: Spec, obs: Obs, key: Array | None) -> Array:
        action = jnp.tanh(self.apply_actor(params, spec, obs))
        if key is None:
            return action
        return jnp.clip(action + self.action_noise * jax.random.normal(key, action.shape), -1, 1)

    def critic_loss(
        self, params: Params, state: OffPolicyState, batch: Sample, key: Array
    ) -> tuple[Array, Metrics]:
        """(Q(s, a) - y)², where y = r + γ·min Q_target(s', π_target(s') + clipped noise)."""
        next_action = self.action(state.targets, state.spec, batch.next_obs, None)
        noise = self.target_noise * jax.random.normal(key, next_action.shape)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = jnp.clip(next_action + noise, -1, 1)
        next_q = self.apply_critics(state.targets, batch.next_obs, next_action).min(0)
        target = parts.td_target(batch, next_q)

        q = self.apply_critics(params, batch.obs, batch.action)
        mean = state.spec.masked_mean(batch.valid)
        loss = mean(parts.squared_error(q, target).sum(0))
        return loss, {"critic_loss": loss}

    def actor_loss(
        self, params: Params, state: OffPolicyState, batch: Sample, key: Array
    ) -> tuple[Array, Metrics]:
        """-Q₁(s, π(s))."""
        action = self.action(params, state.spec, batch.obs, None)
        first_q, _ = self.apply_critics(params, batch.obs, action)
        mean = state.spec.masked_mean(batch.valid)
        return -mean(first_q), {}
