"""Neighbours within a radius."""

import torch
from torch import Tensor

from ._arguments import as_alike_points, as_edges, as_points, both_batches, check_batch_size


def _within(
    x: Tensor, y: Tensor | None, batch_x: Tensor | None, batch_y: Tensor | None, r: float, most: int, loops: bool
) -> Tensor:
    # torch_cluster reads a negative limit as a very large one.
    limit = None if most < 0 else most
    pairs: Tensor = torch.ops.phikernels.radius_pairs(x, y, batch_x, batch_y, radius=r, limit=limit, loops=loops)
    return pairs


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """Return the pairs (row of `y`, row of `x`) that are nearer than `r`, as the op `radius_pairs` does.

    `batch_size` is only checked, and the option `threads` takes the place of `num_workers`.
    """
    x, y = as_alike_points(x, y)
    batch_x, batch_y = both_batches(x, y, batch_x, batch_y, batch_size)
    return _within(x, y, batch_x, batch_y, r, max_num_neighbors, not ignore_same_index)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Return the edges to each point from those that are nearer than `r`. See `radius`."""
    check_batch_size("batch", batch, batch_size)
    return as_edges(_within(as_points(x), None, batch, None, r, max_num_neighbors, loop), flow)
