"""The windows of a layer in 1 to 4 dimensions, and the pairs of rows that they bring together."""

import math
from typing import Any, NamedTuple

import torch

from phikernels.core import attributes
from phikernels.core.limits import MAX_CELLS, MAX_EXTENT, MAX_KERNEL_VOLUME, MAX_ROWS, require_within
from phikernels.errors import InvalidArgumentError
from phikernels.torch.memory.indexes import FrozenIndex, derived, freeze, unwrap
from phikernels.torch.nn.sites import Grid, cells_of, has_data, require_distinct

# The lengths that a spatial shape can have.
DIMENSIONS = {1: "one", 2: "two", 3: "three", 4: "four"}


def per_axis(name: str, value: Any, ndim: int, least: int) -> list[int]:
    """Return a number for each of `ndim` axes, from one number or that many."""
    is_several = isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) == 1
    if is_several and len(value) != ndim:
        raise InvalidArgumentError(f"{name} must be one number or {DIMENSIONS[ndim]} in a sequence, got {value!r}")
    return [attributes.integer(name, each, least, MAX_EXTENT) for each in (value if is_several else [value] * ndim)]


class Windows(NamedTuple):
    """On each axis, tap `t` of output `o` reads the input at `o * stride - padding + t * dilation`.

    Transposed windows have the output's spatial shape. In them, input and output exchange those roles.
    """

    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    paddings: tuple[int, ...]
    dilations: tuple[int, ...]
    subm: bool = False
    transposed_shape: tuple[int, ...] | None = None

    @staticmethod
    def submanifold(kernel_size: tuple[int, ...], dilations: tuple[int, ...]) -> "Windows":
        if any(size % 2 == 0 for size in kernel_size):
            raise InvalidArgumentError(
                f"a submanifold layer needs an odd kernel_size, to have a centre; got {list(kernel_size)}"
            )
        paddings = tuple([gap * (size // 2) for gap, size in zip(dilations, kernel_size, strict=True)])
        return Windows(kernel_size, (1,) * len(kernel_size), paddings, dilations, True)

    def axes(self) -> list[tuple[int, int, int, int]]:
        """Return (size, stride, padding, dilation) for each axis."""
        return list(zip(self.kernel_size, self.strides, self.paddings, self.dilations, strict=True))

    def out_grid(self, grid: Grid) -> Grid:
        if self.subm:
            return grid
        if self.transposed_shape is None:
            axes = zip(grid[1:], self.axes(), strict=True)
            shape = tuple([(n + 2 * pad - gap * (size - 1) - 1) // stride + 1 for n, (size, stride, pad, gap) in axes])
        else:
            shape = self.transposed_shape
        if any(extent < 1 for extent in shape):
            raise InvalidArgumentError(
                f"kernel_size {list(self.kernel_size)} with padding {list(self.paddings)} and dilation "
                f"{list(self.dilations)} leaves no output of the spatial_shape {list(grid[1:])}"
            )
        return (grid[0], *shape)


class Step(NamedTuple):
    """What a layer with an `indice_key` did, so that an inverse convolution can undo it."""

    sites: FrozenIndex
    grid: Grid
    windows: Windows
    # None in a tensor that the first release stored.
    out_sites: FrozenIndex | None

    def to(self, device: torch.device) -> "Step":
        out_sites = None if self.out_sites is None else freeze(unwrap(self.out_sites).to(device))
        return Step(freeze(unwrap(self.sites).to(device)), self.grid, self.windows, out_sites)


class Pairs(NamedTuple):
    """The int32 `[3, n]` table of (tap, input row, output row), and the sorted output sites if they are new."""

    table: FrozenIndex
    out_sites: FrozenIndex | None


def pairs_of(sites: FrozenIndex, grid: Grid, windows: Windows) -> Pairs:
    """Find the pairs of any windows. The ops find their own, several times as fast, wherever they take the windows."""
    require_distinct(sites, grid)
    search = _search_neighbours if windows.subm else _search_outputs
    return derived(sites, (Pairs, grid, windows), lambda columns: search(columns, grid, windows))


def _check_limits(sites: torch.Tensor, grid: Grid, windows: Windows) -> None:
    """Refuse a search that would be too large. `grid` is the one whose cells it numbers."""
    volume = math.prod(windows.kernel_size)
    require_within(f"the volume of kernel_size {list(windows.kernel_size)}", volume, MAX_KERNEL_VOLUME)
    if has_data(sites):
        require_within(f"the longest axis of the grid {grid} that the windows reach", max(grid), MAX_EXTENT)
        require_within(f"the number of cells in the grid {grid} that the windows reach", math.prod(grid), MAX_CELLS)
        require_within("the number of sites times the kernel's volume", sites.shape[1] * volume, MAX_ROWS)


def _search_neighbours(sites: torch.Tensor, grid: Grid, windows: Windows) -> Pairs:
    """Search only the taps before the centre: those after it have the same pairs, the other way round."""
    # With padding, a neighbour past the end of one line is never mistaken for a site on the next.
    padded = (grid[0], *[extent + padding for extent, padding in zip(grid[1:], windows.paddings, strict=True)])
    _check_limits(sites, padded, windows)
    shifts = sites.new_zeros(1, dtype=torch.int64)
    for extent, (size, _, padding, dilation) in zip(padded[1:], windows.axes(), strict=True):
        shifts = (shifts[:, None] * extent + torch.arange(size, device=sites.device) * dilation - padding).flatten()
    centre, (cells, order) = len(shifts) // 2, torch.sort(cells_of(sites, padded))
    # Each wanted cell is before its own site's, so no search runs off the end.
    wanted = cells + shifts[:centre, None]
    found = torch.searchsorted(cells, wanted, out_int32=True)
    taps, at = (cells[found] == wanted).nonzero(as_tuple=True)
    inputs, outputs = order[found[taps, at]], order[at]
    parts = (
        (taps, inputs, outputs),
        (torch.full_like(order, centre), order, order),
        (2 * centre - taps, outputs, inputs),
    )
    return Pairs(freeze(torch.cat([torch.stack(part) for part in parts], dim=1).int()), None)


def _search_outputs(sites: torch.Tensor, grid: Grid, windows: Windows) -> Pairs:
    """Try the taps of one axis at a time, on what is left from the axes before, so that memory follows the pairs."""
    out_grid = windows.out_grid(grid)
    _check_limits(sites, out_grid, windows)
    rows, cells = torch.arange(sites.shape[1], device=sites.device), sites[0].long()
    taps = torch.zeros_like(rows)
    for axis, (size, stride, padding, dilation) in enumerate(windows.axes(), 1):
        inputs = sites[axis].long()[rows]
        shifts = torch.arange(size, device=sites.device)[:, None] * dilation - padding
        if windows.transposed_shape is None:
            outputs = (inputs - shifts) // stride
            lands = (outputs >= 0) & (outputs * stride + shifts == inputs)
        else:
            outputs = inputs * stride + shifts
            lands = outputs >= 0
        tap, at = (lands & (outputs < out_grid[axis])).nonzero(as_tuple=True)
        rows, taps, cells = rows[at], taps[at] * size + tap, cells[at] * out_grid[axis] + outputs[tap, at]
    out_cells, out_rows = torch.unique(cells, return_inverse=True)
    out_sites = [out_cells // math.prod(out_grid[axis + 1 :]) % extent for axis, extent in enumerate(out_grid)]
    return Pairs(freeze(torch.stack([taps, rows, out_rows]).int()), freeze(torch.stack(out_sites).to(sites.dtype)))
