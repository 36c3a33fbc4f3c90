"""`go1_joystick` with a privileged actor: the teacher for `go1_distill`."""

from configs.go1_joystick import config as blind

config = blind.replace(
    agent=blind.agent.replace(actor_keys=("privileged_state",)),
    total_steps=24_000_000,
    run_dir="runs/go1_teacher",
)
