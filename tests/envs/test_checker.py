"""A user's own environments: `check_env` and the two examples."""

import re
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_gpu as jrl
from envs.pup import Pup
from envs.rocket_landing import RocketLanding
from tests.commands import here


def having(step, space=jrl.Box(-1.0, 1.0, (1,)), limit=10):  # noqa: B008
    class Mine(jrl.Env):
        action_space, episode_length = space, limit

        def reset(self, key):
            return jnp.ones(2), jnp.ones(2)

        def step(self, key, state, action):
            state = step(state)
            return state, jrl.Outcome(state, 0.0)

    return Mine()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: s.astype(int), r"state is float32\[2\] after reset but int32\[2\]"),
        (lambda s: {"x": s}, "after reset but missing"),
        (lambda s: s if s[0] > 0 else -s, r"traced value.*test_checker.py, line \d+"),
        (lambda s: s.at[1].set(jnp.log(s[1] + 0.5)), r"obs\[1\] of nan at step 4"),
        (lambda s: s * np.random.rand(), r"test_checker.py, line \d+.*NumPy's generator"),
    ],
)
def test_mistakes_are_named(step, message):
    with pytest.raises(jrl.UsageError, match=message):
        jrl.check_env(having(step), steps=10)


@pytest.mark.parametrize(
    ("env", "messages"),
    [
        (
            having(jnp.sin, jrl.Box(0, np.inf, (1,)), None),
            ["unbounded actions", "no episode ended"],
        ),
        (having(lambda s: jnp.fft.fft(s).real / 2), ["cannot be fused because .*complex64"]),
    ],
)
def test_hazards_get_a_warning(env, messages):
    with pytest.warns(UserWarning) as caught:
        jrl.check_env(env, steps=10)
    for warning, message in zip(caught, messages, strict=True):
        assert re.search(message, str(warning.message))


@pytest.mark.slow
@pytest.mark.parametrize("env", [RocketLanding, Pup])
def test_the_examples_pass_without_a_warning(env):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert jrl.check_env(env, steps=50) is None


def test_list_shows_environments_and_configs():
    assert "brax/humanoid " in here("list", "Brax")[1].replace("\n", " ")
    assert "rocket_landing_ppo" in here("list", "configs")[1]
