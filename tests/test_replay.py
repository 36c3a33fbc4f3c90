import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_gpu import UsageError
from jaxrl_gpu.agents import Rollout
from jaxrl_gpu.replay import Replay

NUMBER = np.float32(0)
create = jax.jit(Replay.create, static_argnames=("capacity", "num_envs"))
add = jax.jit(Replay.add)


def steps(ids, terminated=(), truncated=(), invalid=()):
    """`[time, env]` transitions that observe their id, then their id + 0.5, and pay their id."""
    ids = np.float32(ids)
    flags = np.isin(ids, terminated), np.isin(ids, truncated), ~np.isin(ids, invalid)
    return Rollout(ids, -ids, ids, ids + 0.5, *flags)


def draw(replay, gamma=0.5, n_steps=1, size=2000):
    sample = jax.jit(Replay.sample, static_argnums=(2, 4))
    return jax.device_get(sample(replay, jax.random.key(0), size, gamma, n_steps))


def table(sample):
    columns = sample.obs, sample.reward, sample.next_obs, sample.discount
    return sorted(set(zip(*(column.tolist() for column in columns), strict=True)))


@pytest.mark.parametrize("shape", [(1, 3), (3, 1)], ids=["three envs", "three steps"])
def test_it_samples_exactly_the_newest_and_uniformly(shape):
    replay = create(NUMBER, NUMBER, capacity=10, num_envs=shape[1])
    for last in (3, 6, 9, 12):
        replay = add(replay, steps(np.arange(last - 2, last + 1).reshape(shape)))
        sample = draw(replay)
        assert set(sample.obs) == set(range(max(last - 9, 1), last + 1))
    assert replay.size == 10 and sample.valid.all()
    np.testing.assert_array_equal([sample.next_obs, sample.action], [sample.obs + 0.5, -sample.obs])
    assert np.unique(sample.obs, return_counts=True)[1] == pytest.approx(200, abs=55)


def test_n_steps_stop_at_endings_invalid_rows_and_the_write_position():
    """The rollout is longer than the buffer, which keeps its end."""
    rollout = steps(np.arange(1, 13)[:, None], terminated=[4], truncated=[6], invalid=[8])
    replay = add(create(NUMBER, NUMBER, 10, 1), rollout)
    assert table(draw(replay, n_steps=3)) == [
        (3, 3 + 2, 4.5, 0),
        (4, 4, 4.5, 0),
        (5, 5 + 3, 6.5, 0.25),
        (6, 6, 6.5, 0.5),
        (7, 7, 7.5, 0.5),
        (9, 9 + 5 + 2.75, 11.5, 0.125),
        (10, 10 + 5.5 + 3, 12.5, 0.125),
        (11, 11 + 6, 12.5, 0.25),
        (12, 12, 12.5, 0.5),
    ]


def test_n_steps_stay_in_their_environment_and_end_at_an_interruption():
    replay = add(add(create(NUMBER, NUMBER, 8, 2), steps([[1, 10]])), steps([[2, 20]]))
    replay = add(jax.jit(Replay.interrupt)(replay), steps([[3, 30]]))
    found = {row[0]: row[1] for row in table(draw(replay, gamma=1.0, n_steps=5))}
    assert found == {1: 3, 2: 2, 3: 3, 10: 30, 20: 20, 30: 30}


def test_invalid_rows_leave_no_trace():
    rollout = steps([[1, 2]], invalid=[2])._replace(reward=np.float32([[1, np.nan]]))
    empty = create(NUMBER, NUMBER, 8, 2)
    replay = add(empty, rollout)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(replay))
    sample = draw(replay, n_steps=5)
    assert set(sample.obs[sample.valid]) == {1} and sample.valid.mean() > 0.99
    assert not draw(empty, n_steps=5).valid.any()


def test_pytrees_keep_their_dtypes():
    obs = {"image": np.zeros((2, 2, 1), np.uint8), "speed": NUMBER}
    seen = {"image": np.full((1, 1, 2, 2, 1), 200, np.uint8), "speed": np.float32([[3]])}
    replay = add(create(obs, NUMBER, 4, 1), steps([[1]])._replace(obs=seen, next_obs=seen))
    assert (np.asarray(replay.rows.next_obs["image"])[0] == 200).all()
    image = jax.eval_shape(lambda: replay.sample(jax.random.key(0), 5, 0.5)).next_obs["image"]
    assert image.dtype == np.uint8 and image.shape == (5, 2, 2, 1)


def test_another_number_of_environments_is_refused():
    with pytest.raises(UsageError, match="for 2 environments, not 3"):
        create(NUMBER, NUMBER, 8, 2).add(steps([[1, 2, 3]]))


@pytest.mark.slow
def test_temporary_memory_does_not_grow_with_capacity():
    def use(replay, key):
        def step(replay, key):
            replay = replay.add(steps(np.ones((2, 4))))
            return replay, replay.sample(key, 8, 0.9, 3).reward.sum()

        return jax.lax.scan(step, replay, jax.random.split(key, 3))

    def temporary(capacity):
        replay = jax.eval_shape(lambda: Replay.create(jnp.zeros(()), jnp.zeros(()), capacity, 4))
        compiled = jax.jit(use, donate_argnums=0).lower(replay, jax.random.key(0)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(10**7) <= temporary(10**3) + 1000
