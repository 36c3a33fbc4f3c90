"""Tells a user's modules from installed ones, and keeps a command from loading what it never uses."""

import contextlib
import functools
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

in_command = False
"""A library must leave its dependencies whole, since the caller may use the rest of them."""


def is_own_code(module: str | None) -> bool:
    """Whether that module is a script, a notebook or part of a project, and so may be edited."""
    if module is None or module.partition(".")[0] in {"jaxrl_gpu", *sys.stdlib_module_names}:
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or not is_installed(file)


@functools.cache
def is_installed(file: str | Path) -> bool:
    """Whether it belongs to Python, or to a package in site-packages."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(file).resolve().is_relative_to(Path(each).resolve()) for each in folders)


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel: Jupyter's, Colab's or an editor's."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def without(*packages: str) -> Iterator[None]:
    """In a command, packages that are not loaded yet count as missing within the block.

    Warp and torch, which dependencies import if they can, each cost a sixth of a warm start.
    """
    hidden = [name for name in packages if in_command and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
