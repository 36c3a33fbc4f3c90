import pytest

import jaxrl_gpu as jrl
from benchmarks import stock_brax
from tests.commands import ROOT, elsewhere, rows


@pytest.mark.slow
def test_the_ant_learns_to_run_and_scores_the_same_in_stock_brax(tmp_path, as_users_compile):
    status, out, err = elsewhere("--config", ROOT / "configs/ant_ppo.py", "--run-dir", tmp_path)
    assert (status, err) == (0, "")
    assert "fused kernel" in out
    ours = rows(tmp_path)[-1]["eval/return"]
    assert ours > 6500
    assert stock_brax.mean_return(jrl.load_policy(tmp_path)) == pytest.approx(ours, rel=0.1)
