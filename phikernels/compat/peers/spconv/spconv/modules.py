"""The containers, where spconv 1 has them."""

from typing import Any

import torch

from phikernels.compat.absent import missing_names
from phikernels.torch import nn

from .pytorch import modules
from .pytorch.modules import SparseModule, is_sparse_conv, is_spconv_module

__all__ = ["SparseModule", "SparseSequential", "is_sparse_conv", "is_spconv_module"]


class SparseSequential(modules.SparseSequential):
    """A dense module's result replaces the features of the tensor that it was given, which the caller may hold too."""

    def _run_dense(self, module: torch.nn.Module, input: nn.SparseConvTensor) -> Any:
        out = super()._run_dense(module, input)
        if is_spconv_module(module):
            return out
        input.features = out.features
        return input


__getattr__ = missing_names(__name__)
