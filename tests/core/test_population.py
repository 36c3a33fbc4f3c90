import numpy as np
import pytest
from scipy import stats

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, SAC
from jaxrl_gpu.core import population
from jaxrl_gpu.engines import programs
from tests import probes
from tests.commands import TINY, here, rows, saved_arrays, untimed, weights

ENV = probes.batch(probes.Aim(), 1).env
AGENTS = {
    "PPO": PPO(hidden_sizes=(8,), num_minibatches=2, rollout_length=4),
    "SAC": SAC(
        hidden_sizes=(8,), batch_size=16, buffer_size=200, warmup_steps=32, rollout_length=4
    ),
}
SIZES = dict(
    total_steps=1600, num_envs=8, eval_episodes=16, log_every=160, eval_every=800, report=False
)
SWEEP = dict(num_seeds=2, seed=5, sweep={"learning_rate": [0.0, 0.02, 1e30]})


@pytest.fixture(scope="module", params=["PPO", pytest.param("SAC", marks=pytest.mark.slow)])
def run(request, tmp_path_factory):
    with pytest.warns(UserWarning, match="member [45] became NaN.*others continue"):
        return jrl.train(
            AGENTS[request.param], ENV, run_dir=tmp_path_factory.mktemp("sweep"), **SIZES, **SWEEP
        )


def test_a_member_trains_as_it_would_alone(run):
    member = run.members[3]
    assert (member.seed, member.settings, run.stepping) == (
        6,
        {"learning_rate": 0.02},
        "fused kernel on the CPU",
    )
    alone = jrl.train(member.policy.agent, ENV, seed=6, callback=lambda *_: True, **SIZES)
    assert untimed(member.history)[0] == pytest.approx(
        untimed(alone.history)[0] | {"member": 3}, rel=1e-3, abs=1e-5
    )


def test_failed_members_are_marked_and_the_settings_ranked(run):
    assert [member.failed for member in run.members] == [False] * 4 + [True] * 2
    assert untimed(run.history)[-1] == {"step": 1600, "member": 5, "diverged": 1}
    assert [(r.settings["learning_rate"], r.failed) for r in run.ranking] == [
        (0.02, []),
        (0, []),
        (1e30, [4, 5]),
    ]
    returns = [member.history[-1]["eval/return"] for member in run.members[2:4]]
    interval = stats.ttest_1samp(returns, 0).confidence_interval()
    assert run.ranking[0][1:4] == pytest.approx((np.mean(returns), *interval))
    assert run.policy is run.members[2 + np.argmax(returns)].policy


def test_each_members_policy_loads(run):
    for k in (1, 2):
        loaded = jrl.load_policy(run.run_dir, member=k)
        assert weights(loaded) == weights(run.members[k].policy)
        assert loaded.agent == run.members[k].policy.agent
    assert weights(jrl.load_policy(run.run_dir)) == weights(run.policy)
    for member, message in ((4, "became NaN"), (6, "members are 0 to 5")):
        with pytest.raises(jrl.UsageError, match=message):
            jrl.load_policy(run.run_dir, member=member)


@pytest.mark.filterwarnings("ignore:The weights of member")
def test_the_whole_population_resumes_exactly(run, tmp_path):
    agent = AGENTS[type(run.policy.agent).__name__]
    jrl.train(
        agent, ENV, run_dir=tmp_path, callback=lambda row, _: row["step"] > 500, **SIZES, **SWEEP
    )
    with pytest.raises(jrl.UsageError, match="num_seeds was 2"):
        jrl.train(env=ENV, resume=tmp_path, num_seeds=3)
    jrl.train(env=ENV, resume=tmp_path)
    assert saved_arrays(tmp_path) == saved_arrays(run.run_dir)
    assert untimed(rows(tmp_path)) == untimed(run.history)


@pytest.mark.slow
def test_a_populations_buffers_are_written_in_place():
    def temporary(buffer_size):
        layout = programs.Layout(jrl.Vectorize(ENV, 4), 1, population=True)
        jitted = programs.Programs(layout)
        agent, seed, values = population.stack(
            AGENTS["SAC"].replace(buffer_size=buffer_size), population.members_of(0, 2, {})
        )
        state = jitted.init.eval_shape(agent, seed, values)
        lowered = jitted.chunk.lower(agent, state, jitted.totals_shape(agent, state), 1)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary(10**6) < 10**6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sweep.num-minibatches 2 4", "num_minibatches fixes a shape"),
        ("--sweep.num_envs 8,16", "num_envs fixes a shape"),
        ("--sweep.gama 0.9", "Did you mean 'gamma'"),
        ("--sweep.gamma 0.9 2", "gamma must be a number"),
        ("--sweep.gamma high low", "needs distinct numbers"),
        ("--num-seeds 1B", "num_seeds is 1,000,000,000, and can be at most 100,000"),
        ("--num-seeds 100k --sweep.gamma 0.9 1", "num_seeds × the points of the sweep is 200,000"),
        ("--sweep gamma=0.5,0.9", "A sweep is written as"),
        ("--sweep.gamma", "A sweep is written as"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_by_name(tmp_path, flags, message):
    status, _, err = here("train", *TINY, "--run-dir", tmp_path / "run", *flags.split())
    assert status == 2 and message in err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_command_prints_the_ranking(tmp_path):
    flags = (
        "--total-steps 256 --num-seeds 2 --sweep.gamma 0.5 0.9 --sweep.clip 0.1,0.3 --deterministic"
    )
    status, out, _ = here("train", *TINY, "--run-dir", tmp_path, *flags.split())
    assert status == 0 and "8 × PPO" in out and "6-7      gamma=0.9, clip=0.3" in out
    assert 'class="band"' in (tmp_path / "report.html").read_text()


def test_a_failed_member_ranks_with_the_worst_return_ever_logged():
    def evaluated(step, member, value):
        return {"step": step, "member": member, "eval/return": value, "eval/diverged": 0}

    history = [evaluated(1, 0, 2.0), evaluated(1, 1, 4.0), evaluated(2, 0, 10.0)]
    history.append({"step": 2, "member": 1, "diverged": 1})
    (rank,) = population.ranking(population.members_of(0, 2, {}), history)
    assert (rank.iqm, rank.failed) == (6, [1])


def test_a_ranking_rests_on_no_earlier_evaluation():
    def row(step, member, **values):
        return {"step": step, "member": member, "train/return": -member} | values

    def evaluated(step, *returns):
        found = [{} if value is None else {"eval/return": value} for value in returns]
        return [row(step, k, **own, **{"eval/diverged": 0}) for k, own in enumerate(found)]

    earlier = evaluated(1, 5, 9)
    assert population.best_member(earlier, 2) == 1
    assert population.best_member(earlier + evaluated(2, 4, None), 2) == 0
    assert population.last_returns([*earlier, row(2, 0), row(2, 1)]) == {0: 0, 1: -1}


@pytest.mark.filterwarnings("ignore:The weights of member")
def test_a_population_that_stops_between_evaluations_is_evaluated_there(run):
    agent, stop = AGENTS[type(run.policy.agent).__name__], lambda row, _: row["step"] == 960
    stopped = jrl.train(agent, ENV, callback=stop, **SIZES, **SWEEP)
    evaluated = jrl.train(agent, ENV, callback=stop, **SIZES | {"eval_every": 960}, **SWEEP)
    assert "eval/return" not in stopped.history[-3] and stopped.ranking[:2] == evaluated.ranking[:2]
    worst = min(row.get("eval/return", np.inf) for row in stopped.history)
    assert stopped.ranking[2].failed == [4, 5] and stopped.ranking[2].iqm == worst
