"""Values that change during a run: by a curriculum, in a sweep, and apart for evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO
from tests.commands import here

AGENT = PPO(rollout_length=4, num_minibatches=1, num_epochs=1, hidden_sizes=(4,))
SMALL = dict(num_envs=8, total_steps=160, log_every=32, eval_episodes=2, report=False)


class Paid(jrl.Env):
    """Four steps at `wage` each, whatever the action: one episode in each update."""

    action_space, episode_length = jrl.Box(-1.0, 1.0, (1,)), 4
    adjustable = ("wage", "start")
    start = (0.0, 0.0)

    def __init__(self, wage=1):
        self.wage = wage

    def reset(self, key):
        x = jax.random.normal(key, (2,)) + jnp.asarray(self.start)
        return x, x

    def step(self, key, x, action):
        return x + action, jrl.Outcome(x + action, self.wage, metrics={"double": 2 * self.wage})


def raise_wage(values, progress, episodes):
    return values | {"wage": values["wage"] + 1, "start": jnp.array([progress, episodes["double"]])}


def column(rows, name):
    return [row[name] for row in rows if name in row]


@pytest.mark.slow
def test_a_curriculum_moves_training_but_not_evaluation_and_resumes_exactly(tmp_path):
    settings = SMALL | dict(curriculum=raise_wage, eval_every=160)
    whole = jrl.train(AGENT, Paid, **settings)
    assert whole.stepping.startswith("fused")
    assert column(whole.history, "train/return") == [4, 8, 12, 16, 20]
    assert column(whole.history, "env/wage") == [2, 3, 4, 5, 6]
    assert column(whole.history, "env/start/0") == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert column(whole.history, "env/start/1") == pytest.approx([8, 16, 24, 32, 40])
    assert column(whole.history, "eval/return") == [4]

    jrl.train(AGENT, Paid, run_dir=tmp_path, callback=lambda row, _: row["step"] == 64, **settings)
    resumed = jrl.train(resume=tmp_path)
    assert column(resumed.history, "env/start/1") == column(whole.history, "env/start/1")
    jax.tree.map(np.testing.assert_array_equal, resumed.policy.state, whole.policy.state)

    status, out, _ = here("eval", tmp_path, "--trust", "--eval-env-options.wage", 2.5)
    assert (status, out.split()[:2]) == (0, ["Return", "10.00"])


@pytest.mark.slow
def test_a_sweep_gives_each_member_its_value_and_all_one_evaluation():
    sweep = {"env.Wage": [2, 3], "learning_rate": [1e-3]}
    result = jrl.train(AGENT, Paid(), sweep=sweep, eval_env_options={"wage": 5}, **SMALL)
    last = [member.history[-1] for member in result.members]
    assert [member.settings["env.wage"] for member in result.members] == [2, 3]
    assert (column(last, "train/return"), column(last, "eval/return")) == ([8, 12], [20, 20])


@pytest.mark.slow
def test_a_curriculum_reaches_environments_on_another_device():
    settings = dict(env_device="cpu", curriculum=raise_wage, eval_env=Paid(7), eval_every=160)
    rows = jrl.train(AGENT, Paid(), **SMALL, **settings).history
    assert (column(rows, "train/return"), rows[-1]["eval/return"]) == ([4, 8, 12, 16, 20], 28)


class Toll(Paid):
    """Costs 1 a step, and its episodes last for three updates."""

    episode_length, adjustable = 12, ("level", "demotions", "ended", "clock")
    level = demotions = ended = clock = 0.0

    def step(self, key, x, action):
        return x, jrl.Outcome(x + self.level + self.demotions + self.ended + self.clock, -1.0)


def promote(values, progress, episodes):
    return {
        "level": values["level"] + (episodes["return"] > -20),
        "demotions": jnp.where(episodes["return"] > -20, 0, values["demotions"] + 1),
        "ended": values["ended"] + episodes["count"],
        "clock": progress,
    }


def test_a_rule_hears_of_each_episode_once_and_progress_never_goes_back(tmp_path):
    settings = SMALL | dict(total_steps=128, eval_every=0, curriculum=promote, stagger=False)
    settings |= dict(fuse=False, tensorboard=False)
    jrl.train(AGENT, Toll, run_dir=tmp_path, **settings)
    rows = jrl.train(resume=tmp_path, total_steps=224).history
    assert column(rows, "env/level") == [0, 0, 1, 1, 1, 2, 2]
    assert column(rows, "env/demotions") == [0] * 7
    assert column(rows, "env/ended") == [0, 0, 8, 8, 8, 16, 16]
    assert column(rows, "env/clock") == [0.25, 0.5, 0.75, 1, 1, 1, 1]


class Steep(Paid):
    """Pays 1 a step at level 0, and nothing above it. An episode lasts for ten updates."""

    episode_length, adjustable, level = 40, ("level",), 0.0

    def step(self, key, x, action):
        return x, jrl.Outcome(x, self.level < 0.5)


class Lucky(Steep):
    """One episode in eight succeeds at once, and the others run out of time."""

    def reset(self, key):
        return jax.random.bernoulli(key, 1 / 8), jnp.zeros(1)

    def step(self, key, succeeds, action):
        return succeeds, jrl.Outcome(jnp.full(1, self.level), 40.0 * succeeds, succeeds)


@pytest.mark.slow
@pytest.mark.parametrize("env, level", [(Steep, 1), (Lucky, 0)])
def test_a_level_is_judged_by_a_fair_sample_of_its_own_episodes(env, level):
    """With staggered episodes, of which some end in every update."""

    def next_level(values, progress, episodes):
        return {"level": values["level"] + (episodes["return"] > 20)}

    settings = SMALL | dict(num_envs=512, total_steps=512 * 160, log_every=None, eval_every=0)
    assert (
        jrl.train(AGENT, env, curriculum=next_level, **settings).history[-1]["env/level"] == level
    )


class Counting(Paid):
    def step(self, key, x, action):
        return x, jrl.Outcome(x, self.wage, metrics={"count": 1.0})


class Baked(Paid):
    def __init__(self):
        self.wage, self.pay = 1, 2

    def step(self, key, x, action):
        return x, jrl.Outcome(x, self.pay)


@pytest.mark.parametrize(
    "env, settings, message",
    [
        (Paid(), dict(curriculum=lambda v, p, e: {"wages": p}), "Did you mean 'wage'"),
        (Paid(), dict(curriculum=lambda v, p, e: None), "must come as a dict"),
        (Paid(), dict(curriculum=lambda v, p, e: {"wage": jnp.ones(2)}), r"shape \(\)"),
        (Paid(), dict(curriculum=lambda v, p, e: v if p > 0.5 else v), "jnp.where"),
        (
            Paid(),
            dict(curriculum=lambda v, p, e: e["reward"]),
            "have count, double, length, return",
        ),
        (Counting(), dict(curriculum=lambda v, p, e: v), "Rename the metric"),
        (Paid(), dict(curriculum=lambda v: v), r"\(values, progress, episodes\)"),
        ("classic/Pendulum-v1", dict(curriculum=raise_wage), "this one has none"),
        (Paid(), dict(sweep={"env.pay": [1, 2]}), "Unknown adjustable value 'pay'"),
        (Baked(), dict(sweep={"env.wage": [1, 2]}), "never reads wage"),
        (Paid("high"), {}, "Paid.wage must be a number"),
        (
            Paid(),
            dict(eval_env="classic/Pendulum-v1"),
            r"float32\[3\], and the policy's are float32\[2\]",
        ),
        (Paid(), dict(eval_env_options={"tax": 1}), "for evaluation cannot be built.*'tax'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(env, settings, message, tmp_path):
    with pytest.raises(jrl.UsageError, match=message):
        jrl.train(AGENT, env, run_dir=tmp_path / "run", **SMALL, **settings)
    assert not (tmp_path / "run" / "config.json").exists()


class Ladder(jrl.Env):
    """Each episode starts a rung above the last. An action of 1 makes the physics diverge."""

    action_space, episode_length = jrl.Discrete(2), 2
    adjustable, rung = ("rung",), 1.0

    def reset(self, key):
        return {"level": jnp.zeros(()), "unseen": jnp.zeros(())}, jnp.zeros(())

    def restart(self, key, state):
        level = state["level"] + self.rung + state["unseen"]
        return {"level": level, "unseen": jnp.zeros(())}, level

    def step(self, key, state, action):
        obs = jnp.where(action == 1, jnp.nan, state["level"])
        return state | {"unseen": state["unseen"] + 0.25}, jrl.Outcome(obs, 0.0)


@pytest.mark.parametrize("fuse", [True, False])
def test_restart_sees_the_last_state_unless_that_diverged(fuse):
    envs, key, seen = jrl.Vectorize(jrl.make(Ladder, fuse=fuse), 2), jax.random.key(0), []
    (state, _), step = envs.reset(key), jax.jit(envs.step)
    for action in ([0, 0], [0, 0], [0, 1], [0, 0], [0, 0]):
        state, transition = step(key, state, jnp.array(action), {"rung": 10})
        seen.append(transition.obs.tolist())
    assert envs.is_fused() == fuse
    assert seen == [[0, 0], [10.5, 10.5], [10.5, 0], [21, 0], [21, 10.5]]
