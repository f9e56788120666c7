"""Sparse convolution and pooling layers.

`algo`, `fp32_accum` and `large_kernel_fast_algo` only tune spconv, so they are accepted and not used. Rulebooks are
shared by sites and geometry; an `indice_key` matters only to an inverse convolution.
"""

import enum
import math
from typing import Any, NamedTuple

import torch

from phikernels.core import attributes
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.windows import per_axis
from phikernels.registry.discovery import find_op
from phikernels.torch.functions import function_for
from phikernels.torch.indexes import Index
from phikernels.torch.nn.containers import SparseModule
from phikernels.torch.nn.voxels import SparseConvTensor, as_sparse, from_sparse
from phikernels.torch.operands import Sparse

_conv = function_for(find_op("sparse_conv3d"))
_inverse_conv = function_for(find_op("sparse_conv3d_inverse"))
_maxpool = function_for(find_op("sparse_maxpool"))

VOXEL_COUNT = "max_num_voxels_during_training"


class ConvAlgo(enum.Enum):
    """spconv's choices of algorithm, so that a model which names one still runs."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class Origin(NamedTuple):
    """The input of a layer with an `indice_key`, and the windows that it read."""

    sites: Index
    grid: tuple[int, ...]
    kernel_size: list[int]
    window: dict[str, Any]


class Windowed(SparseModule):
    """A layer that slides a window over the grid."""

    def __init__(
        self, kernel_size: Any, stride: Any, padding: Any, dilation: Any, indice_key: Any, name: str | None
    ) -> None:
        super().__init__(name)
        self.kernel_size = list(per_axis("kernel_size", kernel_size, 1))
        self.stride = list(per_axis("stride", stride, 1))
        self.padding = list(per_axis("padding", padding, 0))
        self.dilation = list(per_axis("dilation", dilation, 1))
        self.indice_key = indice_key

    def _window(self) -> dict[str, Any]:
        return {"strides": tuple(self.stride), "paddings": tuple(self.padding), "dilations": tuple(self.dilation)}

    def _count_voxels(self, record_voxel_count: bool) -> None:
        self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32) if record_voxel_count else None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        # A checkpoint from a model that did not count its voxels loads too.
        if (count := self._buffers.get(VOXEL_COUNT)) is not None:
            state_dict.setdefault(prefix + VOXEL_COUNT, torch.zeros_like(count))
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _on_new_sites(self, input: SparseConvTensor, x: Sparse, out: Sparse) -> SparseConvTensor:
        if (count := self._buffers[VOXEL_COUNT]) is not None:
            count.clamp_(min=out.values.shape[0])
        origins = dict(input.indice_dict)
        if self.indice_key is not None:
            origins[self.indice_key] = Origin(x.indices, x.shape[:4], self.kernel_size, self._window())
        return from_sparse(out, origins)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}, dilation={self.dilation}"


class Convolution(Windowed):
    """Holds spconv's parameters: a weight of `[OC, kd, kh, kw, C / groups]`, and a bias or None."""

    def _make_parameters(self, in_channels: int, out_channels: int, groups: int, bias: bool) -> None:
        self.in_channels = attributes.integer("in_channels", in_channels, 1)
        self.out_channels = attributes.integer("out_channels", out_channels, 1)
        self.groups = attributes.integer("groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise InvalidArgumentError(
                f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}"
            )
        self.weight = torch.nn.Parameter(torch.empty(out_channels, *self.kernel_size, in_channels // groups))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(out_channels)) if bias else None)
        self._is_pointwise = self.kernel_size == self.stride == [1, 1, 1] and groups == 1 and not any(self.padding)
        self.reset_parameters()

    bias: torch.Tensor | None

    def reset_parameters(self) -> None:
        """Uniform within `1 / sqrt(fan in)`, as in torch's dense convolutions and in spconv."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        x = as_sparse(input)
        if x.shape[4] != self.in_channels:
            raise InvalidArgumentError(f"input has {x.shape[4]} channels, but in_channels is {self.in_channels}")
        if self._is_pointwise:
            # spconv reads this weight's memory as [C, OC], whatever its shape says, so checkpoints hold it that way.
            out = input.replace_feature(input.features @ self.weight.reshape(self.in_channels, self.out_channels))
        else:
            out = self._convolve(input, x, self.weight.permute(1, 2, 3, 4, 0).contiguous())
        if self.bias is not None:
            out.features.add_(self.bias)
        return out if add_input is None else out + add_input

    def _convolve(self, input: SparseConvTensor, x: Sparse, kernel: torch.Tensor) -> SparseConvTensor:
        raise NotImplementedError

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}, groups={self.groups}, bias={self.bias is not None}"


class SubMConv3d(Convolution):
    """A submanifold convolution: the output has the input's sites, in their order. `padding` has no effect."""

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
        super().__init__(kernel_size, stride, padding, dilation, indice_key, name)
        if self.stride != [1, 1, 1]:
            raise InvalidArgumentError(f"SubMConv3d keeps the input's sites, so stride must be 1; got {stride}")
        if any(size % 2 == 0 for size in self.kernel_size):
            raise InvalidArgumentError(f"SubMConv3d needs an odd kernel_size, to have a centre; got {kernel_size}")
        self.padding = [gap * (size // 2) for gap, size in zip(self.dilation, self.kernel_size, strict=True)]
        self._make_parameters(in_channels, out_channels, groups, bias)

    def _convolve(self, input: SparseConvTensor, x: Sparse, kernel: torch.Tensor) -> SparseConvTensor:
        out, _ = _conv(x, kernel, dilations=tuple(self.dilation), groups=self.groups, subm=True)
        return from_sparse(out, input.indice_dict)


class SparseConv3d(Convolution):
    """A convolution with an output site wherever its window holds an input site, sorted by (batch, z, y, x)."""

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
        super().__init__(kernel_size, stride, padding, dilation, indice_key, name)
        self._count_voxels(record_voxel_count)
        self._make_parameters(in_channels, out_channels, groups, bias)

    def _convolve(self, input: SparseConvTensor, x: Sparse, kernel: torch.Tensor) -> SparseConvTensor:
        out, _ = _conv(x, kernel, groups=self.groups, **self._window())
        return self._on_new_sites(input, x, out)


class SparseInverseConv3d(Convolution):
    """Returns to the sites from before the SparseConv3d or SparseMaxPool3d with the same `indice_key`."""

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
        super().__init__(kernel_size, 1, 0, 1, indice_key, name)
        self._make_parameters(in_channels, out_channels, 1, bias)

    def _convolve(self, input: SparseConvTensor, x: Sparse, kernel: torch.Tensor) -> SparseConvTensor:
        origin = input.indice_dict.get(self.indice_key)
        if origin is None:
            raise InvalidArgumentError(
                f"indice_key {self.indice_key!r} is not that of an earlier SparseConv3d or SparseMaxPool3d; "
                f"the input has passed {list(input.indice_dict)}"
            )
        if origin.kernel_size != self.kernel_size:
            raise InvalidArgumentError(
                f"kernel_size is {self.kernel_size}, but the layer with indice_key {self.indice_key!r} "
                f"has {origin.kernel_size}"
            )
        target = Sparse(origin.sites, x.values.new_empty((origin.sites.shape[1], 0)), (*origin.grid, 0))
        return from_sparse(_inverse_conv(x, kernel, target, **origin.window), input.indice_dict)


class SparseMaxPool3d(Windowed):
    """The maximum over the sites in each window. `stride` defaults to `kernel_size`."""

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
        super().__init__(kernel_size, kernel_size if stride is None else stride, padding, dilation, indice_key, name)
        self._count_voxels(record_voxel_count)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        x = as_sparse(input)
        out, _ = _maxpool(x, kernel_sizes=tuple(self.kernel_size), **self._window())
        return self._on_new_sites(input, x, out)
