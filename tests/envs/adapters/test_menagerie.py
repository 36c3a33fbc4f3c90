import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.envs.adapters import menagerie
from jaxrl_gpu.envs.loading import quiet

with quiet():
    pytest.importorskip("mujoco_playground")

GO1 = "playground/Go1JoystickFlatTerrain"


@pytest.fixture(autouse=True)
def no_git(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv(menagerie.VARIABLE, raising=False)


@pytest.mark.slow
def test_a_robot_loads_from_the_installed_packages():
    from jaxrl_gpu.envs.adapters import playground

    assert playground.load("Go1JoystickFlatTerrain", {}).action_space.shape == (12,)


def test_a_users_own_copy_comes_first(tmp_path, monkeypatch):
    named, fetched = tmp_path / "my robots", tmp_path / "fetched"
    for robot in (named / "unitree_go1", fetched / "unitree_go1", fetched / "unitree_g1"):
        robot.mkdir(parents=True)
    monkeypatch.setenv(menagerie.VARIABLE, str(named))
    found = menagerie.Menagerie(fetched)
    assert (found / "unitree_go1").parent == named and (found / "unitree_g1").parent == fetched
    assert "envpool_assets" in str(found / "aloha")
    monkeypatch.setenv(menagerie.VARIABLE, str(tmp_path / "typo"))
    with pytest.raises(jrl.UsageError, match="MUJOCO_MENAGERIE_PATH must be.*typo"):
        jrl.make(GO1)


def test_with_no_copy_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setattr(menagerie, "_copies", lambda own: ())
    with pytest.raises(jrl.UsageError, match=r"^This task needs.*unitree_go1.*\[playground\]"):
        jrl.make(GO1)
