"""The voxel generators for NumPy arrays, which data loaders use."""

from collections.abc import Sequence
from contextlib import nullcontext as nullcontext
from typing import Any

import numpy as np
import torch
from cumm import tensorview as tv

import phikernels as phi
from phikernels.compat.absent import missing_names, refusing
from phikernels.torch.nn.points import PointToVoxel, describe_grid

from .left_out import BOXES, INTERNALS
from .voxel_generators import VoxelGenerator as VoxelGenerator
from .voxel_generators import VoxelGeneratorV2 as VoxelGeneratorV2
from .voxel_generators import as_floats, bucketed

Voxels = tuple[tv.Tensor, tv.Tensor, tv.Tensor]


class _Result(tv.Tensor):  # type: ignore[misc]
    """An array that no later call overwrites. Programs copy spconv's because it does, so here that is not needed."""

    numpy = tv.Tensor.numpy_view


class Point2VoxelCPU:
    """`PointToVoxel`, for arrays in cumm's wrapper. The class gives the number of axes."""

    _ndim: int
    calc_meta_data = staticmethod(describe_grid)
    point_to_voxel_static = staticmethod(refusing(f"{__name__}.Point2VoxelCPU.point_to_voxel_static", INTERNALS))
    point_to_voxel_empty_mean_static = point_to_voxel_static

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        limits = max_num_voxels, max_num_points_per_voxel
        self._generator = PointToVoxel(vsize_xyz, coors_range_xyz, num_point_features, *limits)
        if self._generator.ndim != self._ndim:
            raise phi.InvalidArgumentError(f"{type(self).__name__}: vsize_xyz must have {self._ndim} sizes")

    @property
    def grid_size(self) -> list[int]:
        return list(self._generator.grid_size)

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> Voxels:
        array = as_floats(points)
        voxels, sites, counts = bucketed(array, **self._generator._attributes_for(array.shape))
        return _Result(voxels.astype(np.float32, copy=False)), _Result(sites), _Result(counts)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> Voxels:
        outputs = self._generator(torch.from_numpy(as_floats(points).copy()), empty_mean=True)
        voxels, sites, counts = (_Result(each.numpy()) for each in outputs)
        return voxels, sites, counts


class Point2VoxelCPU1d(Point2VoxelCPU):
    _ndim = 1


class Point2VoxelCPU2d(Point2VoxelCPU):
    _ndim = 2


class Point2VoxelCPU3d(Point2VoxelCPU):
    _ndim = 3


class Point2VoxelCPU4d(Point2VoxelCPU):
    _ndim = 4


rbbox_iou = refusing(f"{__name__}.rbbox_iou", BOXES)
rbbox_intersection = refusing(f"{__name__}.rbbox_intersection", BOXES)
rbbox_iou_loss = refusing(f"{__name__}.rbbox_iou_loss", BOXES)
non_max_suppression = refusing(f"{__name__}.non_max_suppression", BOXES)
non_max_suppression_cpu = refusing(f"{__name__}.non_max_suppression_cpu", BOXES)
rotate_non_max_suppression_cpu = refusing(f"{__name__}.rotate_non_max_suppression_cpu", BOXES)

_ON_A_GPU = f"{INTERNALS}; spconv.pytorch.utils.PointToVoxel runs on a GPU"
__getattr__ = missing_names(__name__, {"BoxOps": BOXES} | {f"Point2VoxelGPU{ndim}d": _ON_A_GPU for ndim in range(1, 5)})
