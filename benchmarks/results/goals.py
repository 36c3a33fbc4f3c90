"""What each config should reach, and what others have published."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple


class Published(NamedTuple):
    score: float
    steps: int | None
    """Its budget, if that is known."""
    source: str


class Goal(NamedTuple):
    score: float
    minutes: float | None
    published: Published | None = None
    over_seeds: Callable[[Sequence[float]], float] = min
    metric: str = "eval/return"


_M = 1_000_000
_CLEANRL = "CleanRL's SAC, on v4"
_BRAX_PPO, _BRAX_SAC, _REPPO = (
    f"{a} in REPPO's files" for a in ("Brax's PPO", "Brax's SAC", "REPPO")
)

GROUPS = {
    "Gymnasium's MuJoCo tasks": {
        "halfcheetah_v5": Goal(9635, 10, Published(9635, _M, _CLEANRL)),
        "hopper_v5": Goal(2310, 10, Published(2310, _M, _CLEANRL)),
        "walker2d_v5": Goal(3591, 10, Published(3591, _M, _CLEANRL)),
        "ant_v5": Goal(4616, 10, Published(4616, _M, "RL Baselines3 Zoo's SAC, on v3")),
        "humanoid_v5": Goal(4996, 20, Published(4996, _M, _CLEANRL)),
    },
    "Playground's DM Control tasks": {
        "acrobot_swingup": Goal(250, 10, Published(402, None, _REPPO)),
        "pendulum_swingup": Goal(630, 10, Published(627, None, _REPPO)),
        "finger_spin": Goal(880, 10, Published(878, None, _BRAX_SAC)),
        "ball_in_cup": Goal(950, 10, Published(971, None, _BRAX_SAC)),
        "walker_run": Goal(700, 10, Published(711, None, _BRAX_SAC)),
        "cartpole_swingup_ppo": Goal(850, 5, Published(645, 50 * _M, _BRAX_PPO)),
        "cheetah_run_ppo": Goal(850, 5, Published(747, 50 * _M, _BRAX_PPO)),
        "walker_walk_ppo": Goal(950, 5, Published(961, 50 * _M, _BRAX_PPO)),
        "hopper_hop_flash_sac": Goal(120, 15, Published(2, 50 * _M, _BRAX_PPO), median),
        "humanoid_walk_flash_sac": Goal(490, 30, Published(45, 50 * _M, _BRAX_PPO), median),
    },
    "Robots": {
        "go1_joystick": Goal(28, 10, Published(28.8, 200 * _M, "Playground's own policy"), median),
        "go1_rough": Goal(25, 20),
        "g1_joystick": Goal(23.4, 60, Published(23.4, 202 * _M, "Brax's PPO in FastTD3's files")),
        "pup_ppo": Goal(400, 5),
    },
    "Brax's tasks": {
        "halfcheetah_ppo": Goal(5000, 5, over_seeds=median),
        "humanoid_ppo": Goal(5000, 5),
        "ant_mjx_ppo": Goal(4000, 5, over_seeds=median),
        "ant_sac": Goal(4000, 10),
    },
    "Small tasks": {
        "cartpole_ppo": Goal(495, 5, Published(490, 500_000, "CleanRL's PPO"), median),
        "pendulum_sac": Goal(-170, 1, Published(-157, 20_000, "RL Baselines3 Zoo's SAC")),
        "rocket_landing_ppo": Goal(0.9, 5, metric="eval/metrics/landed"),
        "breakout_minatar_ppo": Goal(20, 5, over_seeds=median),
        "breakout_minatar_pqn": Goal(20, 5, over_seeds=median),
    },
    "Simulators on the host": {
        "gym_halfcheetah_flash_sac": Goal(  # 1.3 × our SAC's return at as many steps
            5930, None, Published(9815, 100_000, "FlashSAC's authors, on v4"), median
        ),
        "gym_halfcheetah_sac": Goal(4000, None, Published(9635, _M, _CLEANRL), median),
        "dmc_cheetah_run_sac": Goal(400, None),
        "envpool_ant_ppo": Goal(2000, None),
    },
}
GOALS = {name: goal for group in GROUPS.values() for name, goal in group.items()}
