"""Config files, and the project of `agents/` and `envs/` around them."""

import ast
import contextlib
import dataclasses
import difflib
import importlib
import json
import os
import re
import sys
import traceback
import types
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxrl_gpu.agents import PPO, Agent
from jaxrl_gpu.config import Config, belongs_to_the_agent
from jaxrl_gpu.envs.base import Env
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.support import diagnostics
from jaxrl_gpu.support.files import absolute

CONFIG_MODULE = "jaxrl_gpu_config"
"""The module that a config file runs as."""


def starter() -> Path:
    """The bundled project: inside the package when installed, else the checkout around it."""
    package = Path(__file__).parents[1]
    return package / "_starter" if (package / "_starter").is_dir() else package.parent


def _configs_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.py")) if path.stem != "__init__"}


def bundled_configs() -> dict[str, Path]:
    return _configs_in(starter() / "configs")


def find_config(name: str) -> Path:
    """A path, or the name of a config in `./configs` or among the bundled ones."""
    path = absolute(name)
    for candidate in (path, Path(f"{path}.py")):
        if candidate.is_file():
            return candidate
    if path.is_dir() and path.name not in bundled_configs():
        raise UsageError(f"The config {name} is a directory. To continue a run, use --resume.")
    bare = Path(name).name == name
    folder = absolute("configs") if bare else path.parent
    known = (bundled_configs() if bare else {}) | _configs_in(folder)
    try:
        return known[choose("config", path.name.removesuffix(".py"), known)]
    except UsageError as error:
        raise UsageError(f"There is no file {name}. {error}") from None


def enter(project: Path) -> None:
    """Makes the project's `agents`, `configs` and `envs` importable."""
    if str(project) not in sys.path:
        sys.path.insert(0, str(project))
        importlib.invalidate_caches()


def project_of(config_file: Path) -> Path:
    folders = [folder for folder in config_file.parents[:3] if folder.name == "configs"]
    return folders[0].parent if folders else config_file.parent


def load_config(name: str | os.PathLike[str]) -> Config:
    """Runs a config file and returns its `config`, to pass to `train`.

    Args:
        name: A path, or the name of a config in `./configs` or among the bundled ones.
    """
    path = find_config(os.fspath(name))
    enter(project_of(path))
    module = sys.modules[CONFIG_MODULE] = types.ModuleType(CONFIG_MODULE)
    module.__file__ = str(path)
    try:
        exec(compile(_source(path), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UsageError(f"The config {path} is broken{_explain(error, path)}") from error
    config = getattr(module, "config", None)
    if not isinstance(config, Config):
        comma = " Remove the comma after it." * isinstance(config, tuple)
        raise UsageError(f"{path} must define config = jaxrl_gpu.Config(...).{comma}")
    return config


def _source(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))  # any UTF, with or without its mark


@contextlib.contextmanager
def pointing_into(path: Path | None, overridden: Collection[str]) -> Iterator[None]:
    """Adds the line of a config file to a complaint about a setting that it spells.

    A complaint starts with the setting's name, or quotes its value.
    """
    try:
        yield
    except UsageError as error:
        if path is None or ", line " in str(error):
            raise
        subject = re.split(r"\W", str(error).removeprefix("The "))[0]
        quoted = re.findall(r"^Unknown .*?'(.*?)'", str(error))
        for node in ast.walk(ast.parse(_source(path))):
            named = (
                isinstance(node, ast.keyword) and node.arg == subject and subject not in overridden
            )
            if named or (isinstance(node, ast.Constant) and node.value in quoted):
                error.args = (f"{error} See {path}, line {node.lineno}.",)  # type: ignore[attr-defined]
                break
        raise


def _explain(error: Exception, path: Path) -> str:
    raised_at = diagnostics.raised_at(error)
    if isinstance(error, UnicodeDecodeError) and not raised_at:
        return f": {error}. Save it as UTF-8."
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    place = f" at line {_line_of(error, path, lines[-1] or 0)}" if lines else ""
    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    inner = "" if str(path) in raised_at else raised_at
    return f"{place}: {kind}{error}{inner}{_mend(str(error))}"


def _line_of(error: Exception, path: Path, line: int) -> int:
    """Python blames a call's first line for a wrong keyword, which may stand far below."""
    keyword = re.findall(r"unexpected keyword argument '(\w+)'", str(error))
    nodes = ast.walk(ast.parse(_source(path)))
    places = [n.lineno for n in nodes if isinstance(n, ast.keyword) and n.arg in keyword]
    return min((place for place in places if place >= line), default=line)


def _mend(complaint: str) -> str:
    """For what Python says of a call of `Config`, an agent's class or an environment's."""
    classes: list[type] = [Config, Agent, Env]
    for cls in classes:
        classes += cls.__subclasses__()
    # A config that was run before may have left classes of the same names.
    by_name = {cls.__name__: cls for cls in classes}
    by_name |= {k: v for k, v in vars(sys.modules[CONFIG_MODULE]).items() if isinstance(v, type)}
    found = re.match(r"Can't instantiate abstract class (\w+)", complaint)
    if found and found[1] in by_name:
        return f". {diagnostics.missing_methods(by_name[found[1]])}"
    found = re.match(r"(\w+)\.__init__\(\) (takes 1 positional|got an unexp.*?'(\w+)')", complaint)
    if not found or not dataclasses.is_dataclass(cls := by_name.get(found[1], object)):
        return ""
    names, keyword = [field.name for field in dataclasses.fields(cls)], found[3]
    if keyword is None:
        return f". Name each setting, as in {cls.__name__}({names[0]}=...)."
    if cls is Config and keyword in vars(PPO()):
        return f". {belongs_to_the_agent(keyword, PPO())}"
    if issubclass(cls, Agent) and keyword in vars(Config(env=None)):
        return f". {keyword} is a setting of the run. Write Config({keyword}=...)."
    initials = {"".join(word[0] for word in name.split("_") if word): name for name in names}
    nearest = difflib.get_close_matches(initials.get(keyword, keyword), names, 1)  # lr, for one
    return f". Did you mean '{nearest[0]}'?" if nearest and "Did you mean" not in complaint else ""
