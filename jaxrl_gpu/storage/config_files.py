"""Config files, and the project of `agents/` and `envs/` around them."""

import importlib
import json
import os
import sys
import traceback
import types
from pathlib import Path

from jaxrl_gpu.agents import PPO
from jaxrl_gpu.config import Config, belongs_to_the_agent
from jaxrl_gpu.errors import UnknownArgument, UsageError, choose
from jaxrl_gpu.support import diagnostics
from jaxrl_gpu.support.files import AnyPath, absolute

CONFIG_MODULE = "jaxrl_gpu_config"  # the module that a config file runs as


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


def load_config(name: AnyPath) -> Config:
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


def last_loaded() -> Path | None:
    """The config file whose classes can be found under `CONFIG_MODULE`."""
    file = getattr(sys.modules.get(CONFIG_MODULE), "__file__", None)
    return Path(file) if file else None


def _source(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))  # any UTF, with or without its mark


def _explain(error: Exception, path: Path) -> str:
    raised_at = diagnostics.raised_at(error)
    if isinstance(error, UnicodeDecodeError) and not raised_at:
        return f": {error}. Save it as UTF-8."
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    place = f" at line {lines[-1]}" if lines else ""
    cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    if isinstance(error, UnknownArgument) and error.owner is Config and error.name in vars(PPO()):
        cause = belongs_to_the_agent(error.name, PPO())
    elif isinstance(error, UnknownArgument) and error.name in vars(Config(env=None)):
        cause = f"{error.name} is a setting of the run. Write Config({error.name}=...)."
    return f"{place}: {cause}{'' if str(path) in raised_at else raised_at}"
