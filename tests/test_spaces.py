import json

import jax
import numpy as np
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.storage.format.encoding import decode_space, encode_space


def test_a_huge_bound_is_none_and_small_actions_arrive_unscaled():
    box = jrl.Box([-1e10, np.finfo(np.float32).min, 0], [1e10, np.finfo(np.float32).max, 1e8])
    assert not box.bounded
    assert box.from_agent(np.float32([0.5, -3, 1])).tolist() == [0.5, -3, 1e8]


def test_samples_cover_each_space_from_its_start():
    space = jrl.Tuple([jrl.Discrete(3, start=-1), jrl.MultiDiscrete([2, 3], start=[5, 0])])
    single, several = jax.device_get(jax.jit(lambda: space.sample(jax.random.key(0), (200,)))())
    assert set(single) == {-1, 0, 1}
    assert [set(column) for column in several.T] == [{5, 6}, {0, 1, 2}]


def test_a_nested_space_is_recorded_whole():
    inner = jrl.Tuple([jrl.MultiBinary((2, 3)), jrl.Box(-np.inf, [1, 2]), jrl.Discrete(4, 7)])
    space = jrl.Dict(inner=inner, other=jrl.MultiDiscrete([[2], [3]], start=1))
    assert decode_space(json.loads(json.dumps(encode_space(space), allow_nan=False))) == space


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jrl.Box(0, 1, (10**9,)), "at most 1,048,576"),
        (lambda: jrl.MultiBinary(10**9), "at most 1,048,576"),
        (lambda: jrl.MultiDiscrete([3, 0]), "nvec must be a positive"),
        (lambda: jrl.Dict(a=3), "own spaces"),
    ],
)
def test_a_space_that_cannot_be_is_refused(build, message):
    with pytest.raises(jrl.UsageError, match=message):
        build()


def test_actions_are_mapped_to_each_dimension_and_clipped():
    actions = np.float32([[0, 0], [-1, 1], [0.5, -0.5], [9, -9]])
    mapped = jrl.Box([-3, 0], [3, 10]).from_agent(actions)
    assert mapped.tolist() == [[0, 5], [-3, 10], [1.5, 2.5], [3, 0]]


def test_dimensions_with_an_infinite_bound_are_not_scaled():
    box = jrl.Box([-np.inf, 0, 0], [np.inf, np.inf, 4])
    assert box.from_agent(np.float32([[7, 7, 0], [-7, -7, 0]])).tolist() == [[7, 7, 2], [-7, 0, 2]]
    assert not box.bounded


def test_a_box_takes_a_number_as_its_shape():
    assert jrl.Box(-1, 1, 3) == jrl.Box([-1, -1, -1], 1)


@pytest.mark.parametrize(
    "space",
    [
        lambda: jrl.Box(1, 0),
        lambda: jrl.Box(np.nan, 1),
        lambda: jrl.Box([0, 0], [1, 1, 1]),
        lambda: jrl.Box([0, 0], 1, (3,)),
        lambda: jrl.Discrete(0),
    ],
)
def test_impossible_spaces_are_refused(space):
    with pytest.raises(jrl.UsageError):
        space()
