"""A newcomer's mistakes. Each is put into a project that works, and must be traced to its line."""

import re
import sys
import warnings

import jax
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, Spec
from jaxrl_gpu.agents.checker import check_agent
from jaxrl_gpu.envs.wrappers import History
from jaxrl_gpu.storage.directory import RunDirectory
from tests.commands import here

PROJECT = """\
import math, random
import flax.linen as nn
import jax, jax.numpy as jnp, numpy as np
from jaxrl_gpu import Box, Config, Env, Outcome
from jaxrl_gpu.agents import PPO, Agent

class Mine(Env):
    action_space = Box(-1.0, 1.0, (2,))
    episode_length, speed, adjustable = 5, 1.0, ("speed",)

    def reset(self, key):
        x = jnp.zeros(2)
        return x, x

    def step(self, key, x, action):
        x = x + self.speed * action
        reward = self.reward(x)
        return x, Outcome(x, reward)

    def reward(self, x):
        return x[0]

class Own(Agent):
    rollout_length: int = 4
    rate: float = 0.1

    def init(self, key, spec):
        return jnp.zeros(2), None

    def act(self, state, key, carry, obs, explore):
        return carry, obs * state, None

    def learn(self, state, memory, key, rollout):
        state = state + self.rate
        return state, memory, {"paid": rollout.reward.mean()}

class Eyes(nn.Module):
    def __call__(self, obs):
        return obs

def harder(values, progress, episodes):
    return values | {"speed": 1 + progress}

config = Config(
    env=Mine,
    agent=Own(),
    curriculum=harder,
    num_envs=8,
    fuse=False,
)
"""
MOVE, PAY, START = "x = x + self.speed * action", "return x[0]", "x = jnp.zeros(2)"
OUTCOME, ACT = "return x, Outcome(x, reward)", "return carry, obs * state, None"
LEARNED = 'return state, memory, {"paid": rollout.reward.mean()}'
HARDER, AGENT = 'return values | {"speed": 1 + progress}', "agent=Own(),"

