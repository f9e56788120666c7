"""Modules that have no windows: those that act on the features, the tables, and the end of a sparse network."""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels.errors import InvalidArgumentError
from phikernels.torch.memory.indexes import unwrap
from phikernels.torch.nn.containers import SparseModule, promise_sites
from phikernels.torch.nn.sites import has_data
from phikernels.torch.nn.voxels import SparseConvTensor, require_sparse, sparse_add


class OnFeatures(torch.nn.Module):
    """Lets the torch module that comes after it among the base classes take a SparseConvTensor too."""

    def forward(self, input: Any) -> Any:
        if not isinstance(input, SparseConvTensor):
            return super().forward(input)
        promise_sites(self, input.features.shape[0])
        return input.replace_feature(super().forward(input.features))


class SparseBatchNorm(OnFeatures, torch.nn.BatchNorm1d):
    """Normalises the features of a SparseConvTensor, or a dense tensor."""


class SparseSyncBatchNorm(OnFeatures, torch.nn.SyncBatchNorm):
    """Normalises the features of a SparseConvTensor, or a dense tensor, with the statistics of all processes."""


class SparseReLU(OnFeatures, torch.nn.ReLU):
    """Applies ReLU to the features of a SparseConvTensor, or to a dense tensor."""


class SparseIdentity(OnFeatures, torch.nn.Identity):
    """Returns a SparseConvTensor with the same features, or a dense tensor as it is."""


class ToDense(SparseModule):
    """Turns a SparseConvTensor into a dense `[N, C, *spatial_shape]` tensor."""

    def forward(self, x: SparseConvTensor) -> torch.Tensor:
        require_sparse("the input of ToDense", x)
        return x.dense()


class ConcatTable(SparseModule):
    """Gives one input to each of its modules, and returns the list of their outputs."""

    def add(self, module: torch.nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        modules: Any = self._modules.values()
        return [module(input) for module in modules]


class AddTable(SparseModule):
    """Adds a list of sparse tensors, as `sparse_add` does."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class JoinTable(SparseModule):
    """Concatenates the channels of a list of sparse tensors that have the same sites in the same order."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        for each in input:
            require_sparse("each input of JoinTable", each)
            if has_data(unwrap(each._sites.frozen())) and not each._sites.equals(input[0]._sites):
                raise InvalidArgumentError(
                    f"JoinTable needs the same sites in the same order; got {input[0]} and {each}"
                )
        return input[0].replace_feature(torch.cat([each.features for each in input], dim=1))
