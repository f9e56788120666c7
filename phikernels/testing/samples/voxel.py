"""Samples of the ops that put points in voxels."""

from collections.abc import Iterator
from typing import Any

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


def _cube(axes: int, size: float, origin: float, extent: int, max_voxels: int, max_points: int) -> dict[str, Any]:
    space = {"voxel_size": (size,) * axes, "origin": (origin,) * axes, "grid": (extent,) * axes}
    return space | {"max_voxels": max_voxels, "max_points": max_points}


def bucket_points(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    uneven = {"voxel_size": (0.5, 0.7, 0.9), "origin": (-1.5, -1.0, -2.0), "grid": (4, 3, 5)}
    for max_voxels, max_points in ((100, 3), (7, 2), (0, 2), (5, 0)):
        yield (draws.values(90, 4),), uneven | {"max_voxels": max_voxels, "max_points": max_points}
    for axes, width in zip((1, 2, 3, 4), WIDTHS, strict=False):
        yield (draws.values(70, width),), _cube(axes, 0.9, -1.5, 3, 20, 4)
    yield (draws.values(1500, 4),), _cube(3, 0.1, -3.0, 60, 1200, 2)
    yield (draws.one_signed(1, LONG, 3),), _cube(3, 10.0, 0.0, 1, 5, 1100)
    yield (draws.extreme(60, 5),), _cube(3, 1.0, -2.0, 4, 50, 3)

    # Points on the faces of cells and of the grid; and near them, where the precision of the division picks the cell.
    yield (draws.tied(40, 3),), _cube(3, 1.0, -1.0, 3, 30, 5)
    yield ((draws.rng.integers(0, 30, (80, 3)) * 0.1).astype(dtype),), _cube(3, 0.1, 0.0, 30, 80, 2)

    yield (np.tile(draws.values(20, 3), (2, 1)),), _cube(3, 2.0**-17, -4.0, 2**20, 30, 3)
    yield (np.array([[6e4, 0], [0, -6e4], [0, 0]]).astype(dtype),), _cube(2, 1e-30, 0.0, 2, 3, 1)
    yield (draws.one_signed(-1, 10, 3),), _cube(3, 1.0, 0.0, 4, 5, 2)
    yield (draws.values(0, 4),), _cube(3, 1.0, 0.0, 4, 5, 2)


def bucket_points_at_random(draws: RandomDraws) -> Sample:
    axes, limits = draws.pick.randint(1, 4), (draws.size(20), draws.size(4))
    attrs = _cube(
        axes, draws.pick.choice([0.3, 1.0, 2.5]), draws.pick.randint(-3, 0), draws.pick.randint(1, 8), *limits
    )
    return (draws.features(draws.size(60), axes + draws.pick.randint(0, 2)),), attrs


def bucket_points_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    points, space = street_scan(scale)
    attrs = space | {"voxel_size": (space["voxel_size"],) * 3, "max_voxels": len(points), "max_points": 5}
    yield f"{len(points):,} points, 5 to a voxel", ((points.astype(dtype),), attrs)
