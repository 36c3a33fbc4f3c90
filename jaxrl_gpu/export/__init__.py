"""Exports a policy for deployment, in a form that needs neither JAX nor this package.

The export is the policy's own JAX program, operation by operation, so the normaliser, the
clipping and the action bounds come with it, and so do your own agents and networks.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.envs.loading import needs
from jaxrl_gpu.export.graph import graph_of
from jaxrl_gpu.support.files import AnyPath, absolute, write_atomic

if TYPE_CHECKING:
    import torch

__all__ = ["to_onnx", "to_torch"]


def to_torch(
    policy: Policy, path: AnyPath | None = None, *, one_hot: bool = True
) -> "torch.nn.Module":
    """A `torch.nn.Module`: `module(obs)`, or if recurrent, `module(carry, obs) -> (carry, action)`.

    Args:
        path: Also save it: for `torch.export.load` if this ends in .pt2, else for `torch.jit.load`.
        one_hot: False takes a simulator's `Discrete` observations as integers.
    """
    with needs("torch"):
        from jaxrl_gpu.export import torch_module

    graph = graph_of(policy, one_hot)
    module = torch_module.build(graph)
    if path is not None:
        as_program = Path(path).suffix.lower() == ".pt2"
        write_atomic(absolute(path), torch_module.serialize(module, graph, as_program))
    return module


def to_onnx(policy: Policy, path: AnyPath, *, one_hot: bool = True) -> None:
    """Writes an ONNX file whose arrays have a free first axis.

    Its input is "obs", or the entries of a dict observation by name, and its output is "action",
    or for several arrays "action/NAME". A recurrent policy also takes "carry" and returns "next_carry".
    `one_hot` is as for `to_torch`.

    Its metadata holds JSON: "inputs" and "outputs", with the name, shape and dtype of each; and
    where the environment has them, "control_period" in seconds and the names of the "actuators".
    """
    with needs("onnx"):
        from jaxrl_gpu.export import onnx_file

    metadata = {"control_period": policy.spec.period, "actuators": policy.spec.actuators}
    model = onnx_file.build(graph_of(policy, one_hot), {k: v for k, v in metadata.items() if v})
    write_atomic(absolute(path), model.SerializeToString())
