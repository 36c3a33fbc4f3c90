"""`jaxrl-gpu export`."""

from jaxrl_gpu.errors import choose
from jaxrl_gpu.support.files import output_file

_SUFFIXES = {"onnx": (".onnx",), "torch": (".pt", ".pt2")}


def main(
    run_dir: str,
    /,
    format: str | None = None,
    output: str | None = None,
    checkpoint: str = "newest",
    member: int | None = None,
    one_hot: bool = True,
    trust: bool = False,
) -> None:
    """Write a run's policy as a file that needs neither JAX nor this package.

    Args:
        run_dir: The run directory.
        format: onnx or torch. None: as the output's name says, else onnx.
        output: An .onnx, .pt (TorchScript) or .pt2 (torch.export) file. None: one in the run.
        checkpoint: newest, best (by evaluation) or a step.
        member: A member of a population. None: the one with the best last evaluation.
        one_hot: If off, the export takes a simulator's Discrete observations as integers.
        trust: Import the run's own agent, which runs its code.
    """
    from jaxrl_gpu import export
    from jaxrl_gpu.storage import loading

    formats = [choose("format", format, _SUFFIXES)] if format else _SUFFIXES
    suffixes = [suffix for name in formats for suffix in _SUFFIXES[name]]
    policy = loading.load_policy(run_dir, checkpoint=checkpoint, member=member, trust=trust)
    path = output_file(output or loading.locate(run_dir)[0].path / f"policy{suffixes[0]}", suffixes)
    write = export.to_onnx if path.suffix.lower() == ".onnx" else export.to_torch
    write(policy, path, one_hot=one_hot)
    print(f"Wrote {path}")
