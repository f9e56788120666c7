"""Convolution and pooling of distinct sites in 1 to 4 dimensions, by the op that suits the windows.

The 3-D ops serve 1 and 2 dimensions too, with leading axes of extent 1. Other windows go along a table of pairs.
"""

from typing import Any

import torch

from phikernels.registry.discovery import find_op
from phikernels.torch import internals
from phikernels.torch.functions import function_for
from phikernels.torch.memory.indexes import FrozenIndex, derived, freeze
from phikernels.torch.memory.operands import Sparse
from phikernels.torch.nn.sites import Grid, has_data, send_rows
from phikernels.torch.nn.windows import Windows, pairs_of

_conv = function_for(find_op("sparse_conv3d"))
_fused_conv = function_for(find_op("phi.sparse_conv3d_fused"))
_inverse_conv = function_for(find_op("sparse_conv3d_inverse"))
_table_conv = function_for(find_op("phi.table_conv"))
_pools = {"MAX": function_for(find_op("sparse_maxpool")), "MEAN": function_for(find_op("phi.sparse_avgpool"))}

# From this many elements on, a hook on a weight's gradient saves more time than it takes.
LARGE_WEIGHT = 1 << 16

Output = tuple[torch.Tensor, FrozenIndex]


def kernel_of(weight: torch.Tensor) -> torch.Tensor:
    """View a layer's `[OC, *kernel_size, C / groups]` weight as the ops' kernel."""
    kernel = weight.movedim(0, -1)
    if has_data(kernel) and kernel.requires_grad and kernel.is_cpu and kernel.numel() >= LARGE_WEIGHT:
        kernel.register_hook(_laid_out_as_weight)
    return kernel


