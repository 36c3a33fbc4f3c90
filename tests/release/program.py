"""A user's program, written against release 0.1.0, that uses all of its public API.

Later releases must run it as it stands: add to it, but do not mend it to suit a change.
Each area takes a scratch directory.
"""

import json
import os
import socket
import subprocess
import sys
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from pytest import approx

import jaxrl_gpu as jrl
from jaxrl_gpu import envs, export, interop
from jaxrl_gpu.agents import PPO, SAC, Agent, Rollout, Spec
from jaxrl_gpu.envs import Canvas, Transition
from jaxrl_gpu.networks import MLP, ConvEncoder, flatten
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.replay import Replay, Sample
from tests.commands import here

KEY = np.array([0, 7], np.uint32)
ONES = np.ones((2, 1), np.float32)


class Walk(jrl.Env):
    """Pays for the distance walked, so that every return can be worked out by hand."""

    action_space = jrl.Box(low=-2.0, high=2.0, shape=(1,))
    episode_length, dt = 4, 0.1

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, key):
        return jnp.zeros(1), self.see(jnp.zeros(1))

    def step(self, key, state, action):
        x, pay, steps = state + action, self.pay * action[0], {"steps": 1.0}
        return x, jrl.Outcome(
            obs=self.see(x), reward=pay, terminated=x[0] > 9, truncated=False, metrics=steps
        )

    def see(self, x):
        return x

    def render(self, pose):
        canvas = Canvas(width=20, centre=(0, 1))
        canvas.line(points=[(0, 1), (pose[0], 1)], thickness=1, colour="red")
        return canvas.pixels()


class WatchedWalk(Walk):
    def see(self, x):
        return {"x": x, "secret": -x, "image": jnp.full((3, 3, 1), 255, jnp.uint8)}


class Ramp(Agent):
    """Its action rises by `rate` with every update."""

    rate: float = 0.125
    rollout_length: int = 4

    def init(self, key, spec):
        return {"spec": spec, "push": jnp.zeros(1)}, None

    def act(self, state, key, carry, obs, explore):
        return carry, 0 * obs + state["push"], None

    def learn(self, state, memory, key, rollout):
        spec = state["spec"]
        reward = spec.mean(tree=spec.masked_mean(valid=rollout.valid)(rollout.reward))
        return state | {"push": state["push"] + self.rate}, memory, {"reward": reward}


def near(actual, expected, tolerance=1e-5):
    return np.allclose(actual, expected, atol=tolerance) and np.size(actual) > 0


def is_drawn(image):
    return image.shape == (360, 480, 3) and image[180, 240].tolist() == [255, 0, 0]


def command(line, *paths):
    status, out, err = here(*line.split(), *paths)
    assert status == 0, err
    return out


def spaces_and_environments(scratch):
    box, choice = Walk.action_space, jrl.Discrete(n=3)
    assert (box.shape, box.size, box.bounded, box.dtype) == ((1,), 1, True, np.float32)
    assert (box.low, box.high, box.from_agent(action=np.array([0.5]))) == (-2, 2, 1)
    assert (choice.n, choice.shape, choice.from_agent(action=2)) == (3, (), 2)
    assert box.sample(key=KEY, batch=(5,)).shape == (5, 1)
    assert set(choice.sample(key=KEY, batch=(64,)).tolist()) == {0, 1, 2}
    assert (envs.Env, envs.Outcome, envs.Vectorize) == (jrl.Env, jrl.Outcome, jrl.Vectorize)
    assert (envs.make, envs.check_env) == (jrl.make, jrl.check_env)

    env = jrl.make(env=Walk, episode_length=4, action_repeat=2, fuse=False, pay=3.0)
    state, outcome = env.step(key=KEY, state=env.reset(key=KEY)[0], action=ONES[0])
    assert (outcome.obs, outcome.reward, outcome.metrics, env.dt) == (1, 3, {"steps": 1}, 0.1)
    assert is_drawn(env.render(pose=np.asarray(env.pose(state=state))))

    batch = jrl.Vectorize(env=env, num_envs=2)
    assert not batch.fused and "XLA" in batch.path
    assert (batch.num_envs, batch.obs_shape.shape, batch.action_space) == (2, (1,), box)
    step, (start, _) = jax.jit(batch.step), batch.reset(key=KEY)
    state, first = step(KEY, start, ONES)
    assert near(batch.pose(state=state), 2) and near(first.reward, 6) and not first.done.any()
    _, last = jax.jit(lambda: batch.step(key=KEY, state=state, action=ONES))()
    assert near(last.obs, 0) and near(last.next_obs, 4) and last.completed.all()
    assert near(last.episode.reward, 12) and near(last.episode.metrics["steps"], 4)
    _, early = step(KEY, batch.stagger(state=start), ONES)
    assert early.truncated.tolist() == [False, True] and not early.completed.any()
    _, broken = step(KEY, start, ONES * np.nan)
    assert broken.diverged.all() and not broken.valid.any()
    ended = Transition(
        obs=last.obs,
        next_obs=last.next_obs,
        reward=last.reward,
        terminated=~last.terminated,
        truncated=~last.truncated,
        valid=last.valid,
        episode=last.episode,
        diverged=broken.diverged,
    )
    assert ended.done.all() and not ended.completed.any()

    agreement = envs.check_fused(env=Walk(), num_envs=2, steps=3, tolerance=1e-4, seed=1)
    assert agreement.ok and agreement.median <= agreement.largest < agreement.tolerance == 1e-4
    assert jrl.check_fused is envs.check_fused
    with pytest.raises(jrl.UsageError, match="reward"):
        jrl.check_env(env=Walk(pay=np.nan), num_envs=2, steps=3, seed=1)


