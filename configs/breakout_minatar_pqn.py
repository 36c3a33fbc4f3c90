"""MinAtar's Breakout from pixels, with PQN, in about the wall time of `breakout_minatar_ppo`."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PQN

config = Config(
    env="gymnax/Breakout-MinAtar",
    agent=PQN(
        q_lambda=0.65,
        reward_scale=1.0,
        rollout_length=32,
        num_minibatches=8,
        normalize_obs=False,
    ),
    num_envs=128,
    total_steps=7_500_000,
)
