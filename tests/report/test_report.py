"""The report and videos."""

import json
import re
import shutil
import subprocess
import sys
from html import escape

import jax
import matplotlib
import numpy as np
import pytest
from PIL import Image

import jaxrl_gpu as jrl
from envs.pup import Pup
from envs.rocket_landing import RocketLanding
from jaxrl_gpu import report
from jaxrl_gpu.agents import PPO
from jaxrl_gpu.envs.tasks import classic
from jaxrl_gpu.report.video import Video
from jaxrl_gpu.storage.directory import RunDirectory
from tests import probes
from tests.commands import ROOT, here

AGENT = PPO(hidden_sizes=(8,), num_minibatches=2)
ENV = jrl.make("classic/Pendulum-v1", episode_length=10)
SIZES = {"total_steps": 1000, "num_envs": 8, "eval_episodes": 4}
NASTY = '<img src=x onerror="document.title=1"> & é'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jrl.train(AGENT, ENV, run_dir=tmp_path_factory.mktemp("runs") / NASTY, **SIZES)


@pytest.fixture
def unfinished(run, tmp_path):
    """A run with a torn row, no checkpoint yet, and markup in a setting and in a metric's name."""
    record = json.loads((run.run_dir / "config.json").read_text())
    record["config"]["env_options"] = {NASTY: "</td><script>document.title=1</script>"}
    (tmp_path / "config.json").write_text(json.dumps(record))
    (tmp_path / "metrics.jsonl").write_text(
        json.dumps(run.history[0] | {NASTY: 1}) + '\n{"step": 2'
    )
    with RunDirectory(tmp_path).locked():
        yield tmp_path


def test_a_report_is_one_file_whose_names_stay_text():
    run = report.read_run(ROOT / "tests/fixtures/format-1/ppo")
    rows = [{"step": k, "seconds": k, "eval/return": k**2, NASTY: 1.0} for k in range(3)]
    settings = dict(matplotlib.rcParams.copy(), **{"text.color": "white"})
    with matplotlib.rc_context({"text.color": "white"}):  # a user's style is not the report's
        html = report.page([run._replace(name=NASTY + "$x^$", rows=rows)])
        assert dict(matplotlib.rcParams.copy()) == settings
    assert html.count('class="curve"') == 3 and f"<title>{escape(NASTY)}$x^$: 4</title>" in html
    assert not re.search('<img|<script|#ffffff|(href|src)="(?!#|data:)', html)


@pytest.mark.slow
def test_matplotlib_is_imported_for_the_first_curve_and_pyplot_never():
    script = """
import sys
from jaxrl_gpu import train
from jaxrl_gpu.report.page import Line, chart
chart([Line("", [[]])], "eval/return")
assert "matplotlib" not in sys.modules
assert "<svg" in chart([Line("", [[{"step": 1, "eval/return": 2.0}]])], "eval/return")
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_video_has_one_episode_at_the_given_size(tmp_path):
    task = jrl.make("classic/Pendulum-v1", fuse=False, episode_length=10)
    policy = probes.untrained(probes.Fixed(action=1.0), jrl.Vectorize(task, 1))
    video = Video(policy, task, seconds=None, fps=25)
    video.view(camera=None, size=(64, 48))
    video.save(tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.n_frames, gif.size, gif.info["duration"]) == (10, (64, 48), 50)


@pytest.mark.slow
def test_a_report_opens_in_a_browser_and_shows_names_as_text(run, unfinished):
    status, _, err = here(
        "report", run.run_dir, unfinished, "--no-paper", "--output", unfinished / "both.html"
    )
    assert status == 0 and "no video" in err and "no checkpoint yet" in err
    assert "<script" not in (unfinished / "both.html").read_text()
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        page, events = driver.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or events.append(r.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto((run.run_dir / "report.html").as_uri())
        assert page.title() == page.inner_text("h1") == NASTY
        assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)") == [480]
        for across in ("steps", "seconds"):
            line = page.get_by_role("img", name=f"Evaluation return by {across}").locator(
                ".curve path"
            )
            assert line.get_attribute("d").count("L") > 1 and line.bounding_box()["width"] > 1

        page.goto((unfinished / "both.html").as_uri())
        text = page.inner_text("body")
        assert page.title() == "2 runs" and "</td><script>" in text and "128 of 1,000" in text
        assert (
            page.get_by_role("img", name="Training return by steps").locator(".curve").count() == 2
        )
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert not events


@pytest.mark.slow
def test_render_writes_one_episode_as_a_gif_or_an_mp4(run, tmp_path):
    assert here("render", run.run_dir, "--output", tmp_path / "a.gif")[0] == 0
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.n_frames, gif.size, gif.info["duration"]) == (10, (480, 360), 50)
    flags = "--output", tmp_path / "b.gif", "--size", "64x48", "--env-options.episode-length", 3
    assert here("render", run.run_dir, *flags)[0] == 0
    with Image.open(tmp_path / "b.gif") as gif:
        assert (gif.n_frames, gif.size) == (3, (64, 48))
    assert "as in 1280x720" in here("render", run.run_dir, "--size", "big")[2]
    assert "has no cameras" in here("render", run.run_dir, "--camera", "side")[2]
    assert "end in .mp4 or .gif" in here("render", run.run_dir, "--output", "a.avi")[2]
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    assert here("render", run.run_dir, "--seconds", 1)[0] == 0
    assert ffmpeg.count_frames_and_secs(str(run.run_dir / "policy.mp4"))[0] == 20


def two_pictures(task):
    pose = jax.eval_shape(lambda: task.pose(task.reset(jax.random.key(0))[0]))
    return [
        task.render(jax.tree.map(lambda s, v=v: np.full(s.shape, v, s.dtype), pose))
        for v in (0.2, 0.5)
    ]


@pytest.mark.parametrize(
    "env",
    [
        *(f"classic/{name}" for name in classic.names()),
        RocketLanding,
        Pup,
        pytest.param("brax/hopper", marks=pytest.mark.slow),
        pytest.param("playground/PointMass", marks=pytest.mark.slow),
    ],
)
def test_pictures_follow_the_state(env, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    try:
        first, second = two_pictures(jrl.make(env))
    except jrl.UsageError as error:
        if "GL library" not in str(error) and "extra" not in str(error):
            raise
        pytest.skip(str(error))
    assert first.shape == (360, 480, 3) and first.dtype == np.uint8
    assert (first != second).any(2).sum() > 100


@pytest.mark.slow
def test_a_missing_gl_library_is_named_and_the_report_goes_without_the_video(tmp_path, monkeypatch):
    class Filmed(classic.Pendulum):
        def render(self, pose):
            return Pup().render({})

    (tmp_path / "OpenGL.py").write_text("raise ImportError('Unable to load the library')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("MUJOCO_GL", "egl")
    with pytest.warns(UserWarning, match="no video.*apt install libegl1"):
        jrl.train(AGENT, Filmed(), run_dir=tmp_path / "run", eval_every=0, fuse=False, **SIZES)
    text = (tmp_path / "run/report.html").read_text()
    assert "<img" not in text and 'class="curve"' in text and "libegl1" in text