def kernels(scratch):
    def noisy(x):
        jax.debug.callback(lambda _: None, x)
        return x + 1

    with mock.patch.dict(os.environ, JAXRL_GPU_CACHE=str(scratch)):
        assert near(jax.vmap(jrl.fuse(function=lambda x: 17 * x + 4))(ONES), 21)
    assert any(scratch.iterdir()) or jax.default_backend() != "cpu"
    with pytest.warns(jrl.FuseWarning):
        assert near(jax.vmap(jrl.fuse(noisy))(ONES), 2)


def building_blocks(scratch):
    image = np.full((2, 3, 3, 1), 255, np.uint8)
    assert flatten(obs={"b": image, "a": 2 * ONES}).tolist() == [[2] + [1] * 9] * 2
    mlp = MLP(
        hidden_sizes=(4,),
        output_size=3,
        activation="tanh",
        output_scale=0.0,
        layer_norm=True,
        bfloat16=True,
    )
    assert jax.jit(mlp.init_with_output)(KEY, inputs=ONES)[0].tolist() == [[0, 0, 0]] * 2
    encoder = ConvEncoder(channels=(5,), kernel_sizes=(2,), strides=(1,), bfloat16=True)
    assert jax.jit(encoder.init_with_output)(KEY, obs=image)[0].shape == (2, 2 * 2 * 5)

    rows, valid = jnp.array([[1.0], [5.0], [99.0]]), jnp.array([True, True, False])
    seen = Normalizer.create(like=rows[0]).update(batch=rows, valid=valid, axis_name=None)
    assert (seen.count, seen.mean, seen.variance) == (2, 3, 4)
    assert near(seen.normalize(batch=rows, clip=2.0), [[-1], [1], [2]])
    assert near(Normalizer(count=2, mean=3.0, variance=4.0).restore(standardised=1.0), 5)

    obs, no = jnp.arange(2.0).reshape(2, 1, 1), jnp.zeros((2, 1), bool)
    rollout = Rollout(
        obs=obs,
        action=-obs,
        reward=jnp.ones((2, 1)),
        next_obs=obs + 1,
        terminated=no,
        truncated=no,
        valid=~no,
        extras="extras",
        carry="carry",
    )
    assert (rollout.extras, rollout.carry) == ("extras", "carry")
    replay = Replay.create(obs=obs[0, 0], action=obs[0, 0], capacity=8, num_envs=1)
    replay = replay.add(rollout=rollout).interrupt().add(rollout)
    assert (replay.size, replay.position, replay.steps, replay.capacity) == (4, 4, 4, 8)
    replay = Replay(rows=replay.rows, position=replay.position, steps=replay.steps, capacity=8)
    drawn = jax.jit(lambda: replay.sample(key=KEY, batch_size=16, gamma=0.5, n_steps=3))()
    x = drawn.obs[:, 0]
    expected = Sample(
        obs=drawn.obs,
        action=-drawn.obs,
        reward=1.5 - x / 2,
        next_obs=2,
        discount=(1 + x) / 4,
        valid=1,
    )
    assert all(map(near, drawn, expected)) and drawn.discount.shape == (16,)


