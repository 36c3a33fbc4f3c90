"""`jaxrl-gpu list`."""

import ast
import shutil
import textwrap

from jaxrl_gpu.errors import UsageError, choose

_MOST = 70


def main(source: str | None = None, /) -> None:
    """Show the environments and the bundled configs.

    Args:
        source: Only the configs, or all the names of one source such as brax.
    """
    from jaxrl_gpu.engines import devices
    from jaxrl_gpu.envs import registry
    from jaxrl_gpu.storage.config_files import bundled_configs

    devices.start()  # some sources compute as they are imported
    known = [*registry.SOURCES, "configs"]
    for name in known if source is None else [choose("source", source.strip("/"), known)]:
        if name == "configs":
            print("Configs, for --config:")
            for stem, path in bundled_configs().items():
                about = ast.get_docstring(ast.parse(path.read_bytes())) or ""
                print(f"  {stem:24}{about.splitlines()[0]}")
            continue
        try:
            names = [f"{name}/{each}" for each in registry.adapter(name).names()]
            text = "  ".join(names)
            if source is None and len(names) > _MOST:
                text = f"{len(names):,} environments. See them with: jaxrl-gpu list {name}"
        except UsageError as error:
            text = str(error)
        width = shutil.get_terminal_size().columns
        lines = textwrap.wrap(text, width - 2, break_on_hyphens=False, break_long_words=False)
        print(f"{name}:", *(f"  {line}" for line in lines), "", sep="\n")
