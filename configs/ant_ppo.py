"""PPO on Brax's Ant, sized for a laptop's CPU."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="brax/ant",
    env_options={"backend": "spring"},
    agent=PPO(
        learning_rate=3e-3,
        gae_lambda=0.88,
        rollout_length=32,
        num_epochs=3,
        # A small initial std finds a gait soonest, and the entropy bonus stops it collapsing.
        initial_log_std=-1.3,
        entropy_bonus=0.01,
    ),
    num_envs=256,
    total_steps=8_000_000,
    eval_every=500_000,
)
