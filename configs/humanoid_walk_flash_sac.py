"""Playground's HumanoidWalk, with FlashSAC. A fall terminates the episode in training only."""

from typing import Any

from jax import Array

from jaxrl_gpu import Config, Outcome
from jaxrl_gpu.agents import FlashSAC
from jaxrl_gpu.envs.wrappers import Wrapper

TASK = "playground/HumanoidWalk"
HEAD_HEIGHT = 21  # index in the observation


class UntilItFalls(Wrapper):
    """Terminates at a fall. Otherwise nearly all steps are on the ground, with no reward."""

    def __init__(self) -> None:
        super().__init__(TASK)

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, Outcome]:
        state, outcome = self.env.step(key, state, action)
        fallen = outcome.obs[HEAD_HEIGHT] < 1.1
        return state, outcome._replace(terminated=outcome.terminated | fallen)


config = Config(
    env=UntilItFalls,
    action_repeat=2,
    eval_env=TASK,
    agent=FlashSAC(hidden_sizes=(64,), updates_per_step=2, n_steps=3, gamma=0.97),
    num_envs=32,
    total_steps=2_400_000,
    eval_episodes=16,
)
