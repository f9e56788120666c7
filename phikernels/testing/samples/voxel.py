"""Samples of `voxelize`."""

from collections.abc import Iterator

import numpy as np

from phikernels.core.dtypes import DType
from phikernels.registry.schema import Sample
from phikernels.testing.samples.draws import LONG, WIDTHS, Draws, RandomDraws
from phikernels.testing.samples.windows import street_scan


def voxelize(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    around_zero = {"voxel_size": (0.5, 0.7, 0.9), "origin": (-1.5, -1.0, -2.0), "grid": (4, 3, 5)}
    for width in WIDTHS[1:]:
        yield (draws.values(60, width),), around_zero
    yield (draws.values(1500, 4),), {"voxel_size": 0.1, "origin": -3.0, "grid": 60}
    yield (draws.one_signed(1, LONG, 4),), {"voxel_size": 10.0, "grid": 1}
    yield (draws.extreme(60, 5),), around_zero

    # Points on the faces of cells and of the grid; and near them, where float32 arithmetic picks the wrong cell.
    yield (draws.tied(40, 3),), {"voxel_size": 1.0, "origin": -1.0, "grid": 3}
    yield ((draws.rng.integers(0, 30, (80, 3)) * 0.1).astype(dtype),), {"voxel_size": 0.1, "grid": 30}

    yield (np.tile(draws.values(20, 3), (2, 1)),), {"voxel_size": 2.0**-17, "origin": -4.0, "grid": 2**20}
    yield (np.array([[6e4, 0, 0], [0, -6e4, 0], [0, 0, 0]]).astype(dtype),), {"voxel_size": 1e-30, "grid": 2}
    yield (draws.one_signed(-1, 10, 3),), {"voxel_size": 1.0, "grid": 4}
    yield (draws.values(0, 4),), around_zero


def voxelize_at_random(draws: RandomDraws) -> Sample:
    sizes = tuple(draws.pick.choices([0.3, 1.0, 2.5], k=3))
    attrs = {"voxel_size": sizes, "origin": draws.triple(-3, 0), "grid": draws.triple(1, 8)}
    return (draws.features(draws.size(60), draws.pick.randint(3, 5)),), attrs


def voxelize_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    points, attrs = street_scan(scale)
    yield f"{len(points):,} points, {100 * attrs['voxel_size']:.0f} cm", ((points.astype(dtype),), attrs)
    crowded = Draws(dtype).values(len(points), 4)
    yield f"{len(points):,} points in 512 voxels", ((crowded,), {"voxel_size": 0.5, "origin": -2, "grid": 8})
