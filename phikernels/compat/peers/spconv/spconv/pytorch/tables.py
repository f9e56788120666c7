"""Modules that take or return lists."""

from typing import Any

from phikernels.compat.absent import missing_names
from phikernels.torch import nn

from .core import SparseConvTensor as SparseConvTensor
from .modules import SparseModule as SparseModule


class _KeepsSize:
    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


class JoinTable(_KeepsSize, nn.JoinTable):
    pass


class AddTable(_KeepsSize, nn.AddTable):
    pass


class AddTableMisaligned(_KeepsSize, nn.AddTable):
    pass


class ConcatTable(nn.ConcatTable):
    def input_spatial_size(self, out_size: Any) -> Any:
        first: Any = next(self.children())
        return first.input_spatial_size(out_size)


__getattr__ = missing_names(__name__)