def _laid_out_as_weight(grad: torch.Tensor | None) -> torch.Tensor | None:
    """Return the same gradient with the weight's strides, to which autograd would copy it several times as slowly."""
    if grad is None or not has_data(grad) or torch.is_grad_enabled() or internals.is_batched_gradient(grad):
        return grad
    *others, outputs = grad.shape
    # Shuffling the channels of one channels-last pixel is torch's only vectorised transposition.
    shuffled = torch.channel_shuffle(grad.reshape(1, 1, 1, -1).permute(0, 3, 1, 2), grad.numel() // outputs)
    return shuffled.view(outputs, *others).movedim(0, -1)


def convolve(
    features: torch.Tensor, sites: FrozenIndex, grid: Grid, kernel: torch.Tensor, windows: Windows, groups: int
) -> Output:
    """Return the output's features and sites. `kernel` is `[*kernel_size, C / groups, OC]`."""
    if _can_spread(grid, windows):
        kernel = kernel.flip(list(range(len(windows.kernel_size))))
        sites, grid, windows = _spread(sites, grid, windows)
    if _suits_3d_ops(windows):
        x, attrs = _in_3d(features, sites, grid), _attributes(windows)
        out, _ = _conv(x, kernel_in_3d(kernel), groups=groups, subm=windows.subm, **attrs)
        return out.values, sites if windows.subm else _from_3d(out.indices, grid)
    table, new_sites = pairs_of(sites, grid, windows)
    out_sites = sites if new_sites is None else new_sites
    return convolve_table(features, kernel, table, out_sites.shape[1], groups), out_sites


def convolve_fused(
    features: torch.Tensor,
    sites: FrozenIndex,
    grid: Grid,
    kernel: FrozenIndex,
    windows: Windows,
    groups: int,
    bias: torch.Tensor,
    residual: torch.Tensor | None,
    relu: bool,
) -> Output:
    """Convolve, add and rectify in one op. The windows suit the 3-D ops, and `kernel` is in 3-D already."""
    x, attrs = _in_3d(features, sites, grid), _attributes(windows)
    out = _fused_conv(x, kernel, bias, residual, groups=groups, subm=windows.subm, relu=relu, **attrs)
    return out.values, sites if windows.subm else _from_3d(out.indices, grid)


def convolve_back(
    features: torch.Tensor,
    out_sites: FrozenIndex,
    sites: FrozenIndex,
    grid: Grid,
    kernel: torch.Tensor,
    windows: Windows,
    groups: int,
) -> torch.Tensor:
    """Take features from `out_sites` to `sites`, along the pairs with which `windows` led the other way."""
    if not _suits_3d_ops(windows):
        table = derived(pairs_of(sites, grid, windows).table, "reversed", lambda each: freeze(each[[0, 2, 1]]))
        return convolve_table(features, kernel, table, sites.shape[1], groups)
    x = _in_3d(features, out_sites, windows.out_grid(grid))
    target = _in_3d(features.new_empty((sites.shape[1], 0)), sites, grid)
    out: torch.Tensor = _inverse_conv(x, kernel_in_3d(kernel), target, groups=groups, **_attributes(windows)).values
    return out


def convolve_table(
    features: torch.Tensor, kernel: torch.Tensor, table: FrozenIndex, size: int, groups: int
) -> torch.Tensor:
    taps = kernel.flatten(0, -3)[None, None].contiguous()
    out: torch.Tensor = _table_conv(features, taps, table, out_size=size, groups=groups)
    return out


def pool(features: torch.Tensor, sites: FrozenIndex, grid: Grid, windows: Windows, pool_type: str) -> Output:
    """Return the MAX or MEAN of each window, and the output's sites."""
    if _suits_3d_ops(windows) and not windows.subm:
        sizes = _padded(windows.kernel_size, 1)
        out, _ = _pools[pool_type](_in_3d(features, sites, grid), kernel_sizes=sizes, **_attributes(windows))
        return out.values, _from_3d(out.indices, grid)
    table, new_sites = pairs_of(sites, grid, windows)
    out_sites = sites if new_sites is None else new_sites
    sources, targets = derived(table, "edges", lambda each: (freeze(each[1]), freeze(each[2])))
    return send_rows(features, sources, targets, out_sites.shape[1], pool_type), out_sites


def _suits_3d_ops(windows: Windows) -> bool:
    return len(windows.kernel_size) <= 3 and windows.transposed_shape is None


def _padded(values: tuple[int, ...], leading: int) -> tuple[int, ...]:
    return (leading,) * (3 - len(values)) + values


def _attributes(windows: Windows) -> dict[str, Any]:
    strides, dilations = _padded(windows.strides, 1), _padded(windows.dilations, 1)
    return {"strides": strides, "paddings": _padded(windows.paddings, 0), "dilations": dilations}


def kernel_in_3d(kernel: torch.Tensor) -> torch.Tensor:
    """On the host it stays a view, since a backend there rearranges the weights itself."""
    kernel = kernel if kernel.ndim == 5 else kernel[(None,) * (5 - kernel.ndim)]
    return kernel if kernel.is_cpu else kernel.contiguous()


def _in_3d(features: torch.Tensor, sites: FrozenIndex, grid: Grid) -> Sparse:
    def lift(each: torch.Tensor) -> FrozenIndex:
        return freeze(torch.cat([each[:1], each.new_zeros((4 - len(grid), each.shape[1])), each[1:]]))

    lifted = sites if len(grid) == 4 else derived(sites, "in 3-D", lift)
    return Sparse(lifted, features, (grid[0], *_padded(grid[1:], 1), features.shape[1]))


def _from_3d(sites: FrozenIndex, grid: Grid) -> FrozenIndex:
    if len(grid) == 4:
        return sites
    return derived(sites, ("from 3-D", len(grid)), lambda each: freeze(torch.cat([each[:1], each[5 - len(grid) :]])))


def _can_spread(grid: Grid, windows: Windows) -> bool:
    """Tell whether the windows are transposed, and every site stays inside the grid that `_spread` makes."""
    if windows.transposed_shape is None or len(grid) > 4:
        return False
    axes = zip(grid[1:], windows.out_grid(grid)[1:], windows.axes(), strict=True)
    return all(pad <= gap * (size - 1) and (n - 1) * stride - pad < out for n, out, (size, stride, pad, gap) in axes)


def _spread(sites: FrozenIndex, grid: Grid, windows: Windows) -> tuple[FrozenIndex, Grid, Windows]:
    """Move the sites apart by the stride, so that plain windows with a flipped kernel act as the transposed ones."""
    reaches = [gap * (size - 1) for size, _, _, gap in windows.axes()]
    shifts = [reach - padding for reach, padding in zip(reaches, windows.paddings, strict=True)]

    def move(each: torch.Tensor) -> FrozenIndex:
        moved = [each[axis + 1] * stride + shifts[axis] for axis, stride in enumerate(windows.strides)]
        return freeze(torch.stack([each[0], *moved]))

    extents = [extent + reach for extent, reach in zip(windows.out_grid(grid)[1:], reaches, strict=True)]
    plain = Windows(windows.kernel_size, (1,) * len(reaches), (0,) * len(reaches), windows.dilations)
    return derived(sites, ("spread", windows), move), (grid[0], *extents), plain
