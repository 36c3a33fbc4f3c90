"""PPO's learner: its fraction of peak FLOP/s, and each activation and bfloat16 against ReLU."""

from __future__ import annotations

import itertools
import statistics

import jax
import jax.numpy as jnp

import jaxrl_gpu as jrl
from benchmarks import timing
from benchmarks.sac import products
from jaxrl_gpu.agents import PPO, Rollout
from jaxrl_gpu.agents.ppo import PPOState

_NUM_ENVS = 1024
_SHARES = {(64, 64): 75, (512, 256, 128): 90}


def _flops(agent: PPO, obs: int, actions: int) -> int:
    """The FLOP per rollout step. The observations need no gradient."""
    actor, critic = (
        sum(a * b for a, b in itertools.pairwise((obs, *agent.hidden_sizes, outputs)))
        for outputs in (actions, 1)
    )
    trained = 3 * (actor + critic) - 2 * obs * agent.hidden_sizes[0]
    return 2 * (critic + agent.num_epochs * trained)


def _learning(agent: PPO) -> timing.Work:
    """`learn` at the Ant's sizes, counted in the FLOP of its matrix products."""
    envs, key = jrl.Vectorize(jrl.make("brax/ant", backend="spring"), _NUM_ENVS), jax.random.key(0)
    state = jax.jit(lambda: jrl.init(agent, envs, key, 10**6))()
    obs = jax.random.normal(key, (agent.rollout_length, *state.obs.shape))
    act = jax.vmap(lambda obs: agent.act(state.agent, key, None, obs, True))
    (_, action, log_prob), no = jax.jit(act)(obs), jnp.zeros(obs.shape[:2], bool)

    def learn(both: tuple[PPOState, Rollout]) -> tuple[PPOState, Rollout]:
        state, rollout = both
        return agent.learn(state, None, jax.random.fold_in(key, state.updates), rollout)[0], rollout

    rollout = Rollout(obs, action, obs[..., 0], obs, no, no, ~no, log_prob)
    flops = no.size * _flops(agent, obs.shape[-1], action.shape[-1])
    return timing.carried(learn, (state.agent, rollout), flops)


def main() -> None:
    for sizes, target in _SHARES.items():
        agent = PPO(hidden_sizes=sizes, learning_rate=1e-6)
        found = timing.rates({"learner": _learning(agent), "products": products()})
        speeds = " of ".join(f"{statistics.median(each) / 1e9:.0f}" for each in found.values())
        share = 100 * timing.ratio(found["learner"], found["products"])
        timing.verdict(f"The learner at {sizes} [{speeds} GFLOP/s]", share, target, "%")

        agents = {
            name: PPO(hidden_sizes=sizes, activation=name)
            for name in ("relu", "tanh", "elu", "silu")
        } | {"bfloat16": PPO(hidden_sizes=sizes, bfloat16=True)}
        env, updates = jrl.make("classic/Pendulum-v1"), 10 if max(sizes) < 100 else 1
        found = timing.rates(
            {name: timing.training(each, env, _NUM_ENVS, updates) for name, each in agents.items()}
        )
        for name in list(agents)[1:]:
            timing.compare(f"PPO on Pendulum at {sizes}", found, name, "relu", 0.85)
