"""A real kernel, as Jupyter starts one."""

import re

import pytest

from tests.commands import ROOT

nbclient, jupytext = pytest.importorskip("nbclient"), pytest.importorskip("jupytext")
CURVE = 'class="curve"'
TUTORIAL = ROOT / "examples/tutorial.ipynb"


def shown(cell, kind):
    return [output["data"][kind] for output in cell.outputs if kind in output.get("data", ())]


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def test_the_notebook_is_the_tutorial():
    page, notebook = (jupytext.read(path) for path in (ROOT / "docs/tutorial.md", TUTORIAL))
    assert [cell.source for cell in notebook.cells] == [cell.source for cell in page.cells]


@pytest.mark.slow
def test_the_tutorial_runs_and_shows_what_it_says(tmp_path):
    notebook = nbclient.execute(jupytext.read(TUTORIAL), cwd=tmp_path)
    jupytext.write(notebook, tmp_path / "executed.ipynb")

    def cell(words):
        return next(c for c in notebook.cells if c.cell_type == "code" and words in c.source)

    (progress,) = shown(cell("CartPole-v1"), "text/html")
    assert "Finished" in progress and progress.count(CURVE) == 2
    action, score = printed(cell("leans right")).split()
    assert action == "1" and float(score) > 400
    assert "image/webp" in shown(cell("seconds=6"), "text/html")[0]
    assert re.search(r"In\[\d+\], line 3: if jnp.linalg.*jnp.where", printed(cell("Broken")))
    assert not cell("check_env(Puck())").outputs
    assert printed(cell("ranking")).startswith("{'learning_rate': 0.002}")
    assert len(shown(cell("puck.pdf"), "image/png")) == 1 and (tmp_path / "puck.pdf").exists()
    assert float(printed(cell("rollout")).split()[3]) < 0.1
    assert printed(cell("puck-policy")).startswith("[-")


@pytest.mark.slow
@pytest.mark.parametrize("run_dir", [None, "run"])
def test_the_stop_button_returns_the_result_so_far(tmp_path, run_dir):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=tmp_path)
    pages = []

    def press_stop_once_there_is_a_curve(message):
        page = message["content"].get("data", {}).get("text/html", "")
        if CURVE in page and not any(CURVE in earlier for earlier in pages):
            manager.interrupt_kernel()
        pages.append(page)

    code = f"""
import jaxrl_gpu as jrl
settings = dict(total_steps=1e10, num_envs=16, log_every=2000, run_dir={run_dir!r})
result = jrl.train(env="classic/CartPole-v1", **settings)
assert 0 < result.history[-1]["step"] <= result.steps < 1e10 and result.policy([0, 0, 0, 0]) in (0, 1)
assert not result.run_dir or jrl.load_run("run").steps == result.steps
"""
    try:
        reply = client.execute_interactive(
            code, timeout=300, output_hook=press_stop_once_there_is_a_curve
        )
    finally:
        client.stop_channels(), manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "Stopped at step" in [*filter(None, pages)][-1]
