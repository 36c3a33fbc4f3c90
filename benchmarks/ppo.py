"""PPO on spring Ant against Brax's: 1,024 envs × 16 steps, 8 minibatches, 2 epochs, 2 × 64."""

from __future__ import annotations

import functools

import jax

import jaxrl_gpu as jrl
from benchmarks import brax_peer, timing
from jaxrl_gpu.agents import PPO


def peer(agent: PPO, num_envs: int, updates: int) -> timing.Work:
    """Brax's PPO at the agent's sizes, `updates` at a time."""
    from brax.training.agents.ppo import networks, train

    sizes = dict.fromkeys(
        ("policy_hidden_layer_sizes", "value_hidden_layer_sizes"), agent.hidden_sizes
    )
    return brax_peer.trainer(
        train.train,
        steps_per_epoch=updates * num_envs * agent.rollout_length,
        environment=brax_peer.environment("ant", "spring"),
        episode_length=1000,
        num_envs=num_envs,
        unroll_length=agent.rollout_length,
        batch_size=num_envs // agent.num_minibatches,
        num_minibatches=agent.num_minibatches,
        num_updates_per_batch=agent.num_epochs,
        normalize_observations=True,
        network_factory=functools.partial(
            networks.make_ppo_networks, activation=jax.nn.relu, **sizes
        ),
    )


def main() -> None:
    ours = timing.training(PPO(), jrl.make("brax/ant", backend="spring"), 1024, updates=10)
    found = timing.rates({"ours": ours, "Brax": peer(PPO(), 1024, updates=2)}, 2)
    timing.compare("PPO on Ant", found, "ours", "Brax", 45)
