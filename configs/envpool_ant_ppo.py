"""PPO on EnvPool's Ant, which steps in its own threads on the host."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="envpool/Ant-v5",
    agent=PPO(
        learning_rate=5e-4, gamma=0.99, rollout_length=64, num_epochs=5, initial_log_std=-1.0
    ),
    num_envs=64,
    total_steps=5_000_000,
    eval_episodes=16,
)
