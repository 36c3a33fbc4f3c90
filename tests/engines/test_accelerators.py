"""What the training step becomes on a GPU or a TPU. Lowering it needs neither."""

import re

import jax
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import PPO, SAC

AGENTS = [PPO(), SAC(buffer_size=1000, n_steps=3, actor_every=2)]


@pytest.fixture(scope="module")
def ants():
    # Networks may multiply at low precision. The physics is traced here, and must not follow them.
    with jax.default_matmul_precision("bfloat16"):
        return jrl.Vectorize(jrl.make("brax/ant", backend="spring"), 64)


def lower(function, platform, *args):
    """The program's text. Only arrays cross its boundary, since `jax.export` serialises the rest."""
    leaves, tree = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves))))
    return jax.export.export(flat, platforms=[platform])(*leaves).mlir_module()


def calls_out(text):
    """The targets of custom calls: host callbacks, our kernels and vendors' libraries are all such."""
    return set(re.findall(r'custom_call @"?([\w.$]+)', text))


@pytest.mark.parametrize("platform", [pytest.param("cuda", marks=pytest.mark.slow), "tpu"])
@pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: type(agent).__name__)
def test_the_whole_step_stays_on_the_device(ants, agent, platform):
    state = jax.eval_shape(lambda: jrl.init(agent, ants, jax.random.key(0), 10))
    text = lower(lambda state: jrl.train_step(agent, ants, state), platform, state)
    assert "stablehlo.while" in text and "stablehlo.dot_general" in text
    assert calls_out(text) <= {"cu_threefry2x32_ffi"}
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)\b", text)


def test_the_same_search_finds_the_kernel_on_a_cpu():
    envs = jrl.Vectorize("classic/Pendulum-v1", 4)
    assert calls_out(jax.jit(envs.reset).lower(jax.random.key(0)).as_text())


def test_physics_multiplies_at_full_precision_whatever_the_networks_use(ants):
    def step(key):
        return ants.step(key, ants.reset(key)[0], ants.action_space.sample(key, (ants.num_envs,)))

    with jax.default_matmul_precision("bfloat16"):
        text = lower(step, "tpu", jax.random.key(0))
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
