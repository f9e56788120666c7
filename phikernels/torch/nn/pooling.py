"""Pooling over windows, and over whole samples."""

from typing import Any

import torch

from phikernels.torch.memory.indexes import unwrap
from phikernels.torch.nn import sliding
from phikernels.torch.nn.containers import SparseModule
from phikernels.torch.nn.voxels import SparseConvTensor, require_sparse
from phikernels.torch.nn.windowed import Windowed
from phikernels.torch.nn.windows import Step
from phikernels.torch.reductions import scatter


class Pooling(Windowed):
    """Reduces the sites in each window. With `subm`, there is a window around each input site and no other."""

    _pool_type: str

    def __init__(
        self,
        ndim: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: Any = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(ndim, kernel_size, stride, padding, dilation, subm, indice_key, algo, record_voxel_count, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        self._check_input(input)
        (sites, grid), windows = input._placed(), self._windows()
        repeats = None if input._sites.is_distinct else self._repeats(sites, grid)
        if repeats is None:
            features, out_sites = sliding.pool(input.features, sites, grid, windows, self._pool_type)
        else:
            merged = repeats.merged(input.features, self._pool_type)
            features, out_sites = sliding.pool(merged, repeats.sites, grid, windows, self._pool_type)
            if self.subm:
                features, out_sites = repeats.copied(features), sites
        return self._output(input, features, Step(sites, grid, windows, out_sites), repeats is not None)


class SparseMaxPool(Pooling):
    """Takes the maximum over the sites in each window, on a grid of `ndim` axes."""

    _pool_type = "MAX"


class SparseAvgPool(Pooling):
    """Takes the mean of the sites in each window, on a grid of `ndim` axes. Absent sites are not counted."""

    _pool_type = "MEAN"


class StridedPooling(Pooling):
    """The constructor of the pooling layers whose class gives their `ndim`."""

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: str | None = None,
        algo: Any = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(self.ndim, *window, indice_key, algo=algo, record_voxel_count=record_voxel_count, name=name)


class SparseGlobalMaxOrAvgPool(SparseModule):
    """Reduces all the sites of each sample, to a dense `[batch_size, C]`. A sample with no sites gives zeros."""

    def __init__(self, is_mean: bool, name: str | None = None) -> None:
        super().__init__(name)
        self.is_mean = is_mean

    def forward(self, input: SparseConvTensor) -> torch.Tensor:
        require_sparse("a sparse layer's input", input)
        sites, grid = input._placed()
        samples = unwrap(sites)[0].to(input.features.device)
        return scatter(input.features, samples, dim=0, dim_size=grid[0], reduce="mean" if self.is_mean else "max")


class SparseGlobalAvgPool(SparseGlobalMaxOrAvgPool):
    """Takes the mean of each sample's sites."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(True, name)


class SparseGlobalMaxPool(SparseGlobalMaxOrAvgPool):
    """Takes the maximum over each sample's sites."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(False, name)
