"""SparseConvTensor, with all of spconv's attributes."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from phikernels.compat.absent import missing_names, refusing
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.windows import per_axis
from phikernels.torch import nn
from phikernels.torch.nn.pytrees import dataclass_fields
from phikernels.torch.nn.sites import Grid, Sites

from ..core import ConvAlgo as ConvAlgo
from ..left_out import IMPLICIT_GEMM, INTERNALS, QUANTISATION
from ..tools import CUDAKernelTimer as CUDAKernelTimer
from .dialect import SPCONV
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

    _dialect = SPCONV
    __dataclass_fields__ = dataclass_fields(*nn.SparseConvTensor.__dataclass_fields__, "grid", "voxel_num", "benchmark")
    # For a tensor that torch has rebuilt as a pytree.
    grid: Any = torch.empty(0)
    voxel_num = force_algo = thrust_allocator = int8_scale = None
    benchmark, benchmark_record, _timer = False, cast(dict[str, Any], {}), CUDAKernelTimer()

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
        self.grid = SparseConvTensor.grid if grid is None else grid
        self.voxel_num, self.benchmark, self.force_algo, self.benchmark_record = voxel_num, benchmark, force_algo, {}

    def _with(
        self, features: torch.Tensor, sites: Sites, grid: Grid, indice_dict: dict[Any, Any]
    ) -> "SparseConvTensor":
        out = SparseConvTensor._of(features, sites, grid, indice_dict)
        out.grid, out.voxel_num = self.grid, self.voxel_num
        out.benchmark, out.benchmark_record = self.benchmark, self.benchmark_record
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

    __iadd__ = nn.SparseConvTensor.__add__

    @property
    def sparity(self) -> Any:
        """Return the share of cells that hold a site. The name is spconv 1's."""
        return len(self.features) / self.spatial_size / self.batch_size


torch.serialization.add_safe_globals([SparseConvTensor])


def expand_nd(ndim: int, val: Any) -> list[int]:
    return list(per_axis("val", val, -1, ndim))


def scatter_nd(indices: torch.Tensor, updates: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return zeros of `shape`, with each of `updates` at the position in the last axis of `indices`."""
    axes = indices.shape[-1]
    where = tuple(indices.reshape(-1, axes).long().T)
    return updates.new_zeros(tuple(shape)).index_put_(where, updates.reshape(len(where[0]), *shape[axes:]))


__getattr__ = missing_names(__name__)
