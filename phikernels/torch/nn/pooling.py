"""Pooling over windows, and over whole samples."""

from typing import Any

import torch

from phikernels.torch.memory.indexes import FrozenIndex, freeze, per_index
from phikernels.torch.nn import sliding
from phikernels.torch.nn.modules import SparseModule
from phikernels.torch.nn.voxels import SparseConvTensor, require_sparse
from phikernels.torch.nn.windowed import Windowed
from phikernels.torch.reductions import scatter


class Pooling(Windowed):
    """Reduces the sites in each window. With `subm`, there is a window around each input site and no other."""

    _reduce: str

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
        placed, windows = input._placed(self._dialect.is_lenient), self._windows()
        features, (sites, grid, repeats) = input._features, placed
        if repeats is not None:
            features, sites = repeats.merged(features, self._reduce), repeats.sites
        features, sites = sliding.pool(features, sites, grid, windows, self._reduce)
        if repeats is not None and self.subm:
            features = repeats.copied(features)
        return self._output(input, placed, windows, features, sites)


class SparseMaxPool(Pooling):
    """Takes the maximum over the sites in each window, on a grid of `ndim` axes."""

    _reduce = "max"


class SparseAvgPool(Pooling):
    """Takes the mean of the sites in each window, on a grid of `ndim` axes. Absent sites are not counted."""

    _reduce = "mean"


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
        # Not through `super()`, since the stand-in for spconv gives this constructor to other subclasses of Pooling.
        Pooling.__init__(self, self.ndim, *window, indice_key, False, algo, record_voxel_count, name)


class SparseGlobalMaxOrAvgPool(SparseModule):
    """Reduces all the sites of each sample, to a dense `[batch_size, C]`. A sample with no sites gives zeros."""

    def __init__(self, is_mean: bool, name: str | None = None) -> None:
        super().__init__(name)
        self.is_mean = is_mean

    def forward(self, input: SparseConvTensor) -> torch.Tensor:
        require_sparse("a sparse layer's input", input)
        reduce = "mean" if self.is_mean else "max"
        return scatter(input.features, samples_of(input), dim=0, dim_size=input._grid()[0], reduce=reduce)


def samples_of(x: SparseConvTensor) -> FrozenIndex:
    """Return the batch number of each row."""
    samples: FrozenIndex = _batch_numbers(x._frozen(), x.features.device)
    return samples


@per_index
def _batch_numbers(sites: torch.Tensor, device: torch.device) -> FrozenIndex:
    return freeze(sites[0].to(device))


class SparseGlobalAvgPool(SparseGlobalMaxOrAvgPool):
    """Take the mean of each sample's rows, as a dense `[batch_size, C]`. A sample with no sites gives zeros."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(True, name)


class SparseGlobalMaxPool(SparseGlobalMaxOrAvgPool):
    """Take the maximum of each sample's rows, as a dense `[batch_size, C]`. A sample with no sites gives zeros."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(False, name)
