"""The convolution and pooling layers by name, with the constructors of spconv 2."""

import enum
from typing import Any

from phikernels.stored import Origin as Origin
from phikernels.torch.nn.convolution import SparseConvolution
from phikernels.torch.nn.pooling import SparseAvgPool, SparseMaxPool, StridedPooling


class ConvAlgo(enum.Enum):
    """Name one of spconv's algorithms for a layer's `algo`, which is accepted and has no effect."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class Regular(SparseConvolution):
    """The constructor of the regular convolutions, whose classes give their `ndim`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        leading = self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        kind: dict[str, Any] = {"transposed": self.transposed, "record_voxel_count": record_voxel_count}
        self._construct(*leading, **kind, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name)


class Transposed(Regular):
    """The constructor of the transposed convolutions, whose classes give their `ndim`."""

    transposed = True


class Submanifold(SparseConvolution):
    """The constructor of the submanifold convolutions, whose classes give their `ndim`."""

    subm = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        leading = self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        self._construct(*leading, subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name)


class Inverse(SparseConvolution):
    """The constructor of the inverse convolutions, whose classes give their `ndim`."""

    inverse = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: str,
        bias: bool = True,
        algo: Any = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        leading = self.ndim, in_channels, out_channels, kernel_size
        tuning = {"algo": algo, "fp32_accum": fp32_accum}
        self._construct(*leading, bias=bias, inverse=True, indice_key=indice_key, **tuning, name=name)


class SparseConv1d(Regular):
    """Convolve a 1-D grid, with an output site wherever a window holds an input site.

    The new sites are sorted. See SparseConvolution for the weight and the arguments.
    """

    ndim = 1


class SparseConv2d(Regular):
    """Convolve a 2-D grid, with an output site wherever a window holds an input site.

    The new sites are sorted. See SparseConvolution for the weight and the arguments.
    """

    ndim = 2


class SparseConv3d(Regular):
    """Convolve a 3-D grid, with an output site wherever a window holds an input site.

    The new sites are sorted. See SparseConvolution for the weight and the arguments.
    """

    ndim = 3


class SparseConv4d(Regular):
    """Convolve a 4-D grid, with an output site wherever a window holds an input site.

    The new sites are sorted. See SparseConvolution for the weight and the arguments.
    """

    ndim = 4


class SparseConvTranspose1d(Transposed):
    """Convolve a 1-D grid transposed: each input site adds to a whole window of output sites.

    The new sites are sorted, and the grid grows as in torch. See SparseConvolution for the weight and the arguments.
    """

    ndim = 1


class SparseConvTranspose2d(Transposed):
    """Convolve a 2-D grid transposed: each input site adds to a whole window of output sites.

    The new sites are sorted, and the grid grows as in torch. See SparseConvolution for the weight and the arguments.
    """

    ndim = 2


class SparseConvTranspose3d(Transposed):
    """Convolve a 3-D grid transposed: each input site adds to a whole window of output sites.

    The new sites are sorted, and the grid grows as in torch. See SparseConvolution for the weight and the arguments.
    """

    ndim = 3


class SparseConvTranspose4d(Transposed):
    """Convolve a 4-D grid transposed: each input site adds to a whole window of output sites.

    The new sites are sorted, and the grid grows as in torch. See SparseConvolution for the weight and the arguments.
    """

    ndim = 4


class SubMConv1d(Submanifold):
    """Convolve a 1-D grid at the input's own sites, which keep their order (a submanifold convolution).

    `kernel_size` is odd, `stride` is 1, and `padding` has no effect. See SparseConvolution for the other arguments.
    """

    ndim = 1


class SubMConv2d(Submanifold):
    """Convolve a 2-D grid at the input's own sites, which keep their order (a submanifold convolution).

    `kernel_size` is odd, `stride` is 1, and `padding` has no effect. See SparseConvolution for the other arguments.
    """

    ndim = 2


class SubMConv3d(Submanifold):
    """Convolve a 3-D grid at the input's own sites, which keep their order (a submanifold convolution).

    `kernel_size` is odd, `stride` is 1, and `padding` has no effect. See SparseConvolution for the other arguments.
    """

    ndim = 3


class SubMConv4d(Submanifold):
    """Convolve a 4-D grid at the input's own sites, which keep their order (a submanifold convolution).

    `kernel_size` is odd, `stride` is 1, and `padding` has no effect. See SparseConvolution for the other arguments.
    """

    ndim = 4


class SparseInverseConv1d(Inverse):
    """Convolve a 1-D grid back to the sites from before the layer with the same `indice_key` and `kernel_size`.

    The input may have been reordered, pruned or added to since that layer. An absent site counts as zeros.
    """

    ndim = 1


class SparseInverseConv2d(Inverse):
    """Convolve a 2-D grid back to the sites from before the layer with the same `indice_key` and `kernel_size`.

    The input may have been reordered, pruned or added to since that layer. An absent site counts as zeros.
    """

    ndim = 2


class SparseInverseConv3d(Inverse):
    """Convolve a 3-D grid back to the sites from before the layer with the same `indice_key` and `kernel_size`.

    The input may have been reordered, pruned or added to since that layer. An absent site counts as zeros.
    """

    ndim = 3


class SparseInverseConv4d(Inverse):
    """Convolve a 4-D grid back to the sites from before the layer with the same `indice_key` and `kernel_size`.

    The input may have been reordered, pruned or added to since that layer. An absent site counts as zeros.
    """

    ndim = 4


class SparseMaxPool1d(StridedPooling, SparseMaxPool):
    """Take the maximum over the sites in each 1-D window that holds one. `stride` defaults to `kernel_size`."""

    ndim = 1


class SparseMaxPool2d(StridedPooling, SparseMaxPool):
    """Take the maximum over the sites in each 2-D window that holds one. `stride` defaults to `kernel_size`."""

    ndim = 2


class SparseMaxPool3d(StridedPooling, SparseMaxPool):
    """Take the maximum over the sites in each 3-D window that holds one. `stride` defaults to `kernel_size`."""

    ndim = 3


class SparseMaxPool4d(StridedPooling, SparseMaxPool):
    """Take the maximum over the sites in each 4-D window that holds one. `stride` defaults to `kernel_size`."""

    ndim = 4


class SparseAvgPool1d(StridedPooling, SparseAvgPool):
    """Take the mean over the sites in each 1-D window that holds one. `stride` defaults to `kernel_size`."""

    ndim = 1


class SparseAvgPool2d(StridedPooling, SparseAvgPool):
    """Take the mean over the sites in each 2-D window that holds one. `stride` defaults to `kernel_size`."""

    ndim = 2


class SparseAvgPool3d(StridedPooling, SparseAvgPool):
    """Take the mean over the sites in each 3-D window that holds one. `stride` defaults to `kernel_size`."""

    ndim = 3
