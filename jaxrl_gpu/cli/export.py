"""`jaxrl-gpu export`."""

from __future__ import annotations

from jaxrl_gpu.cli import flags
from jaxrl_gpu.cli.output import checked, writing
from jaxrl_gpu.errors import choose

_SUFFIXES = {"onnx": (".onnx",), "torch": (".pt", ".pt2")}


def main(args: list[str]) -> None:
    flags.call(export_run, args, "export")


def export_run(
    run_dir: str,
    /,
    format: str | None = None,
    output: str | None = None,
    checkpoint: str = "newest",
    member: int | None = None,
    trust: bool = False,
) -> None:
    """Write a run's policy as a file that needs neither JAX nor this package.

    Args:
        run_dir: The run.
        format: onnx or torch. None: as the output's name says, else onnx.
        output: An .onnx, .pt (TorchScript) or .pt2 (torch.export) file. None: one in the run.
        checkpoint: newest, best (by evaluation) or a step.
        member: Which of a population. None: the one with the best last evaluation.
        trust: Import the run's own agent, which runs its code.
    """
    from jaxrl_gpu import export
    from jaxrl_gpu.run import saved

    suffixes = (
        _SUFFIXES[choose("format", format, _SUFFIXES)] if format else sum(_SUFFIXES.values(), ())
    )
    policy = saved.load_policy(run_dir, checkpoint=checkpoint, member=member, trust=trust)
    path = checked(output or saved.locate(run_dir)[0].path / f"policy{suffixes[0]}", suffixes)
    with writing(path) as partial:
        (export.to_onnx if partial.suffix == ".onnx" else export.to_torch)(policy, partial)
