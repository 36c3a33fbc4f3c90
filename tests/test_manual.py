"""The manual's examples run, its links lead somewhere, and the package keeps its stated shape."""

import ast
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
    assert len(listed) == 9
    for module, names in listed.items():
        assert set(re.findall(r"`(\w+)[`(]", names)) == set(importlib.import_module(module).__all__)


LAYERS = [
    "errors files trees kernels",
    "spaces distributions normalizer networks replay",
    "agents envs",
    "policy loop evaluation video devices",
    "export interop",
    "run report",
    "cli",
]
HOMES = {
    "orbax": "run/checkpoints.py",
    "tyro": "cli/flags.py",
    "llvmlite": "kernels/native.py",
    "torch": "export/torch_module.py",
    "onnx": "export/onnx_file.py",
}


def test_imports_point_one_way():
    height = {name: k for k, names in enumerate(LAYERS) for name in names.split()}
    for path in (ROOT / "jaxrl_gpu").rglob("*.py"):
        name = path.relative_to(ROOT / "jaxrl_gpu")
        own = name.parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and own != "__init__":
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for first, second, *_ in (f"{prefix}{a.name}.".split(".") for a in node.names):
                    assert HOMES.get(first, name.as_posix()) == name.as_posix()
                    if first == "jaxrl_gpu" and second in height and second != own:
                        apart = own == "kernels" or {own, second} == {"agents", "envs"}
                        assert height[second] <= height[own] and not apart, (name, second)
