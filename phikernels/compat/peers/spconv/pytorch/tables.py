"""Modules that take or return lists. As in spconv, AddTable and JoinTable go row by row, whatever the sites are."""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels.compat.absent import missing_names
from phikernels.errors import InvalidArgumentError
from phikernels.torch import nn
from phikernels.torch.nn.sites import is_certain

from .core import SparseConvTensor as SparseConvTensor
from .modules import SparseModule as SparseModule


class _KeepsSize:
    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


def _features_of(tensors: Sequence[nn.SparseConvTensor]) -> list[torch.Tensor]:
    first = tensors[0]
    for each in tensors:
        has_other_rows = is_certain(each.features.shape[0] != first.features.shape[0])
        if has_other_rows or list(each.spatial_shape) != list(first.spatial_shape):
            raise InvalidArgumentError(
                f"the inputs must have the same sites, got {first} and {each}; AddTableMisaligned adds any"
            )
    return [each.features for each in tensors]


class JoinTable(_KeepsSize, nn.SparseModule):
    def forward(self, input: Sequence[nn.SparseConvTensor]) -> nn.SparseConvTensor:
        return input[0].replace_feature(torch.cat(_features_of(input), dim=1))


class AddTable(_KeepsSize, nn.SparseModule):
    def forward(self, input: Sequence[nn.SparseConvTensor]) -> nn.SparseConvTensor:
        first, *others = _features_of(input)
        return input[0].replace_feature(sum(others, first))


class AddTableMisaligned(_KeepsSize, nn.AddTable):
    pass


class ConcatTable(nn.ConcatTable):
    def input_spatial_size(self, out_size: Any) -> Any:
        first: Any = next(self.children())
        return first.input_spatial_size(out_size)


__getattr__ = missing_names(__name__)