def pure_functions(scratch):
    agent, batch = Ramp().replace(rate=0.25), jrl.Vectorize(Walk(), 2)
    state = jrl.init(agent=agent, envs=batch, key=KEY, num_updates=3, axis_name=None)
    assert state.memory is None and (state.spec.num_envs, state.spec.num_updates) == (2, 3)
    state, totals = jrl.train_step(agent=agent, envs=batch, state=state)
    assert (totals.updates, totals.episodes, totals.diverged) == (1, 2, 0)
    assert totals.episode == {"return": 0, "length": 8, "metrics/steps": 8}
    state, totals = jrl.train_steps(agent=agent, envs=batch, state=state, num_updates=2)
    assert totals.learner["reward"].tolist() == [0.5, 1] and state.updates == 3
    policy = state.policy(agent=agent)
    played = jrl.evaluate(policy=policy, envs=batch, key=KEY, episodes_per_env=2)
    assert played.returns.tolist() == [6] * 4 and played.valid.all()
    assert near(played.lengths, 4) and near(played.metrics["steps"], 4)

    shape, box = batch.obs_shape, batch.action_space
    spec = Spec(
        obs=shape, action_space=box, num_envs=2, num_updates=3, axis_name="d", num_devices=2
    )
    assert (spec.axis_name, spec.num_devices, spec.blank_obs(batch=5).shape) == ("d", 2, (5, 1))
    assert near(jax.vmap(lambda x: spec.sum(tree=x) + spec.mean(x), axis_name="d")(ONES), 3)

    agent.check(spec=state.spec)
    fresh, memory = agent.init(key=KEY, spec=state.spec)
    no = np.zeros((1, 2), bool)
    rollout = Rollout(ONES[None], ONES[None], ONES.T, ONES[None], no, no, ~no)
    trained, _, metrics = agent.learn(state=fresh, memory=memory, key=KEY, rollout=rollout)
    assert metrics == {"reward": 1} and agent.initial_carry(batch=2) is None
    assert agent.transfer(fresh=fresh, trained=trained) is trained
    policy = jrl.Policy(agent=agent, state=trained, spec=state.spec)
    assert policy(obs=[0.0]) == 0.5 and (policy.agent, policy.spec) == (agent, state.spec)
    assert policy.state["push"] == 0.25


def ppo(scratch):
    agent = PPO(
        hidden_sizes=(4,),
        activation="tanh",
        bfloat16=False,
        actor_keys=("x", "image"),
        critic_keys=("secret", "image"),
        encoder=ConvEncoder((2,), (3,), (1,)),
        actor_network=nn.Dense(4),
        critic_network=nn.Dense(4),
        learning_rate=0.01,
        schedule="anneal",
        final_rate_fraction=0.5,
        target_kl=0.02,
        gamma=0.9,
        gae_lambda=0.8,
        rollout_length=4,
        num_epochs=1,
        num_minibatches=1,
        clip=0.3,
        entropy_bonus=0.01,
        value_weight=1.0,
        max_grad_norm=0.5,
        reward_scale=2.0,
        normalize_obs=False,
        normalize_values=False,
        initial_log_std=-1.0,
        gru_size=3,
    )
    batch = jrl.Vectorize(WatchedWalk(), 16)

    @jax.jit
    def run(key):
        state, totals = jrl.train_steps(agent, batch, jrl.init(agent, batch, key, 8), 8)
        carry, action, _ = agent.act(
            state=state.agent, key=key, carry=state.carry, obs=state.obs, explore=False
        )
        return state, totals, action, agent.value(state=state.agent, obs=state.obs, carry=carry)

    state, totals, action, value = run(KEY)
    assert near(totals.learner["learning_rate"], 0.01 * (1 - np.arange(8) / 16))
    assert near(totals.learner["entropy"][0], 0.5 * np.log(2 * np.pi * np.e) - 1)
    assert value.shape == (16,) and np.isfinite(value).all() and (action > 0).all()
    policy, on_robot = state.policy(agent), {name: state.obs[name] for name in ("x", "image")}
    carry, moved = policy.step(carry=policy.initial_carry(batch_shape=16), obs=on_robot)
    assert carry.shape == (16, 3) and near(moved, np.clip(2 * action, -2, 2), 1e-3)


