"""The manual's examples run, its links lead somewhere, and it lists what is public."""

import importlib
import re
import shutil
import subprocess
import sys

import pytest

from tests.commands import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The tutorial runs as a notebook.
WITH_EXAMPLES = [p for p in PAGES if "```python" in p.read_text() and p.name != "tutorial.md"]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(example, page, "exec"), {"__name__": __name__})


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_the_api_page_lists_exactly_the_public_names():
    top, rest = (ROOT / "docs/api.md").read_text().split("## Modules")
    listed = dict(re.findall(r"\| `(jaxrl_gpu\.[\w.]+)` \| (.*) \|", rest))
    listed["jaxrl_gpu"] = " ".join(re.findall(r"^\| (`.*?) \|", top, re.MULTILINE))
    assert len(listed) == 11
    for module, names in listed.items():
        assert set(re.findall(r"`(\w+)[`(]", names)) == set(importlib.import_module(module).__all__)


@pytest.mark.slow
def test_the_site_shows_every_page_in_a_browser_with_no_network(tmp_path):
    playwright, _ = pytest.importorskip("playwright.sync_api"), pytest.importorskip("mkdocs")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", tmp_path], cwd=ROOT, check=True)
    with playwright.sync_playwright() as driver:
        browser, outside = driver.chromium.launch(executable_path=chromium), []
        page = browser.new_page(viewport={"width": 400, "height": 800})
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or outside.append(r.url))
        for file in sorted({*tmp_path.rglob("*.html")} - {tmp_path / "404.html"}):
            page.goto(file.as_uri())
            assert page.evaluate("[...document.images].every(image => image.naturalWidth)"), file
            assert page.evaluate("document.documentElement.scrollWidth") <= 400, file
        page.goto((tmp_path / "api/jaxrl_gpu.html").as_uri())
        assert "Plays whole episodes with a deterministic policy" in page.inner_text("article")
    assert not outside
