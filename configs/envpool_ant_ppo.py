"""PPO on EnvPool's Ant-v5, a multithreaded host simulator."""

from configs.ant_v5 import WithoutContactForces
from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="envpool/Ant-v5",
    agent=PPO(
        learning_rate=1e-3,
        rollout_length=64,
        num_epochs=8,
        initial_log_std=-1.2,
        encoder=WithoutContactForces(),
    ),
    num_envs=32,
    total_steps=1_200_000,
    eval_every=400_000,
    eval_episodes=16,
)
