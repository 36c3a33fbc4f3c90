"""Adds to the site what lives outside `docs/`: the README, linked source files and the docstrings.

This lets each page use links that also work in the repository.
"""

import importlib
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_LINK_OUT = re.compile(r"\]\(\.\./([^)]+)\)")
_LINK_OUT_OF_README = re.compile(r"\]\((?!docs/|https?:|#)([^)]+)\)")
_RETURNED = {
    "jaxrl_gpu": [
        "training.result.TrainedMember",
        "core.population.Rank",
        "report.video.Video",
        "training.rollout.Trajectories",
        "core.evaluation.Evaluation",
    ]
}
"""Classes that public functions return, and that nobody needs to import."""


def _public_modules() -> list[str]:
    listed = re.findall(r"^\| `(jaxrl_gpu\.[\w.]+)` \|", _text("docs/api.md"), re.MULTILINE)
    return ["jaxrl_gpu", *listed]


def _text(name: str) -> str:
    return (_ROOT / name).read_text(encoding="utf-8")


def on_config(config: MkDocsConfig) -> None:
    assert config.nav is not None
    config.nav[-1]["API"] += [{name: f"api/{name}.md"} for name in _public_modules()]


def on_files(files: Files, config: MkDocsConfig) -> None:
    def add(name: str, content: str | bytes) -> None:
        files.append(File.generated(config, name, content=content))

    home = _LINK_OUT_OF_README.sub(r"](../\1)", _text("README.md")).replace("](docs/", "](")
    add("index.md", home)
    linked = set()
    for page in files.documentation_pages():
        linked |= set(_LINK_OUT.findall(page.content_string))
        page.content_string = _LINK_OUT.sub(lambda m: f"]({_place(m[1])})", page.content_string)
    for name in sorted(linked):
        add(_place(name), _as_page(name))
    for module in _public_modules():
        names = [*importlib.import_module(module).__all__, *_RETURNED.get(module, [])]
        add(f"api/{module}.md", "\n\n".join([f"# {module}", *(f"::: {module}.{n}" for n in names)]))


def _place(name: str) -> str:
    """A notebook is downloaded, and any other file is shown."""
    return f"source/{name}" if name.endswith((".ipynb", ".md")) else f"source/{name}.md"


def _as_page(name: str) -> str:
    if name.endswith((".ipynb", ".md")):
        return _text(name).replace("](docs/", "](../").replace("](LICENSE)", "](LICENSE.md)")
    return f"# {name}\n\n````{Path(name).suffix[1:]}\n{_text(name)}````\n"
