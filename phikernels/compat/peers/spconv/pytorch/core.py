"""SparseConvTensor, with all of spconv's attributes and its rules for `+` and for repeated sites."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from phikernels.compat.absent import missing_names, refusing
from phikernels.errors import InvalidArgumentError
from phikernels.torch import nn
from phikernels.torch.memory.indexes import unwrap
from phikernels.torch.nn.sites import Sites, has_data, repeats_in
from phikernels.torch.nn.windows import per_axis

from ..core import ConvAlgo as ConvAlgo
from ..left_out import IMPLICIT_GEMM, INTERNALS, QUANTISATION
from ..tools import CUDAKernelTimer as CUDAKernelTimer
from .indice_data import IndiceData as IndiceData

SpConvTensorMeta = type


class ImplicitGemmIndiceData:
    """For `isinstance` tests. No entry of an `indice_dict` is one."""

    __init__ = refusing(f"{__name__}.ImplicitGemmIndiceData", IMPLICIT_GEMM)


class ThrustSortAllocator:
    """For annotations. No tensor has one."""

    __init__ = refusing(f"{__name__}.ThrustSortAllocator", INTERNALS)


class SparseConvTensor(nn.SparseConvTensor):
    """The attributes that only tune or time spconv are passed from tensor to tensor, and not used."""

    def __init__(
        self,
        features: torch.Tensor,
        indices: Any,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Any = None,
        voxel_num: Any = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        super().__init__(features, indices, spatial_shape, batch_size, indice_dict=indice_dict)
        if features.is_quantized:
            refusing("spconv.pytorch.SparseConvTensor with quantised features", QUANTISATION)()
        self.grid: Any = torch.empty(0) if grid is None else grid
        self.voxel_num, self.benchmark, self.force_algo = voxel_num, benchmark, force_algo
        self.benchmark_record: dict[str, Any] = {}
        self.thrust_allocator = self.int8_scale = None
        self._timer = CUDAKernelTimer(enable_timer)

    def _with(
        self, features: torch.Tensor, sites: Sites, spatial_shape: Sequence[int], indice_dict: dict[Any, Any]
    ) -> "SparseConvTensor":
        out = SparseConvTensor(features, sites, spatial_shape, self.batch_size, self.grid, self.voxel_num, indice_dict)
        out.benchmark, out.benchmark_record, out._timer = self.benchmark, self.benchmark_record, self._timer
        out.thrust_allocator, out.force_algo, out.int8_scale = self.thrust_allocator, self.force_algo, self.int8_scale
        return out

    @property
    def is_quantized(self) -> bool:
        return self.features.is_quantized

    def q_scale(self) -> float:
        raise InvalidArgumentError(f"this tensor is not quantised: {QUANTISATION}")

    def dequantize(self) -> nn.SparseConvTensor:
        return self.replace_feature(self.features.dequantize())

    @property
    def spatial_size(self) -> Any:
        return np.prod(self.spatial_shape)

    def find_indice_pair(self, key: Any) -> Any:
        return None if key is None else self.indice_dict.get(key)

    def shadow_copy(self) -> nn.SparseConvTensor:
        return self.replace_feature(self.features)

    def minus(self) -> nn.SparseConvTensor:
        return self.replace_feature(-self.features)

    def dense(self, channels_first: bool = True) -> torch.Tensor:
        """Return the dense tensor. A repeated site has the features of its last row, as in spconv on the CPU."""
        sites, grid = self._placed()
        repeats = repeats_in(sites, grid) if has_data(unwrap(sites)) else None
        x = self if repeats is None else self.select_by_index(repeats.chosen("amax"))
        return nn.SparseConvTensor.dense(x, channels_first)

    def __add__(self, other: nn.SparseConvTensor | torch.Tensor) -> nn.SparseConvTensor:
        """Add the features row by row, whatever the sites are."""
        return super().__add__(other.features if isinstance(other, nn.SparseConvTensor) else other)

    __iadd__ = __radd__ = __add__


def expand_nd(ndim: int, val: Any) -> list[int]:
    return per_axis("val", val, ndim, -1)


def scatter_nd(indices: torch.Tensor, updates: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return zeros of `shape`, with each of `updates` at the position in the last axis of `indices`."""
    axes = indices.shape[-1]
    where = tuple(indices.reshape(-1, axes).long().T)
    return updates.new_zeros(tuple(shape)).index_put_(where, updates.reshape(len(where[0]), *shape[axes:]))


__getattr__ = missing_names(__name__)
