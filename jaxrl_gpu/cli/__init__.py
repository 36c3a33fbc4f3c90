"""The `jaxrl-gpu` command. Each subcommand is a module whose `main` has its flags as arguments."""

import importlib
import os
import sys
from collections.abc import Sequence

from jaxrl_gpu import __version__
from jaxrl_gpu.cli.common import flags, process
from jaxrl_gpu.cli.common.display import Display
from jaxrl_gpu.errors import TrainingError, UsageError, choose
from jaxrl_gpu.support.files import explain

COMMANDS = {
    "train": "Train from a config, or resume a run.",
    "tune": "Search hyperparameters, and write the best as a config.",
    "eval": "Evaluate a run's policy.",
    "render": "Make a video of a run's policy.",
    "report": "Write a report on one run, or compare several.",
    "export": "Export a run's policy to ONNX or torch, for deployment.",
    "list": "Show the environments and the bundled configs.",
    "init": "Create a starter project.",
    "doctor": "Troubleshoot: check the devices, the versions and the kernel compiler.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 2 for bad input, 1 for a run that failed."""
    name, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help"):
        lines = [f"  {command:8}{text}" for command, text in COMMANDS.items()]
        print("usage: jaxrl-gpu COMMAND [--help] ...\n", *lines, sep="\n")
        return 0
    if name == "--version":
        print(__version__)
        return 0
    try:
        with process.as_command():
            name = choose("command", name, COMMANDS)
            # These two show their progress, and their flags depend on the config that they name.
            trains = name in ("train", "tune")
            display = Display(process.STARTED, stderr=not trains)
            with display.heartbeat(f"Running {name}"):
                command = importlib.import_module(f"{__name__}.{name}").main
                if trains:
                    command(args, display)
                else:
                    flags.call(command, args, name)
    except (UsageError, TrainingError, OSError) as error:
        if os.environ.get("JAXRL_GPU_TRACEBACK"):
            raise
        parts = (error.filename, explain(error)) if isinstance(error, OSError) else (error,)
        print("Error", *filter(None, parts), sep=": ", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as stop:
        return 143 if isinstance(stop, process.Terminated) else 130
    return 0
