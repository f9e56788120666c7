"""The convolution and pooling layers by name, with the constructors of spconv 2."""

import enum
from typing import Any

from phikernels.stored import Origin as Origin
from phikernels.torch.nn.convolution import SparseConvolution
from phikernels.torch.nn.pooling import SparseAvgPool, SparseMaxPool, StridedPooling


class ConvAlgo(enum.Enum):
    """spconv's choices of algorithm, so that a model which names one still runs."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class Regular(SparseConvolution):
    """A convolution with an output site wherever its window holds an input site. The sites come sorted."""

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
        super().__init__(*leading, **kind, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name)


class Transposed(Regular):
    """A transposed convolution: each input site adds to a whole window of output sites. The sites come sorted."""

    transposed = True


class Submanifold(SparseConvolution):
    """A submanifold convolution: the output has the input's sites, in their order. `padding` has no effect."""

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
        super().__init__(*leading, subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name)


class Inverse(SparseConvolution):
    """Returns to the sites from before the convolution or pooling with the same `indice_key`.

    The input may have other sites by now, or the same in another order. One that is absent counts as zeros.
    """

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
        super().__init__(*leading, bias=bias, inverse=True, indice_key=indice_key, **tuning, name=name)


class SparseConv1d(Regular):
    """A 1-D convolution that makes new sites."""

    ndim = 1


class SparseConv2d(Regular):
    """A 2-D convolution that makes new sites."""

    ndim = 2


class SparseConv3d(Regular):
    """A 3-D convolution that makes new sites."""

    ndim = 3


class SparseConv4d(Regular):
    """A 4-D convolution that makes new sites."""

    ndim = 4


class SparseConvTranspose1d(Transposed):
    """A 1-D transposed convolution."""

    ndim = 1


class SparseConvTranspose2d(Transposed):
    """A 2-D transposed convolution."""

    ndim = 2


class SparseConvTranspose3d(Transposed):
    """A 3-D transposed convolution."""

    ndim = 3


class SparseConvTranspose4d(Transposed):
    """A 4-D transposed convolution."""

    ndim = 4


class SubMConv1d(Submanifold):
    """A 1-D convolution that keeps the input's sites."""

    ndim = 1


class SubMConv2d(Submanifold):
    """A 2-D convolution that keeps the input's sites."""

    ndim = 2


class SubMConv3d(Submanifold):
    """A 3-D convolution that keeps the input's sites."""

    ndim = 3


class SubMConv4d(Submanifold):
    """A 4-D convolution that keeps the input's sites."""

    ndim = 4


class SparseInverseConv1d(Inverse):
    """A 1-D convolution back to the sites from before the layer with the same `indice_key`."""

    ndim = 1


class SparseInverseConv2d(Inverse):
    """A 2-D convolution back to the sites from before the layer with the same `indice_key`."""

    ndim = 2


class SparseInverseConv3d(Inverse):
    """A 3-D convolution back to the sites from before the layer with the same `indice_key`."""

    ndim = 3


class SparseInverseConv4d(Inverse):
    """A 4-D convolution back to the sites from before the layer with the same `indice_key`."""

    ndim = 4


class SparseMaxPool1d(StridedPooling, SparseMaxPool):
    """The maximum over the sites in each 1-D window. `stride` defaults to `kernel_size`."""

    ndim = 1


class SparseMaxPool2d(StridedPooling, SparseMaxPool):
    """The maximum over the sites in each 2-D window. `stride` defaults to `kernel_size`."""

    ndim = 2


class SparseMaxPool3d(StridedPooling, SparseMaxPool):
    """The maximum over the sites in each 3-D window. `stride` defaults to `kernel_size`."""

    ndim = 3


class SparseMaxPool4d(StridedPooling, SparseMaxPool):
    """The maximum over the sites in each 4-D window. `stride` defaults to `kernel_size`."""

    ndim = 4


class SparseAvgPool1d(StridedPooling, SparseAvgPool):
    """The mean of the sites in each 1-D window. `stride` defaults to `kernel_size`."""

    ndim = 1


class SparseAvgPool2d(StridedPooling, SparseAvgPool):
    """The mean of the sites in each 2-D window. `stride` defaults to `kernel_size`."""

    ndim = 2


class SparseAvgPool3d(StridedPooling, SparseAvgPool):
    """The mean of the sites in each 3-D window. `stride` defaults to `kernel_size`."""

    ndim = 3
