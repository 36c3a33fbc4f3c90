"""`go1_joystick` on rough terrain."""

from configs.go1_joystick import config as flat

TASK = "playground/Go1JoystickRoughTerrain"

config = flat.replace(env=TASK, eval_env=TASK, total_steps=32_000_000, eval_every=16_000_000)
