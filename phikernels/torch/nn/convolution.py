"""Convolution layers for any number of dimensions."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from phikernels.core import attributes
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.windows import per_axis
from phikernels.torch.memory.indexes import snapshot, unwrap
from phikernels.torch.modes import is_traced, mode_of
from phikernels.torch.nn import checkpoints, sliding
from phikernels.torch.nn.sites import Grid, Placed, Repeats, Sites, are_same, is_same_grid, moved_onto, place
from phikernels.torch.nn.voxels import SparseConvTensor
from phikernels.torch.nn.windowed import VOXEL_COUNT, Windowed
from phikernels.torch.nn.windows import Step, Windows, step_of


class SparseConvolution(Windowed):
    """Convolve on a grid of `ndim` axes. This is the base class of the named convolutions, such as SubMConv3d.

    At most one of `subm`, `transposed` and `inverse` is true. The weight is `[OC, *kernel_size, C / groups]`, as in
    spconv 2. If the kernel and the stride are 1 and there is one group, it is read as `weight.view(C, OC)`, as every
    version of spconv reads it. `indice_key` names the layer for an inverse convolution; layers that share a key must
    have one kernel shape. `algo`, `fp32_accum` and `large_kernel_fast_algo` only tune spconv, so they are not used.
    Half types always accumulate in float32.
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
        self.output_padding = list(per_axis("output_padding", output_padding, 0, ndim))
        self.transposed, self.inverse, self.fp32_accum = transposed, inverse, fp32_accum
        keeps_sites = subm or (max(self.stride) == 1 and not any(self.padding))
        self.conv1x1 = max(self.kernel_size) == 1 and groups == 1 and keeps_sites
        shape = checkpoints.weight_shape(self, self._dialect.layout)
        self.weight = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter("bias", torch.nn.Parameter(self.weight.new_empty(self.out_channels)) if bias else None)
        self.reset_parameters()
        if device is not None and (count := self.get_max_num_voxels()) is not None:
            self.register_buffer(VOXEL_COUNT, count.to(device))

    # The named layers construct themselves through this, so that their constructors serve a subclass of this one too.
    _construct = __init__

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1 had another name for it.
        super().__setstate__({"conv1x1": state.get("_is_pointwise"), **state})

    def reset_parameters(self) -> None:
        """Draw uniformly within `1 / sqrt(fan in)`, as torch's dense convolutions and spconv do."""
        bound = 1 / math.sqrt(math.prod(self.kernel_size) * self.in_channels // self.groups)
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._adapt_checkpoint(state_dict, prefix)
        checkpoints.adapt_weight(self, state_dict, prefix + "weight", errors=others[-1])

    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        """Convolve `input`, and add `add_input` to the result site by site."""
        bias = self.bias
        out = self._apply_kernel(input, self._kernel_for(input, self.weight, bias), bias)
        return out if add_input is None else out + add_input

    def _only_convolves(self) -> bool:
        """Tell whether `forward` does nothing but apply the layer's weight and bias."""
        return type(self).forward is SparseConvolution.forward

    def _kernel_for(self, input: SparseConvTensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Check the input and the parameters, and view the weight as `[*kernel_size, C / groups, OC]`."""
        self._check_input(input, self.conv1x1 and self._dialect.is_lenient)
        if (channels := input._features.shape[1]) != self.in_channels:
            raise InvalidArgumentError(f"input has {channels} channels, but in_channels is {self.in_channels}")
        layout = self._dialect.layout
        if weight.shape != (shape := checkpoints.weight_shape(self, layout)):
            raise InvalidArgumentError(
                f"weight has shape {tuple(weight.shape)}, but the layer's in_channels, out_channels, kernel_size and "
                f"groups need {shape}"
            )
        if bias is not None and bias.shape != (self.out_channels,):
            raise InvalidArgumentError(f"bias has shape {tuple(bias.shape)}, but out_channels is {self.out_channels}")
        if self.conv1x1:
            return weight.reshape(*self.kernel_size, self.in_channels, self.out_channels)
        return sliding.kernel_of(weight) if layout == "KRSC" else weight

    def _apply_kernel(
        self,
        input: SparseConvTensor,
        kernel: torch.Tensor,
        bias: torch.Tensor | None,
        relu: bool = False,
        may_fuse: bool = False,
    ) -> SparseConvTensor:
        features = input._features
        if self.inverse and (step := self._step_to_undo(input)) is not None:
            out = self._convolve_back(input, kernel, step)
        elif self.conv1x1:
            out = input.replace_feature(features @ kernel.flatten(0, -2))
            if self.transposed:
                out.spatial_shape = list(self._transposed_shape(input._grid()))
        else:
            placed, windows = input._placed(self._dialect.is_lenient), self._windows()
            if self.transposed:
                windows = Windows(*windows[:4], transposed_shape=self._transposed_shape(placed.grid))
            may_fuse = may_fuse and bias is not None and placed.repeats is None and sliding.suits_3d_ops(windows)
            # The fused op has no derivatives.
            if may_fuse and not mode_of([features, kernel, bias]):
                return self._convolve(input, placed, kernel, windows, bias=bias, relu=relu)
            out = self._convolve(input, placed, kernel, windows)
        if bias is not None:
            # Under vmap the bias may be a batch where the features are not.
            new = out._features
            out._features = (new + bias).to(new.dtype) if is_traced([bias]) else new.add_(bias)
        if relu:
            out._features = out._features.relu_()
        return out

    def _transposed_shape(self, grid: Grid) -> Grid:
        gaps = self.dilation if self._dialect.dilates_grid else [1] * self.ndim
        axes = zip(grid[1:], self.kernel_size, self.stride, self.padding, gaps, self.output_padding, strict=True)
        return tuple([(n - 1) * stride - 2 * pad + gap * (k - 1) + 1 + more for n, k, stride, pad, gap, more in axes])

    def _convolve(
        self, input: SparseConvTensor, placed: Placed, kernel: torch.Tensor, windows: Windows, **fused: Any
    ) -> SparseConvTensor:
        features, (sites, grid, repeats) = input._features, placed
        if repeats is None:
            features, sites = sliding.convolve(features, sites, grid, kernel, windows, self.groups, **fused)
        elif windows.subm:
            features = self._convolve_each_row(features, repeats, grid, kernel, windows)
        else:
            merged = repeats.merged(features)
            features, sites = sliding.convolve(merged, repeats.sites, grid, kernel, windows, self.groups)
        return self._output(input, placed, windows, features, sites)

    def _convolve_each_row(
        self, features: torch.Tensor, repeats: Repeats, grid: Grid, kernel: torch.Tensor, windows: Windows
    ) -> torch.Tensor:
        """Give a row its own features through the centre tap, and each neighbour's first row through the others."""
        centre = tuple([size // 2 for size in windows.kernel_size])
        around = kernel.clone(memory_format=torch.contiguous_format)
        around[centre] = 0
        firsts = features.index_select(0, unwrap(repeats.firsts).to(features.device))
        shared, _ = sliding.convolve(firsts, repeats.sites, grid, around, windows, self.groups)
        own_tap = kernel[centre]
        own: torch.Tensor = features @ (
            own_tap if self.groups == 1 else torch.block_diag(*own_tap.chunk(self.groups, 1))
        )
        return repeats.copied(shared) + own

    def _step_to_undo(self, input: SparseConvTensor) -> Step | None:
        """Return None for a kernel of size 1 whose counterpart kept its sites, and so left no entry."""
        entry: Any = input.indice_dict.get(self.indice_key)
        # An entry of spconv's kind, which a program may have made, converts itself.
        step = step_of(entry) or (entry.as_step(input.batch_size) if hasattr(entry, "as_step") else None)
        if step is None or step.windows.subm:
            if self.conv1x1:
                return None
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

    def _convolve_back(self, input: SparseConvTensor, kernel: torch.Tensor, step: Step) -> SparseConvTensor:
        features, grid, sites = input._features, input._grid(), input._frozen()
        if not is_same_grid(grid, made := step.windows.out_grid(step.grid)):
            raise InvalidArgumentError(
                f"the input's batch_size and spatial_shape are {grid}, but the layer with indice_key "
                f"{self.indice_key!r} made {made}"
            )
        if step.out_sites is not None and not are_same(sites, expected := snapshot(step.out_sites)):
            features, sites = moved_onto(features, input._sites.placed(sites, grid, True), expected), expected
        out = Placed(snapshot(step.sites), step.grid)
        if step.may_repeat:
            out = place(out.sites, out.grid, self._dialect.is_lenient)
        target = out.sites if out.repeats is None else out.repeats.sites
        features = sliding.convolve_back(features, sites, target, step.grid, kernel, step.windows, self.groups)
        features = features if out.repeats is None else out.repeats.copied(features)
        return input._with(features, Sites(out.sites, None, out), step.grid, input.indice_dict)

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}, groups={self.groups}, bias={self.bias is not None}"


def convert_checkpoint(model: torch.nn.Module, state_dict: Mapping[str, Any], layout: str = "RSCK") -> dict[str, Any]:
    """Return a copy of `state_dict` with the weights of the model's sparse convolutions converted from `layout`.

    "RSCK" is spconv 1's `[*kernel_size, C, OC]`, and "RSKC" is the `[*kernel_size, OC, C]` of some spconv 2.1 layers.
    `load_state_dict` converts both by itself if some weight of the checkpoint has a shape that fits only one layout.
    """
    layout, result = attributes.choice("layout", layout, checkpoints.LAYOUTS), dict(state_dict)
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, SparseConvolution) and (key := f"{name}.weight".removeprefix(".")) in result:
            result[key] = checkpoints.converted(layer, key, result[key], layout)
    return result
