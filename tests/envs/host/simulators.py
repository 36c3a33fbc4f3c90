"""Small simulators that are not JAX. Worker processes import this file."""

import os
import signal

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes [steps, what its reset drew], pays 1, and is truncated after three steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-3, 5, (1,))

    def __init__(self, fault=None, after=0):
        self.fault, self.after, self.obs = fault, after, np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0, self.np_random.random()
        return self.obs, {}  # the same array every time

    def step(self, action):
        assert self.action_space.contains(action)
        self.after -= 1
        self.obs[0] += np.nan if (self.fault, self.after) == ("nan", 0) else 1
        if (self.fault, self.after) == ("raise", 0):
            raise ArithmeticError("the gears jammed")
        if (self.fault, self.after) == ("die", 0):
            os.kill(os.getpid(), signal.SIGKILL)
        return self.obs, 1.0, False, bool(self.obs[0] >= 3), {}


class Endless(Counter):
    def step(self, action):
        return *super().step(action)[:3], False, {}


class TorchCounter(gymnasium.Env):
    """Counters in Isaac Lab's convention, which write into the same tensors in every step.

    The first is truncated after three steps and the second terminates after two. Each pays its action.
    """

    num_envs, device, is_vector_env = 2, "cpu", True
    single_observation_space = spaces.Dict(
        {"policy": spaces.Box(-np.inf, np.inf, (1,)), "critic": spaces.Box(-np.inf, np.inf, (600,))}
    )
    single_action_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, compute_final_obs):
        import torch

        self.final, self.counts = compute_final_obs, torch.zeros(1200, 2)

    def _obs(self, counts):
        return {"policy": counts.T[:, :1], "critic": counts.T[:, ::2]}  # strided views

    def reset(self, *, seed=None, options=None):
        return self._obs(self.counts.zero_()), {}

    def step(self, action):
        self.counts += 1
        truncated, terminated = self.counts[0] >= 3, self.counts[0] >= 2
        terminated[0] = False
        extras = {"final_obs": self._obs(self.counts.clone())} if self.final else {}
        self.counts[:, terminated | truncated] = 0
        return self._obs(self.counts), action[:, 0], terminated, truncated, extras


class TorchCamera(TorchCounter):
    """As Isaac Lab does, it gives bytes where its space says floats, and has a teacher's view."""

    single_observation_space = spaces.Dict(
        {
            "policy": spaces.Box(-np.inf, np.inf, (2, 3, 1)),
            "teacher": spaces.Box(-np.inf, np.inf, (1,)),
        }
    )

    def _obs(self, counts):
        return {
            "policy": (80 * counts.T[:, :6]).byte().view(2, 2, 3, 1),
            "teacher": counts.T[:, :1],
        }
