"""Clusters by the cells of a grid."""

import torch
from torch import Tensor

from ._arguments import as_points


def _like(pos: Tensor, vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.detach().flatten().to(pos)


def grid_cluster(pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None) -> Tensor:
    """Return the number of each point's cell, as the op `grid_clusters` does."""
    pos = as_points(pos)
    dtype = torch.promote_types(torch.promote_types(pos.dtype, size.dtype), torch.float32)
    for corner in [start, end]:
        if corner is not None:
            dtype = torch.promote_types(dtype, corner.dtype)
    pos = pos.to(dtype)
    clusters: Tensor = torch.ops.phikernels.grid_clusters(
        pos, size.detach().flatten().to(pos), _like(pos, start), _like(pos, end)
    )
    return clusters
