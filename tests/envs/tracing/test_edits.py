"""An environment steps as it stands now, and its attributes mean only what the interface says."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO
from jaxrl_gpu.envs.wrappers import History
from jaxrl_gpu.training.resolve import resolve
from tests.probes import play

BONUS = 0.0


def add_bonus(total, _):
    return total + BONUS, None


class Paying(jrl.Env):
    action_space, episode_length, base = jrl.Discrete(2), 4, 1.0

    def __init__(self):
        self.pay, self.weights, self.table = 0.0, {"terms": [0.0]}, np.zeros(2)

    def reset(self, key):
        return None, jnp.zeros(1)

    @functools.partial(jax.jit, static_argnums=0)
    def reward(self):
        own = self.base + self.pay + self.weights["terms"][0] + self.table.sum()
        return jax.lax.scan(add_bonus, own, length=1)[0]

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


def test_a_batch_from_before_an_edit_is_refused():
    envs, agent, key = jrl.Vectorize(env := Paying(), 8), PPO(), jax.random.key(0)
    env.unread = 1
    state = jax.eval_shape(lambda: jrl.init(agent, envs, key, 1))
    env.pay = 1.0
    with pytest.raises(jrl.UsageError, match="edited since this Vectorize"):
        jrl.init(agent, envs, key, 1)
    with pytest.raises(jrl.UsageError, match="edited since this Vectorize"):
        jrl.evaluate(state.policy(agent), envs, key)


@pytest.mark.parametrize(("attribute", "matters"), [("pay", True), ("unread", False)])
def test_an_edited_task_is_not_built_again_without_its_edit(attribute, matters, tmp_path):
    task = jrl.make(Paying)
    setattr(task.env, attribute, 5.0)
    config = jrl.Config(env=task, eval_env_options={"episode_length": 2}, run_dir=tmp_path)
    run = resolve(config)
    assert run.eval_task.env.pay == 5 * matters
    run.directory.write_record(run.record)
    refused = pytest.raises(jrl.UsageError, match="Paying object.*Give it again")
    with refused if matters else contextlib.nullcontext():
        resolve({"run_dir": tmp_path}, resume=True, trust=True)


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
    env.pose, env.dt, env.render = jnp.zeros(3), None, lambda pose: np.zeros((1, 1, 3), np.uint8)
    task = jrl.Vectorize(History(env, 2) if wrapped else env, 1).env
    assert (task.action_repeat, task.fuse, task.period) == (1, True, None)


def test_a_draw_from_a_generator_is_refused_wherever_it_is_kept():
    env = Paying()
    generator = env.weights["noise"] = np.random.default_rng(0)
    env.reward = jax.jit(lambda: generator.normal())
    for _ in range(2):  # as when a notebook's cell is run again
        with pytest.raises(jrl.UsageError, match=r"Paying.step \(.*def step.*\) draws from"):
            jrl.Vectorize(env, 1)
