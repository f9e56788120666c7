"""Convolution and pooling of distinct sites in 1 to 4 dimensions, by the op that suits the windows.

The 3-D ops serve 1 and 2 dimensions too, with leading axes of extent 1. Other windows go along a table of pairs.
"""

from typing import Any, NamedTuple

import torch

from phikernels.registry.discovery import find_op
from phikernels.torch.functions import function_for
from phikernels.torch.memory.indexes import FrozenIndex, freeze, per_index
from phikernels.torch.memory.operands import Sparse
from phikernels.torch.modes import is_traced
from phikernels.torch.nn.sites import Grid
from phikernels.torch.nn.windows import Windows

_conv = function_for(find_op("sparse_conv3d"))
_fused_conv = function_for(find_op("sparse_conv3d_fused"))
_inverse_conv = function_for(find_op("sparse_conv3d_inverse"))
_table_conv = function_for(find_op("table_conv"))
_window_pairs = function_for(find_op("window_pairs"), True)
_send = function_for(find_op("graph_send_recv"))
_pools = {"max": function_for(find_op("sparse_maxpool")), "mean": function_for(find_op("sparse_avgpool"))}

# From this many elements on, a hook on a weight's gradient saves more time than it takes.
LARGE_WEIGHT = 1 << 16

Output = tuple[torch.Tensor, FrozenIndex]


def kernel_of(weight: torch.Tensor) -> torch.Tensor:
    """View a layer's `[OC, *kernel_size, C / groups]` weight as the ops' `[*kernel_size, C / groups, OC]` kernel."""
    kernel = weight.movedim(0, -1)
    if kernel.requires_grad and kernel.is_cpu and kernel.numel() >= LARGE_WEIGHT and not is_traced([kernel]):
        kernel.register_hook(_laid_out_as_weight)
    return kernel


