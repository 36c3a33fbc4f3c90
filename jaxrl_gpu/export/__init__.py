"""A policy in a form that needs neither JAX nor this package.

What is exported is the policy's own JAX program, operation by operation, so the normaliser, the
clipping and the action bounds come with it, and so do your own agents and networks.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from jaxrl_gpu.envs.loading import require
from jaxrl_gpu.export.graph import graph_of
from jaxrl_gpu.policy import Policy

__all__ = ["to_onnx", "to_torch"]


def to_torch(policy: Policy, path: str | os.PathLike[str] | None = None) -> Any:
    """A `torch.nn.Module`: `module(obs)`, or with memory `module(carry, obs) -> (carry, action)`.

    Args:
        path: Also save it: for `torch.export.load` if this ends in .pt2, else for `torch.jit.load`.
    """
    require("torch", "torch")
    from jaxrl_gpu.export import torch_module

    graph = graph_of(policy)
    module = torch_module.build(graph)
    if path is not None:
        torch_module.save(module, graph, Path(path).expanduser())
    return module


def to_onnx(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Writes an ONNX file whose arrays have a free first axis.

    Its input is "obs", or the entries of a dict observation by name, and its output is "action".
    With memory it also takes "carry" and gives "next_carry".
    """
    require("onnx", "onnx")
    from jaxrl_gpu.export import onnx_file

    Path(path).expanduser().write_bytes(onnx_file.build(graph_of(policy)).SerializeToString())
