"""The agent protocol, and the built-in agents."""

from jaxrl_gpu.agents.base import Agent, Rollout, Spec
from jaxrl_gpu.agents.distill import Distill
from jaxrl_gpu.agents.flash_sac import FlashSAC
from jaxrl_gpu.agents.ppo import PPO
from jaxrl_gpu.agents.pqn import PQN
from jaxrl_gpu.agents.sac import SAC

ALGORITHMS = "PPO", "SAC", "FlashSAC", "PQN", "Distill"  # what `--agent` takes
__all__ = ["PPO", "PQN", "SAC", "Agent", "Distill", "FlashSAC", "Rollout", "Spec"]
