import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.envs.wrappers import ActionDelay, History, ObservationNoise, Wrapper
from tests.probes import batch


class Echo(jrl.Env):
    """Observes `gain` times its action. A restart observes the sum of the last episode's."""

    action_space, episode_length, dt = jrl.Box(-9.0, 9.0, ()), 4, 0.1
    adjustable, gain = ("gain",), 1.0

    def seen(self, x):
        return {"x": x, "privileged": x, "action_mask": jnp.ones(2)}

    def reset(self, key):
        return jnp.zeros(()), self.seen(jnp.float32(-1))

    def restart(self, key, total):
        return jnp.zeros(()), self.seen(total)

    def step(self, key, total, action):
        return total + action, jrl.Outcome(self.seen(self.gain * action), action)

    def render(self, total):
        return np.full((2, 2, 3), total, np.uint8)


def played(env, num_envs=1, values=None):
    """The observations after the actions 1 to 5, each as [time, env]."""
    envs = batch(env, num_envs)

    def step(state, action):
        state, transition = envs.step(
            jax.random.key(action), state, jnp.full(num_envs, action), values
        )
        return state, transition.obs

    assert envs.is_fused()
    run = jax.jit(lambda key: jax.lax.scan(step, envs.reset(key)[0], jnp.arange(1, 6))[1])
    return jax.device_get(run(jax.random.key(0)))


def test_history_of_delayed_actions_starts_afresh_from_the_inner_restart():
    obs = played(History(ActionDelay(Echo(), 1), 3, keys=["x"]), values={"gain": 2})
    assert obs["x"][:, 0].tolist() == [[-1, -1, 0], [-1, 0, 2], [0, 2, 4], [6, 6, 6], [6, 6, 0]]
    assert obs["privileged"][:, 0].tolist() == [0, 2, 4, 6, 0]


def test_each_episode_draws_its_delay():
    first_three = played(ActionDelay(Echo(), (0, 2)), 64)["x"][:3].T
    assert set(map(tuple, first_three.tolist())) == {(1, 2, 3), (0, 1, 2), (0, 0, 1)}


def test_noise_has_its_scale_and_spares_the_critic_and_the_mask():
    obs = played(History(ObservationNoise(Echo(), 0.5), 1), 2000)
    noise = obs["x"] - obs["privileged"]
    assert noise.std() == pytest.approx(0.5, rel=0.03) and abs(noise.mean()) < 0.02
    assert abs(np.corrcoef(noise[0, :, 0], noise[1, :, 0])[0, 1]) < 0.1
    assert (obs["privileged"][0] == 1).all() and obs["action_mask"].shape == (5, 2000, 2)
    assert (obs["action_mask"] == 1).all()


def test_a_wrapper_keeps_what_make_set():
    class Doubled(Wrapper):
        def step(self, key, state, action):
            return self.env.step(key, state, 2 * action)

    task = jrl.make(
        Doubled(History(jrl.make(Echo, episode_length=7, action_repeat=2, fuse=False), 2))
    )
    assert (task.episode_length, task.action_repeat, task.fuse, task.period) == (7, 2, False, 0.2)
    state, _ = task.step(None, task.reset(None)[0], 3.0)
    assert task.render(task.pose(state))[0, 0, 0] == 6
    assert isinstance(task.env.unwrapped, Echo)


class Counting(Wrapper):
    def reset(self, key):
        state, obs = self.env.reset(key)
        return (state, 0), obs

    def step(self, key, state, action):
        inner, outcome = self.env.step(key, state[0], action)
        return (inner, state[1] + 1), outcome


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: Counting(Echo()), "give it a method inner_state"),
        (lambda: History(Echo(), 0), "length must be a positive"),
        (lambda: History(Echo(), 2, keys="y"), "Unknown entry of the observation 'y'"),
        (lambda: ActionDelay(Echo(), (2, 1)), r"\(least, most\)"),
        (lambda: ObservationNoise(Echo(), -1), "at least 0"),
        (
            lambda: ObservationNoise(Echo(), {"x": [1, 2]}),
            r"shape \(2,\), and the observation \(\)",
        ),
        (lambda: ObservationNoise("classic/Pendulum-v1", {"x": 1}), "is one array"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(jrl.UsageError, match=message):
        jrl.Vectorize(build(), 1)
