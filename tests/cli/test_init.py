from tests.commands import here


def test_init_copies_a_project_and_overwrites_nothing(tmp_path):
    assert here("init", tmp_path / "new")[0] == 0
    for name in ("train.py", "agents/td3.py", "envs/pup.xml", "configs/rocket_landing_ppo.py"):
        assert (tmp_path / "new" / name).is_file()
    (tmp_path / "new/train.py").write_text("mine")
    status, _, err = here("init", tmp_path / "new")
    assert (
        status == 2
        and "already exists" in err
        and (tmp_path / "new/train.py").read_text() == "mine"
    )
