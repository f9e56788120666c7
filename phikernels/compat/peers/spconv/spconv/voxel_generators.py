"""The voxel generators of spconv 1, for NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import phikernels as phi
from phikernels.torch.nn import PointToVoxel


def bucketed(points: Any, **attrs: Any) -> list[NDArray[Any]]:
    """Return the voxels, their sites and their counts. This passes torch by, whose cost would show on a small scan."""
    outputs = phi.dispatch("bucket_points", points, **attrs)
    return [each.numpy() for each in outputs[:3]]


def as_floats(points: Any) -> NDArray[Any]:
    array = np.asarray(points.numpy_view() if hasattr(points, "numpy_view") else points)
    return array.astype(np.float64 if array.dtype.name == "float64" else np.float32, copy=False)


class VoxelGeneratorV2:
    """Collects the points of each voxel, and returns a dictionary of arrays.

    With `full_mean`, a voxel's unused places hold the mean of its points. With `block_filtering`, the ground plan is
    divided into blocks of `block_factor` voxels a side. A voxel is kept only if the heights of the points in the
    `block_size` by `block_size` blocks around it span more than `height_threshold` and less than the other threshold.
    """

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
        block_filtering: bool = False,
        block_factor: int = 8,
        block_size: int = 3,
        height_threshold: float = 0.1,
        height_high_threshold: float = 2.0,
    ) -> None:
        self._attrs = PointToVoxel(voxel_size, point_cloud_range, 3, max_voxels, max_num_points)._attributes_for((0, 3))
        extents = list(self._attrs["grid"])
        if block_filtering and (min(block_size, block_factor) < 1 or any(n % block_factor for n in extents[1:])):
            raise phi.InvalidArgumentError(
                f"block_size must be positive, and block_factor must divide the grid's {extents[:0:-1]} voxels along x "
                f"and y; got {block_size} and {block_factor}"
            )
        self.voxel_size, self.grid_size = np.array(voxel_size, np.float32), np.array(extents[::-1], np.int64)
        self.point_cloud_range = np.array(point_cloud_range, np.float32)
        self.max_num_points_per_voxel, self._max_voxels, self._full_mean = max_num_points, max_voxels, full_mean
        self._blocks = (block_factor, block_size, height_threshold, height_high_threshold) if block_filtering else None

    def generate(self, points: Any, max_voxels: int | None = None) -> Any:
        return self._collect(points, max_voxels or self._max_voxels, is_padded=False)

    def generate_multi_gpu(self, points: Any, max_voxels: int | None = None) -> Any:
        """Do as `generate`, and pad each array with zeros to `max_voxels` rows."""
        return self._collect(points, max_voxels or self._max_voxels, is_padded=True)

    def _collect(self, points: Any, max_voxels: int, is_padded: bool) -> Any:
        voxels, sites, counts = bucketed(as_floats(points), **{**self._attrs, "max_voxels": max_voxels})
        mask = np.tri(voxels.shape[1] + 1, voxels.shape[1], -1, voxels.dtype).take(counts, axis=0)[..., None]
        if self._full_mean:
            voxels = np.where(mask, voxels, voxels.sum(1, keepdims=True) / mask.sum(1, keepdims=True))
        arrays = [voxels, sites, counts, mask]
        if self._blocks is not None:
            is_kept = self._has_height(voxels[..., 2], mask[..., 0] > 0, sites, *self._blocks)
            arrays = [each[is_kept] for each in arrays]
        count = len(arrays[0])
        if is_padded:
            arrays = [np.pad(each, [(0, max_voxels - count)] + [(0, 0)] * (each.ndim - 1)) for each in arrays]
        names = "voxels", "coordinates", "num_points_per_voxel", "voxel_point_mask"
        return dict(zip(names, arrays, strict=True), voxel_num=count)

    def _has_height(
        self, heights: NDArray[Any], is_used: NDArray[Any], sites: NDArray[Any], factor: int, size: int, *span: float
    ) -> NDArray[np.bool_]:
        blocks, extremes = tuple(sites[:, 1:].T // factor), []
        for signed in (heights, -heights):
            plan = np.full(self.grid_size[1::-1] // factor, -np.inf, heights.dtype)
            np.maximum.at(plan, blocks, signed.max(axis=1, where=is_used, initial=-np.inf))
            around = torch.max_pool2d(torch.from_numpy(plan)[None], size, 1, size // 2)[0]
            extremes.append(around.numpy()[blocks])
        found = extremes[0] + extremes[1]
        is_kept: NDArray[np.bool_] = (found > span[0]) & (found < span[1])
        return is_kept


class VoxelGenerator(VoxelGeneratorV2):
    """Returns only the voxels, their sites and their counts, as a tuple."""

    def _collect(self, points: Any, max_voxels: int, is_padded: bool) -> Any:
        return tuple(super()._collect(points, max_voxels, is_padded).values())[:3]
