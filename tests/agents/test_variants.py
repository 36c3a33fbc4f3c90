"""A subclass that changes one method keeps all that is built around the agent."""

import functools
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu import export
from jaxrl_gpu.agents import PPO
from tests import probes
from tests.commands import saved_arrays

ENV = probes.batch(probes.Aim(), 1).env
SIZES = dict(total_steps=6400, num_envs=16, eval_every=0, report=False)


class Gentle(PPO):
    effort: float = 0.0

    def loss(self, params, state, batch):
        loss, metrics = super().loss(params, state, batch)
        action = self.distribution(params, state.spec, batch).mode()
        effort = state.spec.masked_mean(batch.valid)(jnp.sum(action**2, axis=1))
        return loss + self.effort * effort, metrics | {"effort": effort}


@pytest.mark.slow
def test_an_added_term_is_swept_logged_resumed_and_exported(tmp_path):
    optimizer = functools.partial(optax.adamw, weight_decay=1e-3)
    agent = Gentle(hidden_sizes=(8,), num_minibatches=2, learning_rate=0.02, optimizer=optimizer)
    settings = SIZES | {"sweep": {"effort": [0, 100]}}
    free, held = jrl.train(agent, ENV, run_dir=tmp_path / "whole", **settings).members
    assert held.history[-1]["learn/effort"] < 0.1 * free.history[-1]["learn/effort"]

    jrl.train(agent, ENV, run_dir=tmp_path / "parts", callback=lambda *_: True, **settings)
    jrl.train(env=ENV, resume=tmp_path / "parts")
    assert saved_arrays(tmp_path / "parts") == saved_arrays(tmp_path / "whole")

    torch = pytest.importorskip("torch")
    policy = jrl.load_policy(tmp_path / "parts", member=0, trust=True)
    found = export.to_torch(policy)(torch.ones(1, 1))
    np.testing.assert_allclose(found, free.policy([[1.0]]), atol=1e-5)


def test_a_policy_loads_untrusted_whatever_its_optimizer(tmp_path):
    agent = PPO(hidden_sizes=(), optimizer=lambda rate: optax.sgd(rate, momentum=0.9))
    policy = probes.untrained(agent, probes.batch(probes.Aim(), 1))
    policy.save(tmp_path / "policy")
    assert jrl.load_policy(tmp_path / "policy")([0.5]) == policy([0.5])


@pytest.mark.parametrize(
    "hint",
    [
        float | None,
        typing.Optional[float],  # noqa: UP045
        "None | float",
        "Optional[float]",
        "typing.Union[float, None]",
    ],  # noqa: UP045
)
def test_every_spelling_of_an_optional_float_is_a_leaf(hint):
    variant = type("Variant", (PPO,), {"__annotations__": {"extra": hint}, "extra": 0.123})
    assert 0.123 in jax.tree.leaves(variant())