def sac(scratch):
    agent = SAC(
        hidden_sizes=(4,),
        activation="elu",
        bfloat16=True,
        actor_keys=("x",),
        critic_keys=("x", "secret"),
        encoder=MLP((), 2, "tanh"),
        actor_network=nn.Dense(4),
        critic_network=None,
        learning_rate=1e-3,
        gamma=0.9,
        tau=0.1,
        rollout_length=2,
        updates_per_step=0.5,
        batch_size=4,
        buffer_size=10,
        warmup_steps=8,
        n_steps=2,
        actor_every=2,
        initial_alpha=0.5,
        target_entropy=-0.5,
        reward_scale=2.0,
        normalize_obs=False,
        layer_norm=True,
    )
    batch = jrl.Vectorize(WatchedWalk(), 2)

    @jax.jit
    def run(key):
        state, totals = jrl.train_steps(agent, batch, jrl.init(agent, batch, key, 3), 3)
        return state, totals, agent.q_values(state=state.agent, obs=state.obs, action=ONES)

    state, totals, q = run(KEY)
    assert isinstance(state.memory, Replay) and (state.memory.size, state.memory.steps) == (10, 6)
    assert totals.learner["active"].tolist() == [0, 1, 1]
    assert near(totals.learner["alpha"][1:], 0.5, 0.01)
    assert q.shape == (2, 2) and np.isfinite(q).all() and (q[0] != q[1]).all()


def runs(scratch):
    config = jrl.Config(
        env=Walk,
        env_options={"pay": 2.0},
        episode_length=8,
        action_repeat=2,
        stagger=True,
        fuse=False,
        agent=Ramp(),
        total_steps=30,
        num_envs=2,
        seed=5,
        num_seeds=2,
        sweep={"rate": [0.0625, 0.125, np.finfo(np.float32).max]},
        num_devices=1,
        env_device=None,
        deterministic=True,
        run_dir=scratch / "sweep",
        log_every=8,
        eval_every=16,
        eval_episodes=2,
        checkpoint_every=8,
        keep_checkpoints=2,
        save_replay=False,
        init_from=None,
        tensorboard=False,
        wandb=None,
        report=False,
    )
    with pytest.warns(UserWarning, match="member"):
        result = jrl.train(config)
    assert (result.steps, result.run_dir) == (32, config.run_dir) and "XLA" in result.path
    assert sorted(os.listdir(config.run_dir / "checkpoints")) == ["24", "32"]
    assert not [*config.run_dir.glob("events*"), *config.run_dir.glob("report*")]
    assert [member.seed for member in result.members] == [5, 6] * 3
    assert [member.diverged for member in result.members] == [False] * 4 + [True] * 2
    slow, best, worst = result.members[0], result.ranking[0], result.ranking[-1]
    assert (slow.settings, slow.policy([0.0]), result.policy([0.0])) == ({"rate": 0.0625}, 0.5, 1)
    assert [row["step"] for row in slow.history] == [8, 16, 24, 32] and len(result.history) == 24
    assert (best.settings, best.members, worst.diverged) == ({"rate": 0.125}, [2, 3], [4, 5])
    assert best.low == best.iqm == best.high == 16
    assert jrl.load_policy(run_dir=config.run_dir, checkpoint="best", trust=True)([0.0]) == 1
    assert jrl.load_policy(config.run_dir, checkpoint=24, member=1, agent=Ramp())([0.0]) == 0.375
    with pytest.raises(jrl.UsageError, match="trust"):
        jrl.load_policy(config.run_dir)

    def stop(row, policy):
        return policy([0.0]) > 1.25

    tuned = scratch / "tuned"
    config = config.replace(sweep={}, num_seeds=1, init_from=config.run_dir, run_dir=tuned)
    config = config.replace(env_device="cpu", stagger=False, tensorboard=True, eval_every=0)
    assert jrl.train(config, resume=True, callback=stop).steps == 16
    result = jrl.train(resume=tuned, total_steps=24)
    # The third walk passes x = 9, and so ends one step early.
    assert [row["learn/reward"] for row in result.history] == [4, 5, 5.25]
    assert list(tuned.glob("events.out.tfevents.*"))
    with pytest.raises(jrl.TrainingError):
        jrl.train(agent=Ramp(rate=np.inf), env=Walk(), total_steps=8, num_envs=2, eval_every=0)


