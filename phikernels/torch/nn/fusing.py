"""Lets a convolution do the work of the BatchNorm and the ReLU that follow it in a SparseSequential.

Every call reads the modules and their weights anew, so no change to a model can be missed.
"""

from collections.abc import Iterable
from typing import Any

import torch

from phikernels.torch import internals
from phikernels.torch.nn.convolution import SparseConvolution
from phikernels.torch.nn.pointwise import SparseBatchNorm, SparseReLU, SparseSyncBatchNorm
from phikernels.torch.nn.voxels import SparseConvTensor

NORMS = (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm, SparseBatchNorm, SparseSyncBatchNorm)
RELUS = (torch.nn.ReLU, SparseReLU)


class Run:
    """Computes `relu(norm(layer(x)))`, where the norm and the ReLU may be absent."""

    def __init__(self, layer: SparseConvolution) -> None:
        self.layer, self.relu = layer, False
        self.norm: Any = None

    def takes(self, module: Any) -> bool:
        """Add the next module to the run, if it can be part of it."""
        if self.relu or type(module) not in (*NORMS, *RELUS) or not _is_unwatched(module):
            return False
        if type(module) in RELUS:
            self.relu = True
            return True
        if self.norm is not None or module.training or module.running_mean is None:
            return False
        if module.running_mean.shape != (self.layer.out_channels,):
            return False
        self.norm = module
        return True

    def __call__(self, input: SparseConvTensor) -> SparseConvTensor:
        layer, norm, bias = self.layer, self.norm, self.layer.bias
        kernel = layer._kernel_for(input, layer.weight, bias)
        if norm is not None:
            exact = torch.promote_types(kernel.dtype, torch.float32)
            scale = (norm.running_var.to(exact) + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
            shift = ((0 if bias is None else bias) - norm.running_mean.to(exact)) * scale
            bias = (shift if norm.bias is None else shift + norm.bias).to(kernel.dtype)
            kernel = (kernel * scale).to(kernel.dtype)
        return layer._apply_kernel(input, kernel, bias, relu=self.relu, may_fuse=True)


def fused(modules: Iterable[torch.nn.Module]) -> list[Any]:
    """Return the modules, with a Run in the place of each convolution and of what it takes over."""
    stages: list[Any] = []
    for module in modules:
        if isinstance(module, SparseConvolution) and module._only_convolves() and _is_unwatched(module):
            stages.append(Run(module))
        elif not (stages and isinstance(stages[-1], Run) and stages[-1].takes(module)):
            stages.append(module)
    return stages


def _is_unwatched(module: torch.nn.Module) -> bool:
    """Tell whether nobody would notice that the module is not called."""
    is_called_as_usual = "forward" not in module.__dict__ and type(module).__call__ is torch.nn.Module.__call__
    return is_called_as_usual and not internals.has_hooks(module)
