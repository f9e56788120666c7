"""The k nearest neighbours."""

import torch
from torch import Tensor

from ._arguments import as_alike_points, as_edges, as_points, both_batches, check_batch_size


def _directions(x: Tensor) -> Tensor:
    """Return unit vectors, whose distances rise with their angles. A zero vector is at a right angle to all others."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    # Scaled first, so that no square overflows or vanishes.
    scale = x.abs().amax(1, keepdim=True)
    x = torch.cat([x / torch.where(scale == 0, 1.0, scale), (scale == 0).to(x.dtype)], 1)
    return x / x.square().sum(1, keepdim=True).sqrt()


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Return the pairs (row of `y`, row of `x`) for the `k` nearest to each of `y`, as the op `nearest_pairs` does.

    `cosine` ranks by angle, on any device. `batch_size` is only checked, and the option `threads` takes the place of
    `num_workers`.
    """
    # PyG looks for the word batch_size in the docstring, to learn whether it may pass that argument.
    x, y = as_alike_points(x, y)
    batch_x, batch_y = both_batches(x, y, batch_x, batch_y, batch_size)
    if cosine:
        x, y = _directions(x), _directions(y)
    pairs: Tensor = torch.ops.phikernels.nearest_pairs(x, y, batch_x, batch_y, k=k)
    return pairs


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Return the edges to each point from its `k` nearest. See `knn`."""
    check_batch_size("batch", batch, batch_size)
    x = _directions(as_points(x)) if cosine else as_points(x)
    return as_edges(torch.ops.phikernels.nearest_pairs(x, None, batch, None, k=k, loops=loop), flow)
