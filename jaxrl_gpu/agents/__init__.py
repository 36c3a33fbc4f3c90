"""The agent protocol, and the built-in agents."""

from jaxrl_gpu.agents.base import Agent, Rollout, Spec
from jaxrl_gpu.agents.ppo import PPO
from jaxrl_gpu.agents.sac import SAC

__all__ = ["PPO", "SAC", "Agent", "Rollout", "Spec"]
