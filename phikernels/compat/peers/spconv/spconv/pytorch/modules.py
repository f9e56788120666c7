"""The containers, and the small modules."""

import time
from typing import Any

import torch

from phikernels.compat.absent import missing_names
from phikernels.torch import nn
from phikernels.torch.nn import SparseBatchNorm as SparseBatchNorm
from phikernels.torch.nn import SparseIdentity as SparseIdentity
from phikernels.torch.nn import SparseModule as SparseModule
from phikernels.torch.nn import SparseReLU as SparseReLU
from phikernels.torch.nn import SparseSyncBatchNorm as SparseSyncBatchNorm
from phikernels.torch.nn.sites import is_certain


def is_spconv_module(module: Any) -> bool:
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def is_sparse_conv(module: Any) -> bool:
    return isinstance(module, nn.SparseConvolution)


class SparseSequential(nn.SparseSequential):
    def add(self, module: torch.nn.Module, name: str | None = None) -> None:
        """Append a module. One that is given the name of an earlier module takes its place."""
        if name is None:
            super().add(module)
        else:
            self.add_module(name, module)

    def _run_dense(self, module: torch.nn.Module, input: nn.SparseConvTensor) -> Any:
        if is_spconv_module(module):
            return module(input)
        return input if is_certain(input._features.shape[0] == 0) else super()._run_dense(module, input)


def assign_name_for_sparse_modules(module: torch.nn.Module) -> None:
    for name, each in module.named_modules():
        if isinstance(each, SparseModule):
            each._sparse_unique_name = name


class PrintTensorMeta(torch.nn.Module):
    """Prints the least, the greatest and the mean of the features, and passes its input on."""

    def forward(self, x: Any) -> Any:
        features = x.features if isinstance(x, nn.SparseConvTensor) else x
        print(features.min(), features.max(), features.mean())
        return x


class PrintCurrentTime(torch.nn.Module):
    """Prints the seconds since it was made or reset, and passes its input on."""

    def __init__(self) -> None:
        super().__init__()
        self.first_time = time.time()

    def forward(self, x: Any, msg: str = "", reset: bool = False) -> Any:
        self.first_time = time.time() if reset else self.first_time
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        print(msg, time.time() - self.first_time)
        return x


__getattr__ = missing_names(__name__)
