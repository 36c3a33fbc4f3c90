"""The agent protocol, and the built-in agents."""

from jaxrl_gpu.agents.base import Agent, Rollout, Spec
from jaxrl_gpu.agents.ppo import PPO

__all__ = ["PPO", "Agent", "Rollout", "Spec"]
