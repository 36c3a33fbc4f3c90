"""The manual's examples run, its links and flags exist, and its search finds the field's terms."""

import functools
import http.server
import importlib
import itertools
import re
import shlex
import shutil
import subprocess
import sys
import threading

import pytest

import jaxrl_gpu as jrl
from benchmarks.results import page as results_page, records
from jaxrl_gpu import cli
from tests.commands import ROOT, here

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The tutorial runs as a notebook, in tests/report/test_notebook.py.
WITH_EXAMPLES = [p for p in PAGES if "```python" in p.read_text() and p.name != "tutorial.md"]
SEARCHES = {
    "hyperparameters": "tuning",
    "on-policy": "agents",
    "off-policy": "agents",
    "asymmetric actor-critic": "agents",
    "multi-GPU": "scaling",
    "sim-to-real": "robots",
    "domain randomization": "robots",
    "frame stacking": "environments",
    "throughput": "performance",
    "reproducibility": "resuming",
    "troubleshooting": "troubleshooting",
}


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(example, page, "exec"), {"__name__": __name__})


def shell_examples():
    """The arguments of each of our commands that a page shows, in a block or inline."""
    for page in (page for page in PAGES if page.name != "CHANGELOG.md"):
        text = page.read_text().replace("\\\n", " ").replace("python train.py", "jaxrl-gpu train")
        for line in re.findall(r"(?:^ *|`|&& |srun )jaxrl-gpu (\w[^`#&\n]*)", text, re.MULTILINE):
            yield shlex.split(line)


@functools.cache
def flags_of(command, agent):
    status, out, err = here(command, *(["--agent", agent] if agent else []), "--help")
    assert status == 0, err
    flags = set(re.findall(r"--[\w.-]*\w", out))
    return flags | flags_of("train", agent) if command == "tune" else flags


def test_shell_examples_use_real_commands_configs_and_flags(monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = list(shell_examples())
    assert {command for command, *_ in examples} == set(cli.COMMANDS)
    for command, *args in examples:
        values = dict(itertools.pairwise(args))
        agent = values.get("--agent")
        if "--config" in values:
            agent = type(jrl.load_config(values["--config"]).agent).__name__
        known = flags_of(command, agent)
        for flag in (arg for arg in args if arg.startswith("--")):
            group, _, name = flag.partition(".")
            if f"{group}.NAME" not in known:
                assert flag in known, (command, args)
            elif group in ("--sweep", "--search") and not name.startswith("env."):
                assert f"--agent.{name}" in known, (command, args)


def test_links_and_source_paths_lead_to_files():
    for page in PAGES:
        text = page.read_text()
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
            assert (page.parent / target).exists(), (page, target)
        if page.name != "CHANGELOG.md":
            for path in re.findall(r"[` ]((?:jaxrl_gpu|tests|benchmarks)/[\w/.]*)`", text):
                assert (ROOT / path).exists(), (page, path)


def test_the_api_page_lists_exactly_the_public_names_and_all_import():
    top, rest = (ROOT / "docs/api.md").read_text().split("## Modules")
    listed = dict(re.findall(r"\| `(jaxrl_gpu\.[\w.]+)` \| (.*) \|", rest))
    listed["jaxrl_gpu"] = " ".join(re.findall(r"^\| (`.*?) \|", top, re.MULTILINE))
    assert len(listed) == 11
    for module_name, row in listed.items():
        module, names = importlib.import_module(module_name), re.findall(r"`(\w+)[`(]", row)
        assert set(names) == set(module.__all__)
        for name in names:
            try:
                getattr(module, name)
            except (ImportError, jrl.UsageError):
                assert module_name == "jaxrl_gpu.interop", name  # only these need an extra


def test_the_results_page_shows_current_records(tmp_path, monkeypatch):
    """An edit to a config's code outdates its records, and so drops its row."""
    monkeypatch.setattr(results_page, "DOCS", tmp_path)
    monkeypatch.setattr(results_page, "_figure", lambda *_: "")
    results_page.write()
    assert (tmp_path / "results.md").read_text() == (ROOT / "docs/results.md").read_text()
    assert all(records.read(path.stem) for path in records.FOLDER.glob("*.jsonl"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("mkdocs")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", folder], cwd=ROOT, check=True)
    return folder


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.mark.slow
def test_the_site_shows_every_page_in_a_browser_with_no_network(browser, site):
    page, outside = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or outside.append(r.url))
    for file in sorted({*site.rglob("*.html")} - {site / "404.html"}):
        page.goto(file.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)"), file
        assert page.evaluate("document.documentElement.scrollWidth") <= 400, file
    page.goto((site / "api/jaxrl_gpu.html").as_uri())
    assert jrl.rollout.__doc__.split("`")[0][:30] in page.inner_text("article")
    assert not outside


@pytest.fixture
def site_url(site):
    """Search runs in a web worker, which a browser does not load from a file."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_a_search_for_a_term_of_the_field_leads_to_its_heading(browser, site_url):
    page, found = browser.new_page(), {}
    for term in SEARCHES:
        page.goto(f"{site_url}/index.html?q={term}")
        first = page.locator(".md-search-result__item").first
        link = first.locator("a").first.get_attribute("href")
        headings = " ".join(first.locator("h1:visible, h2:visible").all_text_contents())
        found[term] = (re.search(r"([\w.-]+)\.html", link)[1], term.lower() in headings.lower())
    assert found == {term: (name, True) for term, name in SEARCHES.items()}
