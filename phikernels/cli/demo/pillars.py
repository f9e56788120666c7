"""The bird's-eye view of a sparse grid: each occupied map cell, with the voxels above it and the cells around it."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import phikernels as phi


class Pillars(NamedTuple):
    # The x and y of each pillar, as `[2, pillars]`.
    cells: NDArray[np.int64]
    # Pillar `i` is the voxels `offsets[i]:offsets[i + 1]`, from the bottom up.
    offsets: phi.Tensor
    # The level of each pillar's highest voxel.
    tops: NDArray[np.int64]
    # The level of the lowest voxel in each of the 5 x 5 cells around each pillar; NaN where a cell is empty.
    floors_around: phi.Tensor
    # An edge into each pillar from each one that touches it.
    sources: phi.Tensor
    destinations: phi.Tensor


def find_pillars(voxels: phi.Tensor) -> Pillars:
    """Group voxels by map cell. Their sites must be sorted by x, y, z, so that a pillar is consecutive rows."""
    _, x, y, z = voxels.indices.numpy().astype(np.int64)
    # Two spare columns, so that a step off one edge of the map does not land on the other.
    width = voxels.shape[2] + 2
    keys, starts = np.unique(x * width + y, return_index=True)
    offsets = np.append(starts, len(z))

    steps = np.array(list(itertools.product(range(-2, 3), repeat=2)))
    wanted = keys[:, None] + steps @ (width, 1)
    around = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    occupied = keys[around] == wanted
    floors = np.where(occupied, z[starts][around], np.nan).astype(np.float32)
    destinations, step = np.nonzero(occupied & (np.abs(steps).max(axis=1) == 1))

    def frozen(array: NDArray[np.generic]) -> phi.Tensor:
        return phi.tensor(array, place=voxels.place).freeze()

    return Pillars(
        cells=np.stack([x[starts], y[starts]]),
        offsets=frozen(offsets),
        tops=z[offsets[1:] - 1],
        floors_around=frozen(floors),
        sources=frozen(around[destinations, step]),
        destinations=frozen(destinations),
    )
