"""The environments of stored runs, which their format treated in another way than later ones do."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_gpu as jrl


class Codes(jrl.Env):
    """Format 1 divided its bytes by 255, and ignored its mask."""

    action_space, episode_length = jrl.Discrete(3), 7

    def reset(self, key):
        codes = jax.random.bits(key, (2,), jnp.uint8)
        image = jnp.tile(codes, (2, 1, 1))
        return None, {"codes": codes, "image": image, "action_mask": jnp.array([1.0, 0, 0])}

    def step(self, key, state, action):
        return None, jrl.Outcome(self.reset(key)[1], action * 1.0)


class Bounds(jrl.Env):
    """Format 1 scaled its actions to these bounds."""

    action_space, episode_length = jrl.Box(-1e10, 1e10, (1,)), 7

    def reset(self, key):
        return None, jax.random.normal(key, (2,))

    def step(self, key, state, action):
        return None, jrl.Outcome(self.reset(key)[1], action[0] / 1e10)


class Nested(jrl.Env):
    """Format 2 showed an actor the nested entry, and standardised the tokens for an encoder."""

    action_space, episode_length = jrl.Box(-1.0, 1.0, (1,)), 7
    adjustable, reached = ("reached",), 0.0

    def reset(self, key):
        x = jax.random.normal(key, (3,))
        robot = {"sensor": x[:1], "privileged_wind": x[1:2]}
        tokens = jax.random.randint(key, (2,), 0, 50)
        return None, {"robot": robot, "tokens": tokens, "privileged": x[2:]}

    def step(self, key, state, action):
        return None, jrl.Outcome(self.reset(key)[1], action[0] + self.reached)


def follow(values, progress, episodes):
    return {"reached": progress}


class Flat(nn.Module):
    def __call__(self, obs):
        return jnp.concatenate(jax.tree.leaves(obs), axis=1)


class Frames(jrl.Env):
    """Format 2's ConvEncoder convolved the image, and passed the stack through."""

    action_space, episode_length = jrl.Box(-1.0, 1.0, (1,)), 7

    def reset(self, key):
        stack = jax.random.normal(key, (2, 2, 2, 1))
        return None, {"image": stack.sum(0), "stack": stack}

    def step(self, key, state, action):
        return None, jrl.Outcome(self.reset(key)[1], action[0])


class Doors(gymnasium.Env):
    """Format 2 made floats of its integers, and ignored its mask."""

    observation_space = gymnasium.spaces.Box(0, 50, (2,), np.int64)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(50, size=2), {"action_mask": np.int8([1, 0, 0])}

    def step(self, action):
        obs, info = self.reset()
        return obs, float(action), False, False, info
