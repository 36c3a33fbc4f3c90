"""An environment steps as it stands now, and its attributes mean only what the interface says."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO
from jaxrl_gpu.envs.wrappers import History
from tests.probes import play

BONUS = 0.0


class Paying(jrl.Env):
    action_space, episode_length, base = jrl.Discrete(2), 4, 1.0

    def __init__(self):
        self.pay, self.weights, self.table = 0.0, {"terms": [0.0]}, np.zeros(2)

    def reset(self, key):
        return None, jnp.zeros(1)

    @functools.partial(jax.jit, static_argnums=0)
    def reward(self):
        return self.base + self.pay + self.weights["terms"][0] + self.table.sum() + BONUS

    def step(self, key, state, action):
        return None, jrl.Outcome(jnp.zeros(1), self.reward())


def reward_of(task):
    return play(jrl.Vectorize(task, 1), 1)[1].reward.item()


def test_every_kind_of_edit_reaches_the_next_batch(monkeypatch):
    task = jrl.make(History(env := Paying(), 2), fuse=False)
    edits = [
        lambda: setattr(env, "pay", 1.0),
        lambda: env.weights["terms"].insert(0, 1.0),
        lambda: env.table.put(0, 1),
        lambda: monkeypatch.setattr(Paying, "base", 2.0),
        lambda: monkeypatch.setitem(globals(), "BONUS", 1.0),
        lambda: monkeypatch.setattr(Paying, "reward", lambda self: 7.0),
    ]
    assert reward_of(task) == 1 and jrl.Vectorize(task, 1) == jrl.Vectorize(task, 1)
    for expected, edit in enumerate(edits, 2):
        edit()
        assert reward_of(task) == expected


@pytest.mark.slow
def test_an_edit_reaches_the_next_run():
    task, agent = jrl.make(env := Paying()), PPO(hidden_sizes=(), rollout_length=4)
    for env.pay in (0.0, 2.0):
        last = jrl.train(agent, task, total_steps=32, num_envs=8, eval_episodes=2).history[-1]
        assert last["train/return"] == last["eval/return"] == 4 * (1 + env.pay)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("name", "value"), [("episode_length", 9), ("action_space", jrl.Discrete(3))]
)
def test_an_edit_to_what_make_has_read_is_refused(name, value, wrapped):
    env = Paying()
    task = jrl.make(History(env, 2) if wrapped else env)
    setattr(env, name, value)
    with pytest.raises(jrl.UsageError, match=f"Paying.{name} has changed"):
        jrl.Vectorize(task, 1)


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_attribute_is_no_setting_for_its_name(wrapped):
    env = Paying()
    env.action_repeat, env.fuse, env.held_for = 3, None, 2
    task = jrl.make(History(env, 2) if wrapped else env)
    assert (task.action_repeat, task.fuse) == (1, True)


def test_a_draw_from_a_generator_is_refused_wherever_it_is_kept():
    env = Paying()
    generator = env.weights["noise"] = np.random.default_rng(0)
    env.reward = jax.jit(lambda: generator.normal())
    with pytest.raises(jrl.UsageError, match=r"Paying.step draws.*generator.normal"):
        jrl.Vectorize(env, 1)
