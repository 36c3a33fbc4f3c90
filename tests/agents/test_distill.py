import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, Distill, Spec
from jaxrl_gpu.core import loop
from jaxrl_gpu.envs.wrappers import ObservationNoise
from tests import probes
from tests.agents.test_contract import oracle_for
from tests.commands import here, saved_arrays

SMALL = dict(hidden_sizes=(16,), num_minibatches=2, learning_rate=1e-2)
SIZES = dict(num_envs=32, eval_every=0, report=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is no checkpoint")
def test_a_students_run_is_whole_without_its_teachers(tmp_path):
    """The teacher's optimiser is one that no run could name."""
    teacher, env = tmp_path / "the teacher", "classic/CartPole-v1"
    agent = PPO(optimizer=lambda rate: optax.sgd(rate), gru_size=2, **SMALL)
    jrl.train(agent, env, total_steps=512, run_dir=teacher, **SIZES)
    flags = "--env", env, "--agent", "Distill", "--agent.teacher", teacher, "--num-envs", 8
    flags += "--total-steps", 1024, "--eval-every", 0, "--no-report", "--checkpoint-every", 512
    whole, half, none = (tmp_path / name for name in ("whole", "half", "none"))
    assert here("train", *flags, "--run-dir", whole)[0] == 0
    for copy, lost in ((half, "checkpoints/1024"), (none, "checkpoints")):
        shutil.rmtree(shutil.copytree(whole, copy) / lost)

    jrl.train(resume=none)  # with no checkpoint, it needs the teacher's directory again
    assert saved_arrays(none) == saved_arrays(whole)
    shutil.rmtree(teacher)
    assert here("train", "--resume", half)[0] == 0
    assert saved_arrays(half) == saved_arrays(whole)
    assert here("train", *flags[:8], "--resume", half, "--total-steps", 1024)[0] == 0
    assert jrl.load_policy(half)(np.zeros(4)) in (0, 1)
    shutil.rmtree(none / "checkpoints")
    with pytest.raises(jrl.UsageError, match="The teacher cannot be loaded.*the teacher"):
        jrl.train(resume=none)


class Told(probes.Recall):
    """The cue stays in sight of whoever reads the privileged entry."""

    def reset(self, key):
        state, obs = super().reset(key)
        return state, {"seen": obs, "privileged": state[0].astype(jnp.float32)}

    def step(self, key, state, action):
        state, outcome = super().step(key, state, action)
        obs = {"seen": outcome.obs, "privileged": state[0].astype(jnp.float32)}
        return state, outcome._replace(obs=obs)


class Insider(probes.Fixed):
    def act(self, state, key, carry, obs, explore):
        return None, obs["privileged"].astype(jnp.int32), None


@pytest.mark.slow
def test_a_recurrent_student_remembers_what_its_teacher_is_told():
    envs = probes.batch(Told(), 1)
    student = Distill(teacher=probes.untrained(Insider(), envs), gru_size=8, **SMALL)
    result = jrl.train(student, envs.env, total_steps=30_000, num_envs=32)
    assert result.history[-1]["eval/return"] == 1
    carry, _ = result.policy.step(result.policy.initial_carry(), {"seen": [[-1.0, 0], [1.0, 0]]})
    assert result.policy.step(carry, {"seen": np.zeros((2, 2))})[1].tolist() == [0, 1]


def test_a_student_that_sees_noise_is_taught_from_the_clean_observation():
    """x is uniform on ±1 and the noise has the same variance, so the best linear guess halves it."""
    teacher = oracle_for(loop.spec_of(probes.batch(probes.Aim(), 1), 1))
    noisy = ObservationNoise(probes.Aim(), 3**-0.5, keep_clean=True)
    student = Distill(teacher=teacher, teacher_key="privileged", **SMALL | {"hidden_sizes": ()})
    policy = jrl.train(student, noisy, total_steps=100_000, **SIZES).policy
    np.testing.assert_allclose(policy({"noisy": [[-1.0], [1.0]]}), [[4], [6]], atol=0.1)


def test_a_teacher_that_does_not_fit_is_refused():
    one, box = jax.ShapeDtypeStruct((1,), jnp.float32), jrl.Box(-1, 1, (1,))
    teacher = oracle_for(Spec(one, box, 1, 1))
    for student, obs, space, message in (
        (Distill(), one, box, "needs a teacher"),
        (Distill(teacher=3), one, box, "a run directory or a policy"),
        (Distill(teacher=teacher), one, jrl.Box(-2, 2, (1,)), "same action space"),
        (Distill(teacher=teacher), {"a": one, "b": one}, box, "name it in teacher_key"),
        (Distill(teacher=teacher), jax.ShapeDtypeStruct((1,), jnp.int32), box, "teacher reads"),
        (Distill(teacher=oracle_for(Spec((one,), box, 1, 1))), (one, one), box, "teacher reads"),
        (Distill(teacher=teacher, teacher_key="clen"), {"clean": one}, box, "mean 'clean'"),
    ):
        with pytest.raises(jrl.UsageError, match=message):
            student.check(Spec(obs, space, 8, 1))
