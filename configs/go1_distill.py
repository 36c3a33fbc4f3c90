"""Distils `go1_teacher` into a recurrent student with only noisy sensors. Train the teacher first."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import Distill

TASK = "playground/Go1JoystickFlatTerrain"

config = Config(
    env=TASK,
    env_options={"randomize": True},
    eval_env=TASK,
    agent=Distill(
        teacher="runs/go1_teacher", hidden_sizes=(128, 128), activation="elu", gru_size=64
    ),
    num_envs=512,
    total_steps=8_000_000,
    eval_every=4_000_000,
    eval_episodes=256,
)
