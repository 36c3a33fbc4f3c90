"""Our environments in other people's learners."""

import importlib
import warnings

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import vector as wrappers
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_gpu as jrl
from jaxrl_gpu import interop
from jaxrl_gpu.interop import GymnasiumEnv, GymnasiumVectorEnv
from tests import probes
from tests.envs.host.simulators import TorchCounter

COUNTER = probes.batch(probes.Counter(3), 1).env


class Wide(jrl.Env):
    """Large enough that no library copies its arrays for its own reasons."""

    action_space, episode_length = jrl.Box(-1.0, 1.0, (2,)), 2

    def __init__(self, width=1000):
        self.width = width

    def reset(self, key):
        return 0.0, {"wide": jnp.zeros(self.width), "draw": jax.random.uniform(key)}

    def step(self, key, count, action):
        obs = {"wide": jnp.full(self.width, count + 1), "draw": action[0]}
        return count + 1, jrl.Outcome(obs, action[1])


NARROW = probes.batch(Wide(1), 1).env


@pytest.mark.parametrize(
    "name", ["classic-CartPole-v1", pytest.param("classic-Pendulum-v1", marks=pytest.mark.slow)]
)
def test_an_id_passes_gymnasiums_checker(name):
    env = gymnasium.make(f"jaxrl_gpu.interop.ids:jaxrl_gpu/{name}", render_mode="rgb_array")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", message=".*(infinity|symmetric and normalized)")
        check_env(env.unwrapped)
    env.reset(seed=0)
    assert env.render().shape == (360, 480, 3)
    envs = gymnasium.make_vec(f"jaxrl_gpu/{name}", 3)
    assert isinstance(envs, GymnasiumVectorEnv) and envs.reset(seed=0)[0] in envs.observation_space


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"jax_arrays": True}], ids=str)
def test_one_environment_ends_on_its_last_observation(options):
    env = GymnasiumEnv(COUNTER, **options)
    with pytest.raises(jrl.UsageError, match="reset first"):
        env.step(0)
    for _ in range(2):
        first, steps = env.reset()[0], [env.step(1) for _ in range(3)]
        assert [first.item(), *(step[0].item() for step in steps)] == [0, 1, 2, 3]
        assert steps[-1][1:] == (1, False, True, {"diverged": False, "episode/twos": 6})
    assert isinstance(first, jax.Array if "jax_arrays" in options else np.ndarray)


@pytest.mark.parametrize("size", [3, 130], ids=["direct", "through XLA"])
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_both_auto_reset_modes_equal_gymnasiums_own(mode, size):
    ours = GymnasiumVectorEnv(COUNTER, size, autoreset_mode=mode)
    makers = [lambda: GymnasiumEnv(COUNTER)]
    theirs = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=ours.metadata["autoreset_mode"])
    assert ours.reset(seed=0)[0][-1] == theirs.reset(seed=0)[0]
    for _ in range(9):
        (*a, info), (*b, expected) = ours.step(np.zeros(size, int)), theirs.step([0])
        assert [x[-1].item() for x in a] == [x.item() for x in b]
        assert set(info) == set(expected)
        if "final_obs" in expected:
            assert info["final_obs"][-1] == expected["final_obs"][0] == 3


def test_gymnasiums_vector_wrappers_work():
    envs = GymnasiumVectorEnv(COUNTER, 3)
    envs = wrappers.NormalizeReward(
        wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))
    )
    envs.reset(seed=0)
    infos = [envs.step(envs.action_space.sample())[4] for _ in range(7)]
    assert [i["episode"]["r"].tolist() for i in infos if "episode" in i] == [[3, 3, 3]] * 2


def test_seeds_and_partial_resets():
    envs = GymnasiumVectorEnv(NARROW, 3, autoreset_mode="disabled")
    zero, one, again = (envs.reset(seed=seed)[0]["draw"] for seed in (0, 1, 0))
    assert len({*zero, *one}) == 6 and (zero == again).all()
    assert envs.reset(seed=[7, 8, 7])[0]["draw"][0] == GymnasiumEnv(NARROW).reset(seed=7)[0]["draw"]
    envs.step(np.zeros((3, 2)))
    assert envs.reset(options={"reset_mask": np.array([1, 0, 1], bool)})[0]["wide"][
        :, 0
    ].tolist() == [0, 1, 0]
    assert envs.step(np.zeros((3, 2)))[3].tolist() == [False, True, False]
    with pytest.raises(jrl.UsageError, match=r"shape \(3, 2\), not \(2, 3\)"):
        envs.step(np.zeros((2, 3)))


@pytest.mark.parametrize("name", ["GymnasiumVectorEnv", "SB3VecEnv", "TorchVectorEnv"])
@pytest.mark.parametrize(
    "fuse", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["direct", "through XLA"]
)
def test_observations_handed_out_are_the_callers_own(name, fuse):
    module = {"SB3VecEnv": "stable_baselines3", "TorchVectorEnv": "torch"}.get(name, "numpy")
    library = pytest.importorskip(module)
    # A kernel's buffers are used again at any width. XLA's are shared only if they are large.
    task = probes.batch(Wide, 1, fuse, episode_length=9, width=1 if fuse else 1000).env
    envs = getattr(interop, name)(task, 3)
    actions = (library if module == "torch" else np).ones((4, 3)).T[:, ::2] / 2  # strided
    first = envs.reset()
    (first if name == "SB3VecEnv" else first[0])["wide"] += 100
    kept = envs.step(actions)[0]
    spoiled = envs.step(actions)[0]
    spoiled["wide"] += 100
    obs, reward = envs.step(actions)[:2]
    assert (kept["wide"] == 1).all() and (obs["wide"] == 3).all() and (reward == 0.5).all()


