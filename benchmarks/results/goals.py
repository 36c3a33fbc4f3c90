"""Each config's target, and the best published result on its task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple


class Published(NamedTuple):
    score: float
    steps: int | None
    """The step budget, or None if it is unconfirmed."""
    source: str


class Goal(NamedTuple):
    """A target: the score of the worst or the median seed, within `minutes` on two cores."""

    score: float
    minutes: float | None
    published: Published | None = None
    over_seeds: Callable[[Sequence[float]], float] = min
    metric: str = "eval/return"


_M = 1_000_000
_FLASH_SAC = "FlashSAC on v4, in its authors' result files"
_BRAX_PPO = "Brax's PPO, in REPPO's result files"
_BRAX_SAC = "Brax's SAC, in REPPO's result files"
_FAST_TD3 = "FastTD3, in REPPO's result files"
_REPPO = "REPPO, in its result files"
_HALFCHEETAH = Published(14465, _M, _FLASH_SAC)
_ANT = Published(7590, _M, _FLASH_SAC)
_GO1 = Published(28.8, 200 * _M, "Playground's published policy, evaluated in our environment")
_G1 = Published(39.9, 50 * _M, "FlashSAC with pushes off, in its authors' result files")

GROUPS = {
    # The targets are SAC's returns at 1M steps: CleanRL's on v4, and for Ant RL Baselines3 Zoo's on v3.
    "Gymnasium's MuJoCo tasks": {
        "halfcheetah_v5": Goal(9635, 10, _HALFCHEETAH),
        "hopper_v5": Goal(2310, 10, Published(4064, _M, _FLASH_SAC)),
        "walker2d_v5": Goal(3591, 10, Published(7346, _M, _FLASH_SAC)),
        "ant_v5": Goal(4616, 10, _ANT),
        "humanoid_v5": Goal(4996, 20, Published(12606, _M, _FLASH_SAC)),
    },
    "Playground's DM Control tasks": {
        "acrobot_swingup": Goal(250, 10, Published(402, None, _REPPO)),
        "pendulum_swingup": Goal(630, 10, Published(627, None, _REPPO)),
        "finger_spin": Goal(880, 10, Published(904, 50 * _M, _FAST_TD3)),
        "ball_in_cup": Goal(950, 10, Published(971, None, _BRAX_SAC)),
        "walker_run": Goal(700, 10, Published(894, None, _REPPO)),
        "cartpole_swingup_ppo": Goal(850, 5, Published(867, 50 * _M, _FAST_TD3)),
        "cheetah_run_ppo": Goal(850, 5, Published(933, None, _REPPO)),
        "walker_walk_ppo": Goal(950, 5, Published(961, 50 * _M, _BRAX_PPO)),
        "hopper_hop_flash_sac": Goal(120, 15, Published(164, None, _REPPO), median),
        "humanoid_walk_flash_sac": Goal(490, 30, Published(991, None, _REPPO), median),
    },
    "Robots": {
        "go1_joystick": Goal(28, 10, _GO1, median),
        "go1_rough": Goal(25, 20),
        "g1_joystick": Goal(23.4, 60, _G1),  # the target is Brax's PPO at 202M steps
        "pup_ppo": Goal(400, 5),
    },
    "Brax's tasks": {
        "halfcheetah_ppo": Goal(5000, 5, over_seeds=median),
        "humanoid_ppo": Goal(5000, 5),
        "ant_mjx_ppo": Goal(4000, 5, over_seeds=median),
        "ant_sac": Goal(4000, 10),
    },
    "Small tasks": {
        "cartpole_ppo": Goal(
            495, 5, Published(490, 500_000, "PPO, on CleanRL's benchmark pages"), median
        ),
        "pendulum_sac": Goal(-170, 1, Published(-157, 20_000, "SAC, in RL Baselines3 Zoo")),
        "rocket_landing_ppo": Goal(0.9, 5, metric="eval/metrics/landed"),
        "breakout_minatar_ppo": Goal(20, 5, over_seeds=median),
        "breakout_minatar_pqn": Goal(20, 5, over_seeds=median),
    },
    "Host simulators": {
        "gym_halfcheetah_flash_sac": Goal(5930, None, _HALFCHEETAH, median),  # 1.3 × our SAC
        "gym_halfcheetah_sac": Goal(4000, None, _HALFCHEETAH, median),
        "dmc_cheetah_run_sac": Goal(400, None),
        "envpool_ant_ppo": Goal(2000, None, _ANT),
    },
}
GOALS = {name: goal for group in GROUPS.values() for name, goal in group.items()}
