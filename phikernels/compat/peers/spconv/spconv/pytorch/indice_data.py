"""The entries of an `indice_dict`, and the conversions between a table of pairs and spconv's arrays of them."""

import math
from functools import cached_property
from typing import Any

import torch

from phikernels.torch.memory.indexes import Index, snapshot, unwrap
from phikernels.torch.nn import ConvAlgo
from phikernels.torch.nn.sites import columns_of
from phikernels.torch.nn.sliding import pairs_of
from phikernels.torch.nn.voxels import as_grid
from phikernels.torch.nn.windows import Step, Windows


def as_pair_arrays(table: torch.Tensor, windows: Windows, in_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `[2, taps, in_rows]` input and output rows of each tap, padded with -1, and each tap's count.

    As in spconv, submanifold windows have counts only for the taps before the centre.
    """
    volume = math.prod(windows.kernel_size)
    table = table[:, torch.argsort(table[0].long() * in_rows + table[1])]
    taps = table[0].long()
    counts = torch.bincount(taps, minlength=volume)
    pairs = table.new_full((2, volume, in_rows), -1)
    pairs[:, taps, torch.arange(len(taps), device=taps.device) - (counts.cumsum(0) - counts)[taps]] = table[1:]
    if windows.subm:
        counts[volume // 2 :] = 0
    return pairs, counts.int()


def as_table(pairs: torch.Tensor, counts: torch.Tensor, subm: bool) -> torch.Tensor:
    """Undo `as_pair_arrays`."""
    _, volume, length = pairs.shape
    if subm:
        before = counts[: volume // 2]
        counts = torch.cat([before, counts.new_full((1,), length), before.flip(0)])
    taps, at = (torch.arange(length, device=pairs.device) < counts.to(pairs.device)[:, None]).nonzero(as_tuple=True)
    return torch.cat([taps[None], pairs[:, taps, at]]).int()


class IndiceData:
    """What a layer with an `indice_key` did. A program's own layer may make one for an inverse convolution."""

    def __init__(
        self,
        out_indices: torch.Tensor,
        indices: torch.Tensor,
        indice_pairs: torch.Tensor,
        indice_pair_num: torch.Tensor,
        spatial_shape: Any,
        out_spatial_shape: Any,
        is_subm: bool,
        algo: ConvAlgo,
        ksize: list[int],
        stride: list[int],
        dilation: list[int],
        padding: list[int],
        voxel_num: Any = None,
    ) -> None:
        self.out_indices, self.indices = out_indices, indices
        self.indice_pairs, self.indice_pair_num = indice_pairs, indice_pair_num
        self.spatial_shape, self.out_spatial_shape, self.is_subm = spatial_shape, out_spatial_shape, is_subm
        self.ksize, self.stride, self.dilation, self.padding = ksize, stride, dilation, padding
        self.algo, self.voxel_num = algo, voxel_num

    def as_step(self, batch_size: int) -> Step:
        grid = as_grid(batch_size, self.spatial_shape)
        windows = Windows(
            tuple(self.ksize), tuple(self.stride), tuple(self.padding), tuple(self.dilation), self.is_subm
        )
        if not self.is_subm and list(windows.out_grid(grid)[1:]) != list(self.out_spatial_shape):
            windows = windows._replace(transposed_shape=tuple(self.out_spatial_shape))
        sites = snapshot(columns_of(self.indices))
        # The program's own output sites may be in another order than ours, which the ops expect.
        return Step(sites, grid, windows, pairs_of(sites, grid, windows).out_sites)


class LayerData(IndiceData):
    """The IndiceData that our layers leave. It makes each array only if somebody reads it."""

    def __init__(self, step: Step, algo: ConvAlgo) -> None:
        self._step, self.algo, self.voxel_num = step, algo, None
        self.spatial_shape, self.out_spatial_shape = list(step.grid[1:]), list(step.windows.out_grid(step.grid)[1:])
        self.ksize, self.stride, self.padding, self.dilation = map(list, step.windows[:4])
        self.is_subm = step.windows.subm

    def to(self, device: torch.device) -> "LayerData":
        return LayerData(self._step.to(device), self.algo)

    @cached_property
    def indices(self) -> torch.Tensor:  # type: ignore[override]
        return _rows(self._step.sites)

    @cached_property
    def out_indices(self) -> torch.Tensor:  # type: ignore[override]
        return _rows(self._step.out_sites)

    def _table(self) -> torch.Tensor:
        sites, grid, windows = self._step[:3]
        table: torch.Tensor = unwrap(pairs_of(snapshot(sites), grid, windows).table)
        return table

    @cached_property
    def _arrays(self) -> tuple[torch.Tensor, torch.Tensor]:
        return as_pair_arrays(self._table(), self._step.windows, len(self.indices))

    @cached_property
    def indice_pairs(self) -> torch.Tensor:  # type: ignore[override]
        return self._arrays[0]

    @cached_property
    def indice_pair_num(self) -> torch.Tensor:  # type: ignore[override]
        return self._arrays[1]

    @cached_property
    def pair_fwd(self) -> torch.Tensor:
        """The `[taps, out rows]` input rows, or -1, as spconv has them on a GPU. Models count their work with it."""
        taps, inputs, outputs = self._table()
        return self._partners(taps, outputs, inputs, len(self.out_indices))

    @cached_property
    def pair_bwd(self) -> torch.Tensor:
        """The `[taps, in rows]` output rows, or -1."""
        taps, inputs, outputs = self._table()
        return self._partners(taps, inputs, outputs, len(self.indices))

    def _partners(self, taps: torch.Tensor, rows: torch.Tensor, partners: torch.Tensor, count: int) -> torch.Tensor:
        return partners.new_full((math.prod(self.ksize), count), -1).index_put_((taps, rows), partners)


torch.serialization.add_safe_globals([LayerData, ConvAlgo])


def _rows(sites: Index | None) -> torch.Tensor:
    rows: torch.Tensor = unwrap(sites).T.clone(memory_format=torch.contiguous_format)
    return rows