def test_threads_that_share_a_batch_give_what_xla_gives(monkeypatch):
    monkeypatch.setattr("jaxrl_gpu.kernels.backends.cpu.direct.cores", lambda: 3)
    monkeypatch.setattr("jaxrl_gpu.kernels.backends.cpu.direct._OPERATIONS_PER_THREAD", 1)
    task, actions = jrl.make("classic/CartPole-v1"), np.arange(101) % 2
    both = [interop.GymnasiumVectorEnv(task, 101, jax_arrays=flag) for flag in (False, True)]
    for envs in both:
        envs.reset(seed=0)
    for _ in range(15):
        np.testing.assert_equal(*(jax.device_get(envs.step(actions)[:4]) for envs in both))


def test_a_state_may_hold_a_key():
    class Keyed(probes.Noise):
        def reset(self, key):
            return key, jnp.zeros(1)

        def step(self, key, own, action):
            return jax.random.split(own)[0], jrl.Outcome(jax.random.uniform(own, (1,)), 0.0)

        def render(self, pose):
            return np.full((2, 2, 3), pose, np.uint8)

        def pose(self, own):
            return jax.random.randint(own, (), 1, 255)

    env = GymnasiumEnv(probes.batch(Keyed(), 1).env, render_mode="rgb_array")
    env.reset(seed=0)
    assert len({env.step(0)[0].item() for _ in range(5)}) == 5 and env.render().all()


def test_torch_tensors_follow_isaac_labs_convention():
    torch = pytest.importorskip("torch")
    envs = interop.TorchVectorEnv(COUNTER, 2)
    envs.reset(seed=0)
    obs, reward, terminated, truncated, info = [
        envs.step(torch.zeros(2, dtype=int)) for _ in range(3)
    ][-1]
    assert (obs.dtype, truncated.dtype, obs.device) == (torch.float32, torch.bool, envs.device)
    assert (obs[0], info["final_obs"][0], reward[0], terminated[0], truncated[0]) == (0, 3, 1, 0, 1)


@pytest.mark.slow
def test_sb3s_ppo_learns_cartpole():
    sb3 = pytest.importorskip("stable_baselines3")
    envs = interop.SB3VecEnv("classic/CartPole-v1", 16, render_mode="rgb_array")
    model = sb3.PPO(
        "MlpPolicy", envs, 2e-3, n_steps=64, batch_size=256, n_epochs=6, seed=0, device="cpu"
    )
    model.learn(25_000)
    evaluation = importlib.import_module("stable_baselines3.common.evaluation")
    assert evaluation.evaluate_policy(model, envs, 16)[0] > 250
    assert model.ep_info_buffer[-1]["r"] == model.ep_info_buffer[-1]["l"]
    assert envs.render("rgb_array").shape == (4 * 360, 4 * 480, 3)


def test_sb3s_interface():
    pytest.importorskip("stable_baselines3")
    envs = interop.SB3VecEnv(COUNTER, 2)
    envs.reset()
    obs, _, done, infos = [envs.step(np.zeros(2)) for _ in range(3)][-1]
    assert (obs[1], done[1], infos[1]["terminal_observation"], infos[1]["TimeLimit.truncated"]) == (
        0,
        1,
        3,
        1,
    )
    assert envs.get_attr("terminate_at") == [np.inf] * 2 and not envs.has_attr("nothing")
    envs.set_attr("note", 5)
    assert envs.get_attr("note", 1) == [5]
    with pytest.raises(jrl.UsageError, match="compiled into the step"):
        envs.set_attr("terminate_at", 1)

    envs = interop.SB3VecEnv(NARROW, 3)
    draws = [(envs.seed(seed), envs.reset()["draw"])[1] for seed in (0, 1, 0)]
    assert len({*draws[0], *draws[1]}) == 6
    assert_array_equal(draws[0], draws[2])


@pytest.mark.parametrize("final", [True, False])
def test_sb3_takes_a_torch_simulator(final):
    pytest.importorskip("stable_baselines3")
    envs = interop.SB3VecEnv(TorchCounter(final))
    envs.reset()
    _, reward, done, infos = [envs.step(np.full((2, 1), 0.5)) for _ in range(3)][-1]
    assert done.tolist() == [True, False] and infos[0]["episode"]["r"] == 1.5
    assert infos[0]["terminal_observation"]["policy"] == (3 if final else 2)
    assert_allclose(reward, 0.5)


@pytest.mark.slow
def test_sb3s_ppo_trains_on_a_torch_simulator():
    sb3 = pytest.importorskip("stable_baselines3")
    envs = interop.SB3VecEnv(TorchCounter(True))
    model = sb3.PPO("MultiInputPolicy", envs, n_steps=8, batch_size=8, n_epochs=1)
    assert model.learn(16).num_timesteps == 16
