"""The manual's examples run, its links lead somewhere, and it lists what is public."""

import importlib
import re

import pytest

from tests.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
