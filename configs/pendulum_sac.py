"""SAC on Pendulum-v1."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="classic/Pendulum-v1",
    agent=SAC(learning_rate=1e-3, hidden_sizes=(64, 64), warmup_steps=1_000, buffer_size=100_000),
    num_envs=1,
    total_steps=15_000,
)
