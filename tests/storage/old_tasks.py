"""The environments of stored runs, which format 1 treated in another way than later ones do."""

import jax
import jax.numpy as jnp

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
