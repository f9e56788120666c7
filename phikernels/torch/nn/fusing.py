"""Turns a traced chain of steps into one call for each convolution and what follows it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from phikernels.torch.memory import devices
from phikernels.torch.memory.crossing import to_phi
from phikernels.torch.memory.indexes import FrozenIndex, unwrap, wrap
from phikernels.torch.nn import sliding
from phikernels.torch.nn.convolution import SparseConvolution
from phikernels.torch.nn.tracing import Activate, Add, Chain, Convolve, Normalize
from phikernels.torch.nn.voxels import SparseConvTensor
from phikernels.torch.nn.windows import Step

Stage: TypeAlias = Callable[[SparseConvTensor], SparseConvTensor]


def run(stages: Sequence[Stage], x: SparseConvTensor) -> SparseConvTensor:
    for stage in stages:
        x = stage(x)
    return x


@dataclasses.dataclass
class _Fused:
    """Computes `relu(norms(layer(before(x))) + skip(x))`, where all but the layer may be absent."""

    layer: SparseConvolution
    norms: list[Normalize] = dataclasses.field(default_factory=list)
    before: Sequence[Stage] = ()
    skip: Sequence[Stage] | None = None
    relu: bool = False
    # By dtype, since autocast may ask for another than the layer's own.
    weights: dict[torch.dtype, tuple[FrozenIndex, torch.Tensor]] = dataclasses.field(default_factory=dict)

    def _folded(self, dtype: torch.dtype) -> tuple[FrozenIndex, torch.Tensor]:
        """Return the kernel and the bias with the norms in them. Backends keep their own form of a frozen kernel."""
        layer, exact = self.layer, torch.promote_types(self.layer.weight.dtype, torch.float32)
        kernel = layer.weight.reshape(layer.in_channels, -1) if layer.conv1x1 else layer.weight.movedim(0, -1)
        scale = kernel.new_ones(layer.out_channels, dtype=exact)
        bias = torch.zeros_like(scale) if layer.bias is None else layer.bias.to(exact)
        for norm in (step.layer for step in self.norms):
            factor = (norm.running_var.to(exact) + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
            scale, bias = scale * factor, (bias - norm.running_mean) * factor + (0 if norm.bias is None else norm.bias)
        kernel = (kernel * scale).to(dtype).contiguous()
        with devices.torch_stream(kernel.device):
            frozen = to_phi(kernel if layer.conv1x1 else sliding.kernel_in_3d(kernel), "weight").freeze()
            return wrap(frozen, dtype), bias.to(dtype)

    def __call__(self, x: SparseConvTensor) -> SparseConvTensor:
        layer, inner = self.layer, run(self.before, x)
        residual = None if self.skip is None else run(self.skip, x).features
        dtype, device = layer.weight.dtype, layer.weight.device.type
        if torch.is_autocast_enabled(device) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
        if dtype not in self.weights:
            self.weights[dtype] = self._folded(dtype)
        kernel, bias = self.weights[dtype]
        if self._fits_one_op(inner, residual, dtype):
            (sites, grid), windows = inner._placed(), layer._windows()
            features, out_sites = sliding.convolve_fused(
                inner.features, sites, grid, kernel, windows, layer.groups, bias, residual, self.relu
            )
            return layer._output(inner, features, Step(sites, grid, windows, out_sites), False)
        weight = unwrap(kernel) if layer.conv1x1 else unwrap(kernel).movedim(-1, 0)
        out = layer._apply_weights(inner, weight.view(layer.weight.shape), bias)
        features = out.features if residual is None else out.features + residual
        return out.replace_feature(features.relu_() if self.relu else features)

    def _fits_one_op(self, x: SparseConvTensor, residual: torch.Tensor | None, dtype: torch.dtype) -> bool:
        layer = self.layer
        layer._check_input(x)
        rows, channels = x.features.shape
        if layer.conv1x1 or layer.inverse or layer.transposed or layer.ndim > 3 or channels != layer.in_channels:
            return False
        # The op neither broadcasts nor promotes, as `+` would.
        output = (rows, layer.out_channels), dtype
        if residual is not None and not (layer.subm and (residual.shape, residual.dtype) == output):
            return False
        return x._sites.is_distinct or layer._repeats(*x._placed()) is None


def _on_features(function: Callable[[torch.Tensor], torch.Tensor], x: SparseConvTensor) -> SparseConvTensor:
    return x.replace_feature(function(x.features))


def _sum(first: Sequence[Stage], second: Sequence[Stage], x: SparseConvTensor) -> SparseConvTensor:
    out = run(first, x)
    return out.replace_feature(out.features + run(second, x).features)


def _open_end(stages: Sequence[Stage]) -> _Fused | None:
    """Return the last stage, if its output is still that of its convolution and norms."""
    last = stages[-1] if stages else None
    return last if isinstance(last, _Fused) and last.skip is None and not last.relu else None


def stages_of(chain: Chain) -> list[Stage]:
    stages: list[Stage] = []
    for step in chain:
        match step:
            case Convolve(layer):
                stages.append(_Fused(layer))
            case Normalize() if fused := _open_end(stages):
                fused.norms.append(step)
            case Normalize(layer):
                stages.append(functools.partial(_on_features, layer))
            case Activate(torch.relu) if stages and isinstance(stages[-1], _Fused):
                stages[-1].relu = True
            case Activate(function):
                stages.append(functools.partial(_on_features, function))
            case Add(first, second):
                main, skip = stages_of(first), stages_of(second)
                if fused := _open_end(main):
                    stages.append(dataclasses.replace(fused, before=main[:-1], skip=skip))
                else:
                    stages.append(functools.partial(_sum, main, skip))
    return stages
