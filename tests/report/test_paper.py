"""Figures and tables for a paper, from runs whose returns are made up so that the answers are known."""

import csv
import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from scipy import stats

from jaxrl_gpu.report import comparison, curves, read_run
from tests.commands import ROOT, TINY, here

NASTY = r"=1+$x_1$ & 50% \input{a} <é> #~^"


def write_run(path, env, seed, returns, noted=None, **agent):
    """`returns` are the evaluations at steps 100, 200 and so on."""
    record = json.loads((ROOT / "tests/fixtures/format-1/ppo/config.json").read_text())
    record["config"] |= {"env": env, "seed": seed}
    record["config"]["agent"] |= agent
    path.mkdir()
    (path / "config.json").write_text(json.dumps(record | (noted or {})))
    rows = [
        {"step": 100 * k, "seconds": k + seed / 10, "eval/return": value, "eval/diverged": 0}
        for k, value in enumerate(returns, 1)
    ]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def report(tmp_path, *args):
    status, _, err = here("report", *args, "--no-video", "--output", tmp_path / "r.html")
    assert status == 0, err
    return tmp_path / "r-paper", err


def test_seeds_are_pooled_by_method_and_scored_across_tasks(tmp_path):
    finals = {
        ("a", 0.9): [10, 20, 30, 100],
        ("a", 0.5): [5, 5, 5, 5],
        ("b", 0.9): [400, 400, 600, 1000],
        ("b", 0.5): [100, 100, 100, 100],
    }
    runs = [  # each task has its own learning rate, which makes no other method of it
        write_run(
            tmp_path / f"{env}{gamma}{k}", env, k, [0, v], gamma=gamma, learning_rate=ord(env)
        )
        for (env, gamma), values in finals.items()
        for k, v in enumerate(values)
    ]
    paper, _ = report(tmp_path, *runs)
    found = {(row["task"], row["method"]): row for row in table(paper / "returns.csv")}
    assert [float(row["iqm"]) for row in found.values()] == [25, 5, 500, 100]
    first = found["a", "PPO, gamma=0.9"]
    assert (first["seeds"], first["step"], first["metric"]) == ("4", "200", "eval/return")
    yuen = stats.ttest_ind([10, 20, 30, 100], [0] * 4, trim=0.25, equal_var=False)
    assert (float(first["low"]), float(first["high"])) == pytest.approx(yuen.confidence_interval())
    # Of 0.1 0.2 0.3 0.4 0.4 0.6 1 1, and of four times each of 0.05 and 0.1.
    assert [float(r["iqm"]) for r in table(paper / "across-tasks.csv")] == pytest.approx(
        [0.425, 0.075]
    )
    assert (
        len(table(paper / "seeds.csv")) == 16 and "All tasks" in (tmp_path / "r.html").read_text()
    )
    assert "PPO, gamma=0.5 & $5.00$ & $100$" in (paper / "returns.tex").read_text()
    for name in ("eval-return", "eval-return-by-seconds", "across-tasks"):
        assert (paper / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert "PPO, gamma=0.5" in (paper / f"{name}.svg").read_text()

    scales = dict(map(comparison.parse_scale, ["0:1000", "A=0:10"]))
    scaled = comparison.compare(list(map(read_run, runs)), scales).across_tasks
    assert scaled["PPO, gamma=0.5"].iqm == pytest.approx(0.3)
    assert "LOW:HIGH" in here("report", *runs, "--scale", "9:1")[2]


def test_names_stay_text_and_unfinished_or_repeated_seeds_do_not_mislead(tmp_path):
    runs = [
        write_run(tmp_path / "whole", NASTY, 0, [1, 2, 30]),
        write_run(tmp_path / "unfinished", NASTY, 1, [1, 4]),
        write_run(tmp_path / "again", NASTY, 1, [9]),
    ]
    paper, err = report(tmp_path, *runs, "--methods", *["_[a]" + NASTY] * 3)
    (row,) = table(paper / "returns.csv")
    assert "again repeats seed 1 of unfinished" in err and not (paper / "across-tasks.csv").exists()
    assert (row["task"], row["step"], row["seeds"], row["iqm"]) == (f"'{NASTY}", "200", "2", "3.0")
    texts = [
        "".join(node.itertext()) for node in ElementTree.parse(paper / "eval-return.svg").iter()
    ]
    assert NASTY in texts and "_[a]" + NASTY in texts
    escaped = r"=1+\$x\_1\$ \& 50\% \textbackslash{}input\{a\} \textless{}é\textgreater{} \#"
    assert escaped in (paper / "returns.tex").read_text()
    if shutil.which("pdflatex"):
        body = r"\input{returns}\includegraphics{eval-return}"
        document = (
            r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}%s\end{document}"
        )
        (paper / "main.tex").write_text(document % body)
        subprocess.run(["pdflatex", "-halt-on-error", "main"], cwd=paper, check=True, input="")


@pytest.mark.slow
def test_a_run_whose_weights_fail_records_the_step(tmp_path):
    sizes = "--seed 1 --total-steps 256 --agent.learning-rate 1e38 --eval-every 0 --run-dir".split()
    assert here("train", *TINY, *sizes, tmp_path / "real")[0] == 1
    assert json.loads((tmp_path / "real/config.json").read_text())["failed_after"] == 0


def test_runs_that_failed_count_against_their_method(tmp_path):
    failing = {"failed_after": 100}
    runs = [
        write_run(tmp_path / "healthy", "a", 0, [2, 8, 10]),
        write_run(tmp_path / "late", "a", 1, [9], failing),
        write_run(tmp_path / "early", "a", 2, [], failing),
        write_run(tmp_path / "always", "a", 0, [], failing, gamma=0.5),
    ]
    paper, _ = report(tmp_path, *runs)
    found = [
        (row["step"], row["failed"], float(row["iqm"])) for row in table(paper / "returns.csv")
    ]
    assert found == [("300", "2", pytest.approx(14 / 3)), ("0", "1", 2)]
    assert [row["return"] for row in table(paper / "seeds.csv")] == ["10", "", "", ""]
    assert "(2 of 3 failed)" in (paper / "returns.tex").read_text()


def test_a_task_is_where_a_run_is_evaluated(tmp_path):
    runs = [read_run(write_run(tmp_path / env, env, 0, [1])) for env in "ab"]
    runs[1].record.config["eval_env"] = "a"
    found = [(g.task, g.method) for g in comparison.compare(runs, {}).entries]
    assert found == [("a", "PPO, env=a"), ("a", "PPO, env=b")]


def test_a_failed_seed_does_not_lift_its_line():
    def seed(*returns):
        rows = [{"diverged": 1} if value is None else {"eval/return": value} for value in returns]
        return [row | {"step": step} for step, row in enumerate(rows)]

    line = curves.Line("", [seed(0, None), seed(3, 3), seed(6, 9)])
    (curve,) = curves.curves_of([line], "eval/return", "step", curves.middle_half)
    assert curve.y[1].tolist() == [3, (0 + 3 + 9) / 3]
