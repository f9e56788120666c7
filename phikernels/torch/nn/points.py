"""From a point cloud to voxels, with spconv's arithmetic, order and limits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from phikernels.core import attributes
from phikernels.errors import InvalidArgumentError
from phikernels.registry.discovery import find_op
from phikernels.torch.functions import function_for
from phikernels.torch.nn.windows import DIMENSIONS

_bucket_points = function_for(find_op("bucket_points"))


def describe_grid(vsize_xyz: Any, coors_range_xyz: Any) -> tuple[list[float], list[int], list[int], list[float]]:
    """Return the voxel size, the extents, their strides and the range, in float32 and with the slowest axis first."""
    sizes = [attributes.real("vsize_xyz", each) for each in attributes.sequence(vsize_xyz)]
    bounds = [attributes.real("coors_range_xyz", each) for each in attributes.sequence(coors_range_xyz)]
    if len(sizes) not in DIMENSIONS or len(bounds) != 2 * len(sizes):
        raise InvalidArgumentError(
            f"vsize_xyz must have 1 to 4 sizes, and coors_range_xyz the least and then the greatest coordinate on each "
            f"of those axes; got {sizes} and {bounds}"
        )
    with np.errstate(all="ignore"):
        size, (low, high) = np.array(sizes[::-1], np.float32), np.array(bounds, np.float32).reshape(2, -1)[:, ::-1]
        # Halves round up, as in C.
        extents = np.floor(((high - low) / size).astype(np.float64) + 0.5)
    if not (np.isfinite(extents) & (extents >= 1) & (size > 0)).all():
        raise InvalidArgumentError(f"coors_range_xyz {bounds} must span at least one voxel of vsize_xyz {sizes}")
    grid = [int(extent) for extent in extents]
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    return size.tolist(), grid, strides, [*low.tolist(), *high.tolist()]


class PointToVoxel:
    """Collect the points of each voxel, in the order of arrival, up to the two limits. See the op `bucket_points`.

    `vsize_xyz` has 1 to 4 sizes, and `coors_range_xyz` the least coordinates and then the greatest. The attributes
    `vsize`, `grid_size` and `coors_range` have their axes in the opposite order, as the returned sites do.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device = torch.device("cpu:0"),  # noqa: B008
    ) -> None:
        self.vsize, self.grid_size, self.grid_stride, self.coors_range = describe_grid(vsize_xyz, coors_range_xyz)
        self.ndim, self.device = len(self.vsize), torch.device(device)
        self.num_point_features = attributes.integer("num_point_features", num_point_features, self.ndim)
        self.max_num_voxels = attributes.integer("max_num_voxels", max_num_voxels, 0)
        self.max_num_points_per_voxel = attributes.integer("max_num_points_per_voxel", max_num_points_per_voxel, 0)

    def __call__(
        self, pc: torch.Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the float32 `[voxels, max_num_points_per_voxel, C]` points, each voxel's site, and its count."""
        return self._collect(pc, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: torch.Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """Also return each point's voxel, or -1.

        A voxel's unused places are zeros, or with `empty_mean` the mean of its points. `clear_voxels` has no effect.
        """
        voxels, sites, counts, point_rows = self._collect(pc, empty_mean)
        return voxels, sites, counts, point_rows.long()

    def _attributes_for(self, shape: Sequence[int]) -> dict[str, Any]:
        """Return the attributes of `bucket_points`, for points of this shape."""
        if len(shape) != 2 or shape[1] != self.num_point_features:
            raise InvalidArgumentError(
                f"the points must have shape [n, num_point_features={self.num_point_features}], got {tuple(shape)}"
            )
        space = {"voxel_size": tuple(self.vsize[::-1]), "origin": tuple(self.coors_range[: self.ndim][::-1])}
        limits = {"max_voxels": self.max_num_voxels, "max_points": self.max_num_points_per_voxel}
        return {**space, "grid": tuple(self.grid_size), **limits}

    def _collect(self, pc: Any, empty_mean: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        if not isinstance(pc, torch.Tensor):
            raise InvalidArgumentError(f"pc must be a torch tensor, got {type(pc).__name__}")
        points = pc.detach() if pc.dtype == torch.float64 else pc.detach().float()
        voxels, sites, counts, point_rows = _bucket_points(points, **self._attributes_for(pc.shape))
        voxels = voxels.float()
        if empty_mean:
            held = counts[:, None, None]
            is_empty = torch.arange(voxels.shape[1], device=voxels.device)[:, None] >= held
            voxels = torch.where(is_empty, voxels.sum(dim=1, keepdim=True) / held, voxels)
        return voxels, sites, counts, point_rows
