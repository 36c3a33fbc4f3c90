"""Classic control against Rejax, at equal sizes: PPO, 64 seeds of PPO, and SAC."""

from __future__ import annotations

from benchmarks import timing
from benchmarks.peers import peer
from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO, SAC

_SAC = SAC(buffer_size=10**5, warmup_steps=0, normalize_obs=False)
_CASES = {
    "PPO on Pendulum": (
        Config(env="classic/Pendulum-v1", agent=PPO(), num_envs=1024),
        10,
        ("rejax_ppo", 1, 1024),
        1.3,
    ),
    "64 seeds of PPO on CartPole": (
        Config(env="classic/CartPole-v1", agent=PPO(), num_envs=16, num_seeds=64),
        10,
        ("rejax_ppo", 64, 16),
        1.5,
    ),
    "SAC on Pendulum": (
        Config(env="classic/Pendulum-v1", agent=_SAC, num_envs=1),
        100,
        ("rejax_sac",),
        1.3,
    ),
}


def main() -> None:
    for label, (config, updates, theirs, target) in _CASES.items():
        with peer(*theirs) as work:  # type: ignore[arg-type]
            found = timing.rates({"ours": timing.running(config, updates), "Rejax": work})
        timing.compare(label, found, "ours", "Rejax", target)
