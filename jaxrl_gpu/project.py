"""Config files, and the project of `agents/` and `envs/` around them."""

import dataclasses
import difflib
import importlib
import json
import re
import sys
import traceback
import types
from pathlib import Path

from jaxrl_gpu.agents import Agent
from jaxrl_gpu.config import Config
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.files import absolute

CONFIG_MODULE = "jaxrl_gpu_config"
"""The module that a config file runs as."""


def starter() -> Path:
    """The bundled project: inside the package when installed, else the checkout around it."""
    package = Path(__file__).parent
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


def load_config(path: Path) -> Config:
    """Runs a config file and returns its `config`."""
    enter(project_of(path))
    module = sys.modules[CONFIG_MODULE] = types.ModuleType(CONFIG_MODULE)
    module.__file__ = str(path)
    try:
        data = path.read_bytes()
        source = data.decode(json.detect_encoding(data))  # any UTF, with or without its mark
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UsageError(f"The config {path} is broken{_explain(error, path)}") from error
    config = getattr(module, "config", None)
    if not isinstance(config, Config):
        raise UsageError(f"{path} must define config = jaxrl_gpu.Config(...).")
    return config


def _explain(error: Exception, path: Path) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    if isinstance(error, UnicodeDecodeError) and not lines:
        return f": {error}. Save it as UTF-8."
    place = f" at line {lines[-1]}" if lines else ""
    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    return f"{place}: {kind}{error}{_nearest_field(error)}"


def _nearest_field(error: Exception) -> str:
    """A suggestion for a keyword that `Config` or an agent does not take."""
    match = re.match(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(\w+)'", str(error))
    classes: list[type] = [Config, Agent]
    for cls in classes:
        classes += cls.__subclasses__()
        if match and cls.__name__ == match[1] and "Did you mean" not in str(error):
            names = [field.name for field in dataclasses.fields(cls)]
            nearest = difflib.get_close_matches(match[2], names, 1)
            return f". Did you mean '{nearest[0]}'?" if nearest else ""
    return ""