def _laid_out_as_weight(grad: torch.Tensor | None) -> torch.Tensor | None:
    """Return the same gradient with the weight's strides, to which autograd would copy it several times as slowly."""
    if grad is None or torch.is_grad_enabled() or is_traced([grad]):
        return grad
    *others, outputs = grad.shape
    # Shuffling the channels of one channels-last pixel is torch's only vectorised transposition.
    shuffled = torch.channel_shuffle(grad.reshape(1, 1, 1, -1).permute(0, 3, 1, 2), grad.numel() // outputs)
    return shuffled.view(outputs, *others).movedim(0, -1)


def suits_3d_ops(windows: Windows) -> bool:
    return len(windows.kernel_size) <= 3 and windows.transposed_shape is None


def convolve(
    features: torch.Tensor,
    sites: FrozenIndex,
    grid: Grid,
    kernel: torch.Tensor,
    windows: Windows,
    groups: int,
    **fused: Any,
) -> Output:
    """Return the output's features and sites. Windows that suit the 3-D ops can be `fused` with `bias` and `relu`."""
    if not suits_3d_ops(windows):
        table, new_sites = pairs_of(sites, grid, windows)
        out_sites = sites if new_sites is None else new_sites
        return convolve_table(features, kernel, table, out_sites.shape[1], groups), out_sites
    x, kernel, attrs = _in_3d(features, sites, grid), _kernel_in_3d(kernel), _attributes(windows)
    if fused:
        out = _fused_conv(x, kernel, fused["bias"], None, groups=groups, subm=windows.subm, relu=fused["relu"], **attrs)
    else:
        out, _ = _conv(x, kernel, groups=groups, subm=windows.subm, **attrs)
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
    if not suits_3d_ops(windows):
        return convolve_table(features, kernel, _reversed(pairs_of(sites, grid, windows).table), sites.shape[1], groups)
    x = _in_3d(features, out_sites, windows.out_grid(grid))
    target = _in_3d(features.new_empty((sites.shape[1], 0)), sites, grid)
    out: torch.Tensor = _inverse_conv(x, _kernel_in_3d(kernel), target, groups=groups, **_attributes(windows)).values
    return out


def convolve_table(
    features: torch.Tensor, kernel: torch.Tensor, table: FrozenIndex, size: int, groups: int
) -> torch.Tensor:
    taps = kernel.flatten(0, -3)[None, None].contiguous()
    out: torch.Tensor = _table_conv(features, taps, table, out_size=size, groups=groups)
    return out


def pool(features: torch.Tensor, sites: FrozenIndex, grid: Grid, windows: Windows, reduce: str) -> Output:
    """Return the "max" or "mean" of each window, and the output's sites."""
    if suits_3d_ops(windows) and not windows.subm:
        sizes = (1,) * (4 - len(grid)) + windows.kernel_size
        out, _ = _pools[reduce](_in_3d(features, sites, grid), kernel_sizes=sizes, **_attributes(windows))
        return out.values, _from_3d(out.indices, grid)
    table, new_sites = pairs_of(sites, grid, windows)
    out_sites = sites if new_sites is None else new_sites
    return pool_table(features, table, out_sites.shape[1], reduce), out_sites


def pool_table(features: torch.Tensor, table: FrozenIndex, size: int, reduce: str) -> torch.Tensor:
    out: torch.Tensor = _send(features, *_edges(table), pool_type=reduce.upper(), out_size=size)[0]
    return out


class Pairs(NamedTuple):
    """The int32 `[3, n]` table of (tap, input row, output row), and the sorted output sites if they are new."""

    table: FrozenIndex
    out_sites: FrozenIndex | None


@per_index
def pairs_of(sites: torch.Tensor, grid: Grid, windows: Windows) -> Pairs:
    """Find the pairs of any windows. The 3-D ops find their own."""
    # This raises in the terms of the layer's arguments, where the op would name its own.
    windows.out_grid(grid)
    x = Sparse(freeze(sites), sites.new_empty((sites.shape[1], 0), dtype=torch.float32), (*grid, 0))
    steps = {"strides": windows.strides, "paddings": windows.paddings, "dilations": windows.dilations}
    kind = {"subm": windows.subm, "transposed_shape": windows.transposed_shape}
    out, table = _window_pairs(x, kernel_sizes=windows.kernel_size, **steps, **kind)
    return Pairs(freeze(table), None if windows.subm else out.indices)


@per_index
def _reversed(table: torch.Tensor) -> FrozenIndex:
    return freeze(torch.stack([table[0], table[2], table[1]]))


@per_index
def _edges(table: torch.Tensor) -> tuple[FrozenIndex, FrozenIndex]:
    return freeze(table[1]), freeze(table[2])


def _attributes(windows: Windows) -> dict[str, Any]:
    ones, zeros = (1,) * (3 - len(windows.strides)), (0,) * (3 - len(windows.strides))
    strides, dilations = ones + windows.strides, ones + windows.dilations
    return {"strides": strides, "paddings": zeros + windows.paddings, "dilations": dilations}


def _kernel_in_3d(kernel: torch.Tensor) -> torch.Tensor:
    """On the host it stays a view, since a backend there rearranges the weights itself."""
    kernel = kernel if kernel.ndim == 5 else kernel[(None,) * (5 - kernel.ndim)]
    return kernel if kernel.is_cpu else kernel.contiguous()


def _in_3d(features: torch.Tensor, sites: FrozenIndex, grid: Grid) -> Sparse:
    missing = 4 - len(grid)
    shape = (grid[0], *(1,) * missing, *grid[1:], features.shape[1])
    return Sparse(_lifted(sites) if missing else sites, features, shape)


def _from_3d(sites: FrozenIndex, grid: Grid) -> FrozenIndex:
    return sites if len(grid) == 4 else _lowered(sites, len(grid) - 1)


@per_index
def _lifted(sites: torch.Tensor) -> FrozenIndex:
    return freeze(torch.cat([sites[:1], sites.new_zeros((4 - sites.shape[0], sites.shape[1])), sites[1:]]))


@per_index
def _lowered(sites: torch.Tensor, ndim: int) -> FrozenIndex:
    return freeze(torch.cat([sites[:1], sites[-ndim:]]))
