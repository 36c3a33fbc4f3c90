"""`make`, and what it and `Vectorize` say about mistakes."""

import pytest

from jaxrl_gpu import UsageError, make
from jaxrl_gpu.envs.loading import needs
from tests.probes import Counter


@pytest.mark.parametrize("name", ["classic/cartpole-v1", " CLASSIC/CartPole_V1 "])
def test_names_are_read_in_any_letter_case(name):
    assert make(name).name == "classic/CartPole-v1"


@pytest.mark.parametrize(
    "name, meant",
    [
        ("classic/CartPol-v1", "classic/CartPole-v1"),
        ("Pendulum-v1", "classic/Pendulum-v1"),
        ("ant", "brax/ant"),
        ("brax/antt", "brax/ant"),
        ("barx/ant", "brax"),
    ],
)
def test_an_unknown_name_suggests_the_nearest(name, meant):
    with pytest.raises(UsageError, match=f"Did you mean '{meant}'"):
        make(name)


@pytest.mark.parametrize(
    "env, option, meant",
    [
        ("classic/Pendulum-v1", "gravty", "gravity"),
        ("classic/CartPole-v1", "episode_len", "episode_length"),
        ("classic/CartPole-v1", "Action_Repeat", "action_repeat"),
        ("brax/ant", "backnd", "backend"),
        ("brax/ant", "episodelength", "episode_length"),
        (Counter, "terminate", "terminate_at"),
    ],
)
def test_an_unknown_option_suggests_the_nearest(env, option, meant):
    with pytest.raises(UsageError, match=f"'{option}'. Did you mean '{meant}'"):
        make(env, **{option: 2})


def test_options_reach_the_constructor():
    assert make("classic/Pendulum-v1", Gravity=3.0).env.gravity == 3
    assert make(Counter, terminate_at=4).env == Counter(terminate_at=4)
    assert make(lambda limit: Counter(limit), limit=6).episode_length == 6


def test_a_missing_option_is_named():
    with pytest.raises(UsageError, match="limit"):
        make(lambda limit: Counter(limit))


def test_a_type_error_inside_a_constructor_is_not_disguised():
    with pytest.raises(TypeError, match="has no len"):
        make(lambda size: len(size), size=3)


def test_settings_replace_those_of_a_made_environment_without_changing_it():
    first = make(Counter(10), action_repeat=2)
    second = make(first, episode_length=1e3, fuse=False)
    assert (first.episode_length, first.action_repeat, first.fuse) == (10, 2, True)
    assert (second.episode_length, second.action_repeat, second.fuse) == (1000, 2, False)
    assert make(first) is first


def altered(**members):
    return type("Mine", (Counter,), members)()


@pytest.mark.parametrize(
    "env, settings, message",
    [
        (Counter(), {"episode_length": 0}, "episode_length must be a positive"),
        (Counter(), {"action_repeat": 1.5}, "action_repeat must be a positive"),
        (Counter(), {"fuse": "false"}, "fuse must be True or False"),
        (Counter(-1), {}, "episode_length must be a positive"),
        (Counter(), {"terminate_at": 3}, "already built takes no options"),
        (None, {}, "not an environment"),
        (altered(action_space=2), {}, "Mine.action_space must be"),
        ("brax/ant", {"backend": "sprung"}, "Did you mean 'spring'"),
    ],
)
def test_bad_settings_are_refused(env, settings, message):
    with pytest.raises(UsageError, match=message):
        make(env, **settings)


def test_a_missing_extra_is_named():
    with pytest.raises(UsageError, match=r"pip install 'jaxrl-gpu\[robots\]'"):
        with needs("robots"):
            import a_module_that_is_not_installed  # noqa: F401
