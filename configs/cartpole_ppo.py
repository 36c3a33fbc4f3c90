"""PPO on CartPole-v1."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="classic/CartPole-v1",
    agent=PPO(gamma=0.99, rollout_length=32, num_epochs=4),
    num_envs=128,
    total_steps=600_000,
)
