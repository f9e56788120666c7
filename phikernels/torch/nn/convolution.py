"""Convolution layers for any number of dimensions."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from phikernels.core import attributes
from phikernels.errors import InvalidArgumentError
from phikernels.torch.nn import sliding
from phikernels.torch.nn.sites import Grid, Repeats, Sites, moved_onto
from phikernels.torch.nn.voxels import SparseConvTensor
from phikernels.torch.nn.windowed import VOXEL_COUNT, Windowed
from phikernels.torch.nn.windows import Step, Windows, per_axis

# spconv's names for the order of a weight's axes: K is the output channels, RS the kernel and C the input channels.
LAYOUTS = ("KRSC", "RSCK", "RSKC")


class SparseConvolution(Windowed):
    """A regular, submanifold, transposed or inverse convolution on a grid of `ndim` axes.

    It has spconv's parameters: a weight of `[OC, *kernel_size, C / groups]`, and a bias or None. `fp32_accum` and
    `large_kernel_fast_algo` only tune spconv, so they are not used.
    """

    transposed = inverse = False
    bias: torch.Tensor | None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        counts_voxels = record_voxel_count and not inverse
        super().__init__(ndim, kernel_size, stride, padding, dilation, subm, indice_key, algo, counts_voxels, name)
        if bool(subm) + bool(transposed) + bool(inverse) > 1:
            raise InvalidArgumentError("at most one of subm, transposed and inverse can be true")
        self.in_channels = attributes.integer("in_channels", in_channels, 1)
        self.out_channels = attributes.integer("out_channels", out_channels, 1)
        self.groups = attributes.integer("groups", groups, 1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise InvalidArgumentError(
                f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}"
            )
        self.output_padding = per_axis("output_padding", output_padding, ndim, 0)
        self.transposed, self.inverse, self.fp32_accum = transposed, inverse, fp32_accum
        keeps_sites = subm or (max(self.stride) == 1 and not any(self.padding))
        self.conv1x1 = max(self.kernel_size) == 1 and groups == 1 and keeps_sites
        shape = self.out_channels, *self.kernel_size, self.in_channels // self.groups
        self.weight = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter("bias", torch.nn.Parameter(self.weight.new_empty(shape[0])) if bias else None)
        self.reset_parameters()
        if device is not None and (count := self.get_max_num_voxels()) is not None:
            self.register_buffer(VOXEL_COUNT, count.to(device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release had another name for it.
        super().__setstate__({"conv1x1": state.get("_is_pointwise"), **state})  # type: ignore[no-untyped-call]

    def reset_parameters(self) -> None:
        """Draw uniformly within `1 / sqrt(fan in)`, as torch's dense convolutions and spconv do."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._adapt_checkpoint(state_dict, prefix)
        shape = getattr(state_dict.get(prefix + "weight"), "shape", None)
        if shape == self._weight_shape("RSCK") != self._weight_shape("KRSC"):
            self._convert_weight(state_dict, prefix, "RSCK")

    def _weight_shape(self, layout: str) -> tuple[int, ...]:
        parts = {"K": [self.out_channels], "R": self.kernel_size, "S": [], "C": [self.in_channels // self.groups]}
        return tuple(extent for letter in layout for extent in parts[letter])

    def _convert_weight(self, state_dict: dict[str, Any], prefix: str, layout: str) -> None:
        key, saved_shape = prefix + "weight", self._weight_shape(layout)
        if (saved := state_dict.get(key)) is None:
            return
        if saved.shape != saved_shape:
            raise InvalidArgumentError(
                f"{key} has shape {tuple(saved.shape)}, but in {layout} it would be {saved_shape}"
            )
        if self.conv1x1:
            # Every version of spconv reads this weight's memory in the same way.
            state_dict[key] = saved.reshape(self._weight_shape("KRSC"))
        else:
            state_dict[key] = saved.movedim({"KRSC": 0, "RSCK": -1, "RSKC": -2}[layout], 0).contiguous()

    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        out = self._apply_weights(input, self.weight, self.bias)
        return out if add_input is None else out + add_input

    def _apply_weights(
        self, input: SparseConvTensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> SparseConvTensor:
        self._check_input(input)
        if (channels := input.features.shape[1]) != self.in_channels:
            raise InvalidArgumentError(f"input has {channels} channels, but in_channels is {self.in_channels}")
        if self.conv1x1:
            # spconv reads this weight's memory as [C, OC], whatever its shape says, so checkpoints hold it that way.
            out = input.replace_feature(input.features @ weight.reshape(self.in_channels, self.out_channels))
            if self.transposed:
                out.spatial_shape = list(self._transposed_shape(out.spatial_shape))
        elif self.inverse:
            out = self._convolve_back(input, sliding.kernel_of(weight))
        else:
            out = self._convolve(input, sliding.kernel_of(weight))
        if bias is not None:
            out.features.add_(bias)
        return out

    def _transposed_shape(self, shape: Grid | list[int]) -> Grid:
        axes = zip(shape, self._windows().axes(), self.output_padding, strict=True)
        return tuple([(n - 1) * stride - 2 * pad + gap * (k - 1) + 1 + more for n, (k, stride, pad, gap), more in axes])

    def _convolve(self, input: SparseConvTensor, kernel: torch.Tensor) -> SparseConvTensor:
        (sites, grid), windows = input._placed(), self._windows()
        if self.transposed:
            windows = Windows(*windows[:4], transposed_shape=self._transposed_shape(grid[1:]))
        repeats = None if input._sites.is_distinct else self._repeats(sites, grid)
        if repeats is None:
            features, out_sites = sliding.convolve(input.features, sites, grid, kernel, windows, self.groups)
        elif self.subm:
            features, out_sites = self._convolve_each_row(input.features, repeats, grid, kernel, windows), sites
        else:
            merged = repeats.merged(input.features)
            features, out_sites = sliding.convolve(merged, repeats.sites, grid, kernel, windows, self.groups)
        return self._output(input, features, Step(sites, grid, windows, out_sites), repeats is not None)

    def _convolve_each_row(
        self, features: torch.Tensor, repeats: Repeats, grid: Grid, kernel: torch.Tensor, windows: Windows
    ) -> torch.Tensor:
        """Give a row its own features through the centre tap, and each neighbouring site's sum through the others."""
        centre = tuple([size // 2 for size in self.kernel_size])
        around = kernel.clone(memory_format=torch.contiguous_format)
        around[centre] = 0
        shared, _ = sliding.convolve(repeats.merged(features), repeats.sites, grid, around, windows, self.groups)
        own: torch.Tensor = features @ torch.block_diag(*kernel[centre].chunk(self.groups, dim=1))
        return repeats.copied(shared) + own

    def _step_to_undo(self, input: SparseConvTensor) -> Step:
        step: Any = input.indice_dict.get(self.indice_key)
        if hasattr(step, "as_step"):
            # This is how spconv's own kind of entry is read.
            step = step.as_step(input.batch_size)
        if not isinstance(step, Step) or step.windows.subm:
            raise InvalidArgumentError(
                f"indice_key {self.indice_key!r} is not that of an earlier convolution or pooling that made new sites; "
                f"the input has passed {list(input.indice_dict)}"
            )
        if list(step.windows.kernel_size) != list(self.kernel_size):
            raise InvalidArgumentError(
                f"kernel_size is {self.kernel_size}, but the layer with indice_key {self.indice_key!r} "
                f"has {list(step.windows.kernel_size)}"
            )
        return step

    def _convolve_back(self, input: SparseConvTensor, kernel: torch.Tensor) -> SparseConvTensor:
        step, (sites, grid), features = self._step_to_undo(input), input._placed(), input.features
        if grid != (made := step.windows.out_grid(step.grid)):
            raise InvalidArgumentError(
                f"the input's batch_size and spatial_shape are {grid}, but the layer with indice_key "
                f"{self.indice_key!r} made {made}"
            )
        if step.out_sites is not None:
            features, sites = moved_onto(features, sites, step.out_sites, grid), step.out_sites
        repeats = self._repeats(step.sites, step.grid)
        target = step.sites if repeats is None else repeats.sites
        features = sliding.convolve_back(features, sites, target, step.grid, kernel, step.windows, self.groups)
        if repeats is None:
            return input._with(features, Sites.distinct(step.sites), step.grid[1:], input.indice_dict)
        return input._with(repeats.copied(features), Sites(step.sites), step.grid[1:], input.indice_dict)

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}, groups={self.groups}, bias={self.bias is not None}"


def convert_checkpoint(model: torch.nn.Module, state_dict: Mapping[str, Any], layout: str = "RSCK") -> dict[str, Any]:
    """Return a copy of `state_dict` with the weights of the model's sparse convolutions converted from `layout`.

    "RSCK" is spconv 1's `[*kernel_size, C, OC]`, and "RSKC" is the `[*kernel_size, OC, C]` of some spconv 2.1 layers.
    `load_state_dict` converts the first by itself, except where a shape such as `[3, 3, 3, 3, 3]` also fits ours.
    """
    layout, converted = attributes.choice("layout", layout, LAYOUTS), dict(state_dict)
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, SparseConvolution):
            layer._convert_weight(converted, f"{name}." if name else "", layout)
    return converted
