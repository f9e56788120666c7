"""The functions from which programs build layers of their own, for `ConvAlgo.Native`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from cumm.tensorview import Activation

from phikernels.compat.absent import missing_names, refusing
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.windows import per_axis
from phikernels.torch.memory.indexes import snapshot, unwrap
from phikernels.torch.nn import sliding
from phikernels.torch.nn.sites import columns_of
from phikernels.torch.nn.voxels import as_grid
from phikernels.torch.nn.windows import Windows

from ..core import ConvAlgo as ConvAlgo
from ..left_out import IMPLICIT_GEMM
from .indice_data import as_pair_arrays, as_table

INT32_MAX = 2**31 - 1


def get_conv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """Return a convolution's spatial shape. A kernel size of -1 spans its whole axis."""
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=False)
    return [1 if size == -1 else (n + 2 * pad - gap * (size - 1) - 1) // step + 1 for n, size, step, pad, gap in axes]


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
) -> list[int]:
    """Return a transposed convolution's spatial shape. Unlike torch's, spconv's does not grow with the dilation."""
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=False)
    return [(n - 1) * step - 2 * pad + size + more for n, size, step, pad, more in axes]


def get_indice_pairs(
    indices: torch.Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    algo: ConvAlgo,
    ksize: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    out_padding: Any,
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the output's indices, the `[2, taps, n]` input and output rows of each tap, and their counts."""
    grid, ndim = as_grid(batch_size, spatial_shape), len(spatial_shape)
    named = ("ksize", ksize, 1), ("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)
    sizes, strides, paddings, gaps = (per_axis(name, value, least, ndim) for name, value, least in named)
    windows = Windows.submanifold(sizes, gaps) if subm else Windows(sizes, strides, paddings, gaps)
    if transpose and not subm:
        more = per_axis("out_padding", out_padding, 0, ndim)
        windows = windows._replace(
            transposed_shape=tuple(get_deconv_output_size(grid[1:], sizes, strides, paddings, gaps, more))
        )
    frozen, new_sites = sliding.pairs_of(snapshot(columns_of(indices)), grid, windows)
    table = unwrap(frozen)
    if new_sites is None:
        return indices, *as_pair_arrays(table, windows, len(indices))
    out_indices = new_sites.thaw().T.contiguous()
    if num_out_act_bound > 0:
        out_indices, table = out_indices[:num_out_act_bound], table[:, table[2] < num_out_act_bound]
    return out_indices, *as_pair_arrays(table, windows, len(indices))


def _apply_act(x: torch.Tensor, act_type: Activation, act_alpha: float, act_beta: float) -> torch.Tensor:
    if act_type is Activation.None_:
        return x
    if act_type is Activation.ReLU:
        return x.relu()
    if act_type is Activation.Sigmoid:
        return x.sigmoid()
    if act_type is Activation.LeakyReLU:
        return torch.nn.functional.leaky_relu(x, act_alpha)
    raise InvalidArgumentError(f"act_type must be a member of cumm.tensorview.gemm.Activation, got {act_type!r}")


def indice_conv(
    features: torch.Tensor,
    filters: torch.Tensor,
    indice_pairs: torch.Tensor,
    indice_pair_num: torch.Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo = ConvAlgo.Native,
    timer: Any = None,
    bias: torch.Tensor | None = None,
    act_alpha: float = 0.0,
    act_beta: float = 0.0,
    act_type: Activation = Activation.None_,
) -> torch.Tensor:
    """Convolve along the pairs, with `filters` of `[OC, *kernel_size, C]`. Autograd follows it."""
    table = as_table(indice_pairs, indice_pair_num, subm).to(features.device)
    frozen = snapshot(table[[0, 2, 1]] if inverse else table)
    out = sliding.convolve_table(features, filters.movedim(0, -1), frozen, num_activate_out, 1)
    return _apply_act(out if bias is None else out + bias, act_type, act_alpha, act_beta)


def indice_maxpool(
    features: torch.Tensor, indice_pairs: torch.Tensor, indice_pair_num: torch.Tensor, num_activate_out: int
) -> torch.Tensor:
    table = snapshot(as_table(indice_pairs, indice_pair_num, False).to(features.device))
    return sliding.pool_table(features, table, num_activate_out, "max")


def _gradients(function: Callable[..., torch.Tensor], out_bp: torch.Tensor, *inputs: torch.Tensor) -> Any:
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(function(*leaves), leaves, out_bp)


def indice_conv_backward(
    features: torch.Tensor,
    filters: torch.Tensor,
    out_bp: torch.Tensor,
    indice_pairs: torch.Tensor,
    indice_pair_num: torch.Tensor,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo = ConvAlgo.Native,
    timer: Any = None,
) -> Any:
    """Return the gradients of `features` and `filters`."""
    others = indice_pairs, indice_pair_num, len(out_bp), inverse, subm
    return _gradients(lambda x, weight: indice_conv(x, weight, *others), out_bp, features, filters)


def indice_maxpool_backward(
    features: torch.Tensor,
    out_features: torch.Tensor,
    out_bp: torch.Tensor,
    indice_pairs: torch.Tensor,
    indice_pair_num: torch.Tensor,
) -> Any:
    return _gradients(lambda x: indice_maxpool(x, indice_pairs, indice_pair_num, len(out_bp)), out_bp, features)[0]


def maximum_value_int_(ten: torch.Tensor, value: int) -> None:
    ten.clamp_(min=value)


def global_pool_rearrange(coords: torch.Tensor, batch_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `[batch_size, n]` row numbers that start with each sample's own, and how many those are."""
    is_own = coords[:, 0] == torch.arange(batch_size, device=coords.device)[:, None]
    return torch.argsort(~is_own, dim=1, stable=True).int(), is_own.sum(dim=1).int()


get_indice_pairs_implicit_gemm = refusing(f"{__name__}.get_indice_pairs_implicit_gemm", IMPLICIT_GEMM)
fused_indice_conv = refusing(f"{__name__}.fused_indice_conv", IMPLICIT_GEMM)
implicit_gemm = refusing(f"{__name__}.implicit_gemm", IMPLICIT_GEMM)
implicit_gemm_backward = refusing(f"{__name__}.implicit_gemm_backward", IMPLICIT_GEMM)
indice_maxpool_implicit_gemm = refusing(f"{__name__}.indice_maxpool_implicit_gemm", IMPLICIT_GEMM)
indice_maxpool_implicit_gemm_backward = refusing(f"{__name__}.indice_maxpool_implicit_gemm_backward", IMPLICIT_GEMM)
indice_avgpool_implicit_gemm = refusing(f"{__name__}.indice_avgpool_implicit_gemm", IMPLICIT_GEMM)
indice_avgpool_implicit_gemm_backward = refusing(f"{__name__}.indice_avgpool_implicit_gemm_backward", IMPLICIT_GEMM)

__getattr__ = missing_names(__name__)
