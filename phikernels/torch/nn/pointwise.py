"""Modules that have no windows: those that act on the features, the tables, and the end of a sparse network."""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels.torch.nn.modules import SparseModule
from phikernels.torch.nn.statistics import promise_rows
from phikernels.torch.nn.voxels import SparseConvTensor, features_on, require_sparse, sparse_add


def promise_sites(module: torch.nn.Module, sites: int) -> None:
    if module.training and isinstance(module, (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm)):
        promise_rows(sites)


class OnFeatures(torch.nn.Module):
    """Lets the torch module that comes after it among the base classes take a SparseConvTensor too."""

    def forward(self, input: Any) -> Any:
        if not isinstance(input, SparseConvTensor):
            return super().forward(input)
        promise_sites(self, input.features.shape[0])
        return input.replace_feature(super().forward(input.features))


class SparseBatchNorm(OnFeatures, torch.nn.BatchNorm1d):
    """Apply BatchNorm1d to the features of a SparseConvTensor, over the sites of all samples, or to a dense tensor."""


class SparseSyncBatchNorm(OnFeatures, torch.nn.SyncBatchNorm):
    """Apply SyncBatchNorm, which uses the statistics of all processes, to a SparseConvTensor or a dense tensor."""


class SparseReLU(OnFeatures, torch.nn.ReLU):
    """Apply ReLU to the features of a SparseConvTensor, or to a dense tensor."""


class SparseIdentity(OnFeatures, torch.nn.Identity):
    """Return a SparseConvTensor with the same features, or a dense tensor as it is."""


class ToDense(SparseModule):
    """Turn a SparseConvTensor into a dense `[N, C, *spatial_shape]` tensor."""

    def forward(self, x: SparseConvTensor) -> torch.Tensor:
        require_sparse("the input of ToDense", x)
        return x.dense()


class ConcatTable(SparseModule):
    """Give one input to each of the modules, and return the list of their outputs."""

    def add(self, module: torch.nn.Module) -> "ConcatTable":
        """Append a module, and return the table, so that calls can be chained."""
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        modules: Any = self._modules.values()
        return [module(input) for module in modules]


class AddTable(SparseModule):
    """Add a list of sparse tensors site by site, as `sparse_add` does."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class JoinTable(SparseModule):
    """Concatenate the channels of a list of sparse tensors that have the same sites in the same order."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        for each in input:
            require_sparse("each input of JoinTable", each)
        message = "JoinTable needs the same sites in the same order; add tensors that have other sites with sparse_add"
        return input[0].replace_feature(torch.cat([features_on(input[0], each, message) for each in input], dim=1))