def weights_and_biases(scratch):
    with mock.patch.dict(os.environ, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"):
        wandb = pytest.importorskip("wandb")
        config = jrl.Config(env=Walk, agent=Ramp(), total_steps=8, num_envs=2, wandb="strolls")
        jrl.train(config, run_dir=scratch, eval_every=0, report=False)
        wandb.teardown()
    (log,) = scratch.glob("wandb/offline-run-*/*.wandb")
    assert b"strolls" in log.read_bytes() and b"learn/reward" in log.read_bytes()


def puck(scratch):
    from jaxrl_gpu.envs.mjx import MjxEnv

    class Puck(MjxEnv):
        def observe(self, data):
            return data.qvel

        def reward(self, data, action):
            return data.qvel[0] + action[0]

    (path := scratch / "puck.xml").write_text(
        """<mujoco><option timestep="0.01"/>
        <worldbody><body name="puck">
          <joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/>
        </body></worldbody>
        <actuator><motor joint="x" ctrlrange="-3 3"/></actuator></mujoco>"""
    )
    return Puck(path=path, substeps=2, mass_range=(2, 2), friction_range=(3, 3), start_noise=0.0)


def mjx(scratch):
    env = puck(scratch)
    assert (env.dt, env.episode_length, env.action_space) == (0.02, 1000, jrl.Box([-3], [3]))
    fields, body = env.randomize(key=KEY), env.mj_model.body("puck").id
    assert (fields["body_mass"][body], fields["geom_friction"][0, 0]) == (2, 3)
    state, outcome = jax.jit(lambda: env.step(KEY, env.reset(KEY)[0], ONES[0]))()
    assert near(outcome.obs, 0.01) and near(outcome.reward, 1.01)
    data = env.start(key=KEY, data=state["data"])
    assert near(env.observe(data=data), 0.01) and near(env.reward(data=data, action=[0]), 0.01)
    assert not env.terminated(data=data)


def mjx_drawing(scratch):
    env = puck(scratch)
    pose = jax.device_get(jax.jit(lambda: env.pose(env.reset(KEY)[0]))())
    # This platform lacks the library, so the error shows that the variable chose it.
    absent = "cgl" if sys.platform == "linux" else "egl"
    with mock.patch.dict(os.environ, MUJOCO_GL=absent), pytest.raises(jrl.UsageError, match=absent):
        env.render(pose)
    try:
        image = env.render(pose)
    except jrl.UsageError as error:
        if "GL library" not in str(error):
            raise
        pytest.skip(str(error))
    assert image.shape == (360, 480, 3) and image.std() > 0


def gymnasium_bridge(scratch):
    gymnasium = pytest.importorskip("gymnasium")
    import jaxrl_gpu.interop.ids  # noqa: F401

    env = interop.GymnasiumEnv(
        env=Walk, device="cpu", jax_arrays=True, render_mode="rgb_array", episode_length=1
    )
    assert env.reset(seed=0, options=None) == (0, {})
    obs, *rest = env.step(action=ONES[0])
    assert rest == [1, False, True, {"diverged": False, "episode/steps": 1}]
    assert isinstance(obs, jax.Array) and is_drawn(env.render())

    batch = interop.GymnasiumVectorEnv(
        env=Walk,
        num_envs=2,
        autoreset_mode="same_step",
        device="cpu",
        jax_arrays=False,
        render_mode="rgb_array",
        episode_length=1,
    )
    assert batch.reset(seed=[0, 1], options=None)[0] in batch.observation_space
    obs, reward, _, truncated, info = batch.step(actions=ONES)
    assert near(obs, 0) and near(reward, 1) and truncated.all() and info["final_obs"][1] == 1
    assert [is_drawn(image) for image in batch.render()] == [True, True]
    assert gymnasium.make("jaxrl_gpu/classic-CartPole-v1").action_space.n == 2
    assert gymnasium.make_vec("jaxrl_gpu/classic-Pendulum-v1", 3).action_space.shape == (3, 1)


def sb3_bridge(scratch):
    monitor = pytest.importorskip("stable_baselines3.common.monitor").Monitor
    batch = interop.SB3VecEnv(
        env=Walk, num_envs=2, device="cpu", render_mode="rgb_array", episode_length=1
    )
    assert near(batch.reset(), 0)
    batch.step_async(actions=ONES)
    _, reward, done, (info, _) = batch.step_wait()
    assert near(reward, 1) and done.all() and info["terminal_observation"] == 1
    assert info["episode"]["r"] == 1 and is_drawn(batch.get_images()[0])
    batch.set_attr(attr_name="note", value="kept", indices=None)
    assert batch.get_attr(attr_name="note", indices=[1]) == ["kept"]
    assert batch.env_method(method_name="see", x=3, indices=[0]) == [3]
    assert batch.env_is_wrapped(wrapper_class=monitor, indices=[0]) == [True]
    batch.close()


def small_policy():
    agent = PPO(hidden_sizes=(4,), activation="tanh")
    state = jax.jit(lambda: jrl.init(agent, jrl.Vectorize(Walk(), 2), KEY, 1))()
    return state.policy(agent)


def torch_bridge_and_export(scratch):
    torch = pytest.importorskip("torch")
    batch = interop.TorchVectorEnv(env=Walk, num_envs=2, autoreset_mode="next_step", pay=2.0)
    assert batch.reset(seed=0)[0].device == batch.device
    _, reward, *_ = batch.step(actions=torch.ones(2, 1))
    assert isinstance(reward, torch.Tensor) and reward.tolist() == [2, 2]

    module = export.to_torch(policy=(policy := small_policy()), path=scratch / "policy.pt")
    for each in (module, torch.jit.load(scratch / "policy.pt")):
        assert each(torch.ones(2, 1)).numpy() == approx(np.asarray(policy(ONES)), rel=1e-2)


def run_onnx(path):
    runtime = pytest.importorskip("onnxruntime")
    return runtime.InferenceSession(path).run(["action"], {"obs": ONES})[0]


def onnx_export(scratch):
    pytest.importorskip("onnx")
    export.to_onnx(policy=(policy := small_policy()), path=scratch / "policy.onnx")
    assert run_onnx(scratch / "policy.onnx") == approx(np.asarray(policy(ONES)), rel=1e-2)


def train_from_config(scratch):
    (scratch / "walk.py").write_text(
        f"from {__name__} import Ramp, Walk, jrl\nconfig = jrl.Config(env=Walk, agent=Ramp())"
    )
    flags = """train --env-options.pay 2 --sweep.rate 0.125 0.25 --total-steps=16 --num-envs 2
        --eval-episodes 2 --eval-every 8 --checkpoint-every 8 --no-report --config"""
    command(flags, scratch / "walk.py", "--run-dir", scratch / "run")
    return scratch / "run"


def commands_on_a_run(scratch):
    run = train_from_config(scratch)
    assert "24 steps" in command("train --total-steps 24 --resume", run)
    out = command("eval --episodes 2 --checkpoint 16 --member 0 --seed 1 --trust", run)
    assert "Return 4.00" in out and "2 episodes" in out
    assert here("eval", run, "--no-trust")[0] == 2

    film, page = scratch / "walk.gif", scratch / "walk.html"
    command(
        "render --seconds 0.3 --checkpoint best --member 1 --seed 1 --trust", run, "--output", film
    )
    with Image.open(film) as image:
        assert image.n_frames > 1
    command("report --no-video --trust", run, "--output", page)
    assert "<svg" in page.read_text()


def export_command(scratch):
    pytest.importorskip("onnx")
    run, path = train_from_config(scratch), scratch / "walk.onnx"
    command("export --format onnx --checkpoint 8 --member 0 --trust", run, "--output", path)
    assert near(run_onnx(path), 0.25)


def other_commands(scratch):
    assert "classic/CartPole-v1" in command("list classic") and "ant_ppo" in command("list configs")
    command("init", scratch)
    assert (scratch / "train.py").is_file() and (scratch / "agents/td3.py").is_file()
    assert "doctor" in command("--help") and command("--version").strip() == jrl.__version__
    assert os.environ["JAXRL_GPU_CACHE"] in command("doctor")
    with mock.patch.dict(os.environ, JAXRL_GPU_TRACEBACK=""):
        assert here("list", "nowhere")[0] == 2
    with mock.patch.dict(os.environ, JAXRL_GPU_TRACEBACK="1"), pytest.raises(jrl.UsageError):
        here("list", "nowhere")


def assert_recorded(flags, run_dir):
    """Each `--name=value` and each switch among `flags` must have reached config.json."""
    config = json.loads((run_dir / "config.json").read_text())["config"]
    for flag in flags.split():
        name, _, text = flag.removeprefix("--").partition("=")
        group, _, name = name.replace("-", "_").rpartition(".")
        value = (config[group] if group else config)[name.removeprefix("no_")]
        if text:
            assert str(value[0] if isinstance(value, list) else value) == text, flag
        else:
            assert value == (not name.startswith("no_")), flag


def ppo_flags(scratch):
    flags = """--env=classic/CartPole-v1 --episode-length=6 --action-repeat=2 --stagger --no-fuse
        --total-steps=16 --num-envs=2 --seed=3 --num-seeds=2 --env-device=None --deterministic
        --log-every=8 --eval-every=0 --keep-checkpoints=1 --init-from=None --no-tensorboard
        --wandb=None --no-report --agent.hidden-sizes=4 --agent.activation=tanh --agent.bfloat16
        --agent.actor-keys=None --agent.critic-keys=None --agent.learning-rate=0.01
        --agent.schedule=adaptive --agent.final-rate-fraction=0.5 --agent.target-kl=0.02
        --agent.gae-lambda=0.8 --agent.rollout-length=4 --agent.num-epochs=1
        --agent.num-minibatches=1 --agent.clip=0.3 --agent.entropy-bonus=0.01
        --agent.value-weight=0.25 --agent.max-grad-norm=0.5 --agent.reward-scale=2.0
        --agent.no-normalize-obs --agent.no-normalize-values --agent.initial-log-std=-1.0
        --agent.gru-size=0"""
    assert "16 steps" in command(
        f"train --agent PPO {flags} --sweep gamma=0.8,0.9 --run-dir", scratch
    )
    assert_recorded(flags, scratch)
    policy = jrl.load_policy(scratch, member=3)
    assert policy.agent.gamma == 0.9 and policy(np.zeros(4)).item() in (0, 1)


def sac_and_cluster_flags(scratch):
    flags = """--env=classic/Pendulum-v1 --total-steps=8 --num-envs=2 --num-devices=2 --eval-every=0
        --no-save-replay --no-report --agent.hidden-sizes=4 --agent.gamma=0.9 --agent.tau=0.1
        --agent.updates-per-step=2 --agent.batch-size=4 --agent.buffer-size=16
        --agent.warmup-steps=4 --agent.n-steps=2 --agent.actor-every=2 --agent.initial-alpha=0.5
        --agent.target-entropy=-0.5 --agent.layer-norm"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    cluster = f"--distributed --coordinator {address} --num-processes 1 --process-id 0"
    # Joining a cluster must come before JAX's first computation, so it takes a new process.
    script = "import sys; from jaxrl_gpu.cli import main; sys.exit(main(argv=sys.argv[1:]))"
    args = *f"train --agent SAC {flags} {cluster} --run-dir".split(), scratch
    # With its devices named, JAX does not search for a cluster around this machine.
    local = {"JAX_LOCAL_DEVICE_IDS": "0", "JAX_COORDINATOR_BIND_ADDRESS": address}
    done = subprocess.run(
        [sys.executable, "-c", script, *args],
        env=os.environ | local | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and "2 devices" in done.stdout, done.stderr
    assert_recorded(flags, scratch)


AREAS = [
    spaces_and_environments,
    kernels,
    building_blocks,
    pure_functions,
    ppo,
    sac,
    runs,
    weights_and_biases,
    mjx,
    mjx_drawing,
    gymnasium_bridge,
    sb3_bridge,
    torch_bridge_and_export,
    onnx_export,
    commands_on_a_run,
    export_command,
    other_commands,
    ppo_flags,
    sac_and_cluster_flags,
]
