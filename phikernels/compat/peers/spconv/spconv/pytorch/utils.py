"""From points to voxels, and from the voxels' features back to the points."""

import torch

from phikernels.compat.absent import missing_names
from phikernels.torch.nn import PointToVoxel as PointToVoxel
from phikernels.torch.reductions import gather_coo


def gather_features_by_pc_voxel_id(
    seg_res_features: torch.Tensor, pc_voxel_id: torch.Tensor, invalid_value: float = 0
) -> torch.Tensor:
    """Give each point the features of its voxel, or `invalid_value` if its id is -1."""
    ids, shape = pc_voxel_id.to(seg_res_features.device, torch.int64), seg_res_features.shape
    rows = torch.cat([seg_res_features, seg_res_features.new_full((1, *shape[1:]), invalid_value)])
    if not rows.requires_grad:
        return rows[ids]
    # The gradient of torch's indexing is not repeatable on a GPU.
    return gather_coo(rows, torch.where(ids == -1, shape[0], ids))


__getattr__ = missing_names(__name__)