MISTAKES = [
    # What is replaced, by what, and what the message must advise.
    (PAY, "return 1.0 if x[0] > 0 else 0.0", r"jnp.where\(condition, a, b\) in place of if"),
    (PAY, "return np.sin(x[0])", "jnp .* in place of np"),
    (PAY, "return math.sin(x[0])", r"leave out float\(\).*jnp in place of math"),
    (PAY, "return [1.0, 2.0][x.argmax()]", r"jnp.asarray\(items\)\[index\]"),
    (PAY, "return x[x > 0].sum()", r"jnp.where\(mask"),
    (MOVE, "x[0] = action[0]", r"\.at\["),
    (MOVE, "x = x + jnp.ones(3)", "incompatible shapes"),
    (MOVE, "x = x + self.sped", "no attribute 'sped'"),
    ("reset(self, key)", "reset(self)", r"def reset\(self, key\)\."),
    ("step(self, key, x, action)", "step(self, action)", r"def step\(self, key, state, action\)"),
    (ACT, "return carry, np.tanh(obs), None", "in place of np"),
    ("carry, obs, explore)", "obs)", r"def act\(self, state, key, carry, obs, explore\)"),
    ("state = state + self.rate", "state = state + (1 if self.rate > 0 else 0)", "in place of if"),
    (HARDER, "return {'speed': 2.0 if episodes['return'] > 1 else 1.0}", "in place of if"),
    (HARDER, "return {'speed': np.minimum(progress, 1)}", "in place of np"),
    (HARDER, "return {'speed': episodes['reward']}", "episodes have .*length, return"),
    ("(values, progress, episodes)", "(progress)", "those three arguments"),
    (AGENT, "agent=PPO(total_steps=10),", r"Config\(total_steps=\.\.\.\)"),
    (AGENT, "agent=PPO(lr=0.1),", "Did you mean 'learning_rate'"),
]
WRONG_RESULTS = [
    (OUTCOME, "return x, reward, False, False, {}", r"Write return state, Outcome\("),
    (OUTCOME, "return x, reward", r"Write return state, Outcome\("),
    (OUTCOME, "return x, Outcome(x, x)", r"reward the shape \(2,\).*\.sum\(\)"),
    (OUTCOME, "return x, Outcome(x, reward, x > 1)", r"terminated the shape .*\.any\(\)"),
    (OUTCOME, "return x, Outcome(x, 1, metrics={'xy': x})", "'xy' the shape .*must be one number"),
    (OUTCOME, "return x, Outcome(x, None)", "None as reward"),
    (OUTCOME, "return x, Outcome(x[:1], reward)", r"obs is float32\[2\] after reset"),
    (OUTCOME, "return x > 0, Outcome(x, reward)", r"but bool\[2\] after step"),
    ("return x, x", "return x", "Write return state, obs"),
    ("return x, x", "return {'x': x, 'mode': 'walk'}, x", r"state\['mode'\] is a str"),
    (ACT, "return obs * state", "Write return carry, action, extras"),
    (ACT, "return carry, state, None", r"shape \(2,\).*of shape \(8, 2\)"),
    ("return jnp.zeros(2), None", "return jnp.zeros(2)", "Write return state, memory"),
    (LEARNED, "return state[:1], memory, {}", r"float32\[1\], which init made float32\[2\]"),
    (LEARNED, "return state, memory, None", "Write a dict"),
    (LEARNED, "return state, memory, {'paid': rollout.reward}", r"'paid' of shape \(4, 8\)"),
    (HARDER, "return progress", r"return values \| {'speed': new}"),
    (HARDER, "return {'sped': progress}", "Did you mean 'speed'"),
]
WRONG_SETTINGS = [
    ("num_envs=8,", "learning_rate=0.1,", r"agent=PPO\(learning_rate=\.\.\.\)"),
    ("num_envs=8,", "num_envs='8',", "num_envs must be a positive"),
    ("env=Mine,", "env='classic/Pendulum',", "Did you mean 'classic/Pendulum-v1'"),
    (AGENT, "agent=Own,", r"Write Own\(\)"),
    (AGENT, "agent=PPO(learning_rate='3e-4'),", "must be a number"),
    (AGENT, "agent=PPO(hidden_sizes=(64)),", r"\(64, 64\)"),
]
BLAMING_ANOTHER_LINE = [
    ({START: "x = jnp.asarray(np.random.rand(2))"}, "def reset", "jax.random.uniform"),
    ({PAY: "return x[0] + random.random()"}, "def step", "jax.random.uniform"),
    ({PAY: "return np.random.default_rng().normal()"}, "def step", "jax.random.uniform"),
    ({"def step(": "def stp("}, "class Mine", r"lacks step.*def step\(self, key, state, action\)"),
    ({"action_space =": "actions ="}, "class Mine", r"action_space = jaxrl_gpu.Box"),
    ({"def learn(": "def train("}, "agent=Own()", "Own with.* abstract method .?learn"),
    ({"rollout_length:": "steps:"}, "class Own", "rollout_length: int = 16"),
    (
        {AGENT: "agent=PPO(encoder=Eyes()),", "return obs\n": "return np.abs(obs)\n"},
        "np.abs",
        "of np",
    ),
]


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Gives the file's lines and the command's complaint."""

    def run(changes):
        source = PROJECT
        for old, new in changes.items():
            assert source.count(old) == 1
            source = source.replace(old, new)
        (tmp_path / "mine.py").write_text(source)
        status, _, err = here(
            "train", "--config", tmp_path / "mine.py", "--run-dir", tmp_path / "run"
        )
        assert (
            status == 2
            and err.startswith("Error: ")
            and not RunDirectory(tmp_path / "run").holds_run()
        )
        return source.splitlines(), err

    monkeypatch.setattr(sys, "path", [*sys.path])
    return run


def named_lines(lines, message):
    return [lines[int(number) - 1] for number in re.findall(r"line (\d+)", message)]


@pytest.mark.parametrize(("old", "new", "advice"), MISTAKES, ids=[new for _, new, _ in MISTAKES])
def test_a_mistake_is_traced_to_its_line(launch, old, new, advice):
    lines, message = launch({old: new})
    assert re.search(advice, message) and new in named_lines(lines, message)[0], message


@pytest.mark.parametrize(("old", "new", "advice"), WRONG_RESULTS)
def test_a_wrong_result_is_traced_to_its_function(launch, old, new, advice):
    lines, message = launch({old: new})
    returned_at = next(k for k, line in enumerate(lines) if line.strip() == new)
    function = next(line for line in lines[returned_at::-1] if "def " in line)
    assert re.search(advice, message) and function == named_lines(lines, message)[0], message


@pytest.mark.parametrize(("old", "new", "advice"), WRONG_SETTINGS)
def test_a_wrong_setting_is_named(launch, old, new, advice):
    assert re.search(advice, launch({old: new})[1])


@pytest.mark.parametrize(("changes", "blamed", "advice"), BLAMING_ANOTHER_LINE)
def test_a_mistake_without_a_line_is_traced_to_its_class_or_method(launch, changes, blamed, advice):
    lines, message = launch(changes)
    assert re.search(advice, message) and blamed in named_lines(lines, message)[-1], message


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("self.best = x[0]", "best"),
        ("self.seen.append(x)", "seen"),
        ("self.count += 1", "count"),
        ("self.table = self.table or [0.5]; self.cache['key'] = np.ones(2); self.size = 2", None),
        ("x = x * np.random.default_rng(0).normal()", None),
    ],
)
def test_a_step_that_changes_an_attribute_gets_a_warning(line, changed):
    project = {"__name__": "mine"}
    exec(PROJECT.replace(PAY, f"{line}; {PAY}"), project)
    env = project["Mine"]()
    env.seen, env.count, env.table, env.cache = [], 0, None, {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        jrl.Vectorize(History(env, 2), 1)
    named = [
        re.search(r"step changes self\.(\w+)\. .*in the state", str(w.message)) for w in caught
    ]
    assert [match[1] for match in named] == ([changed] if changed else [])


def test_an_agent_may_name_the_axis_of_devices():
    class Averaging(PPO):
        def loss(self, params, state, batch):
            loss, metrics = super().loss(params, state, batch)
            return loss, jax.lax.pmean(metrics, state.spec.axis_name)

    spec = Spec(jax.ShapeDtypeStruct((3,), "float32"), jrl.Discrete(2), 8, 1, "devices", 2)
    assert check_agent(Averaging(), spec, in_one_program=True) is None


def test_an_agents_setting_given_to_train_is_sent_to_the_agent():
    with pytest.raises(jrl.UsageError, match=r"agent=PPO\(gamma=\.\.\.\)"):
        jrl.train(PPO(), "classic/CartPole-v1", gamma=0.9)
