"""PPO on spring Ant beside Brax's: 1,024 envs × 16 steps, 8 minibatches, 2 epochs, 2 × 64."""

from __future__ import annotations

import functools

import jax

import jaxrl_gpu as jrl
from benchmarks import brax_peer, timing
from jaxrl_gpu.agents import PPO


def main() -> None:
    from brax.training.agents.ppo import networks, train

    sizes = {"policy_hidden_layer_sizes": (64, 64), "value_hidden_layer_sizes": (64, 64)}
    peer = brax_peer.trainer(
        train.train,
        steps_per_epoch=2 * 1024 * 16,
        environment=brax_peer.environment("ant", "spring"),
        episode_length=1000,
        num_envs=1024,
        unroll_length=16,
        batch_size=128,
        num_minibatches=8,
        num_updates_per_batch=2,
        normalize_observations=True,
        network_factory=functools.partial(
            networks.make_ppo_networks, activation=jax.nn.relu, **sizes
        ),
    )
    ours = timing.training(PPO(), jrl.make("brax/ant", backend="spring"), 1024, updates=10)
    timing.compare("PPO on Ant", timing.rates({"ours": ours, "Brax": peer}, 2), "ours", "Brax", 45)
