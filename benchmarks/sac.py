"""SAC on spring Ant against Brax's: 128 envs, 4 updates of 256 per step, 2 × 256."""

from __future__ import annotations

import functools
import itertools
import statistics

import jax
import jax.numpy as jnp

import jaxrl_gpu as jrl
from benchmarks import brax_peer, timing
from jaxrl_gpu.agents import SAC


def flops_per_update(obs: int, action: int, rows: int = 256) -> int:
    """The matrix products of one update of 2 × 256 networks, at two FLOP per multiply-add."""

    def passes(inputs: int, outputs: int) -> tuple[int, int]:
        """The FLOP of a forward pass, and of one with weight gradients."""
        sizes = [a * b for a, b in itertools.pairwise((inputs, 256, 256, outputs))]
        return sum(sizes), 3 * sum(sizes) - sizes[0]

    (actor, actor_trained), (critic, critic_trained) = (
        passes(obs, 2 * action),
        passes(obs + action, 1),
    )
    return 2 * rows * (actor + actor_trained + 2 * (critic + critic_trained + 2 * critic))


def products(size: int = 1024) -> timing.Work:
    """XLA's large square products, counted in FLOP: the peak."""
    return timing.carried(lambda a: a @ a, jnp.full((size, size), 1 / size), 2 * size**3)


def peer(agent: SAC, num_envs: int, updates: int) -> timing.Work:
    """Brax's SAC at the agent's sizes, `updates` at a time. Its actor learns in every step."""
    from brax.training.agents.sac import networks, train

    return brax_peer.trainer(
        train.train,
        steps_per_epoch=updates * num_envs,
        environment=brax_peer.environment("ant", "spring"),
        episode_length=1000,
        num_envs=num_envs,
        batch_size=agent.batch_size,
        grad_updates_per_step=agent.updates_per_step,
        min_replay_size=num_envs,
        max_replay_size=agent.buffer_size,
        normalize_observations=True,
        network_factory=functools.partial(
            networks.make_sac_networks,
            hidden_layer_sizes=agent.hidden_sizes,
            q_network_layer_norm=agent.layer_norm,
        ),
    )


def main() -> None:
    agent = SAC(updates_per_step=4, warmup_steps=0, buffer_size=10**5)
    ours = timing.training(agent, jrl.make("brax/ant", backend="spring"), 128, updates=25)
    found = timing.rates({"ours": ours, "Brax": peer(agent, 128, 50), "products": products()}, 2)
    timing.compare("SAC on Ant", found, "ours", "Brax", 1.9)
    achieved = statistics.median(found["ours"]) / 128 * 4 * flops_per_update(27, 8)
    ceiling = statistics.median(found["products"])
    print(
        f"The whole step does {achieved / 1e9:.0f} GFLOP/s: {achieved / ceiling:.0%} of XLA's "
        f"{ceiling / 1e9:.0f} on large products ({jax.default_backend()})"
    )
