"""Defines the operators of pyg-lib that PyG's `radius`, `knn`, `nearest`, `fps` and `voxel_grid` call."""

import functools
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric.nn import pool

from phikernels.compat.peers.torch_cluster.torch_cluster import _operators, fps, grid_cluster
from phikernels.compat.peers.torch_cluster.torch_cluster._arguments import check_batch_size
from phikernels.torch.modes import is_traced
from phikernels.torch.reductions.scripting import define_operator, scripted_as

_library = torch.library.Library("pyg", "FRAGMENT")
_batch_to_ptr = pool._batch_to_ptr


def _fps(src: Tensor, ptr: Tensor, ratio: float, random_start: bool) -> Tensor:
    return fps(src, None, ratio, random_start, None, ptr)


@functools.wraps(_batch_to_ptr)
def _checked_batch_to_ptr(batch: Tensor | None, batch_size: int | None = None) -> Any:
    """PyG would turn a bad batch into pointers that look right, and torch would ignore its strides."""
    if batch is not None and batch.numel() and not is_traced([batch]):
        if (batch[0] < 0) | (batch.diff() < 0).any():
            raise ValueError("batch must be sorted, and not negative")
        check_batch_size("batch", batch, batch_size)
    return _batch_to_ptr(None if batch is None else batch.contiguous(), batch_size)


def apply() -> None:
    # With pyg-lib, its own operators stay in use.
    if torch_geometric.typing.WITH_PYG_LIB:
        return
    for function in (_operators._radius, _operators._knn, _operators._nearest, _fps, grid_cluster):
        name = function.__name__.removeprefix("_")
        define_operator(_library, name, function)
        setattr(torch_geometric.typing, f"WITH_{name.upper()}", True)
    pool._batch_to_ptr = scripted_as(_batch_to_ptr, _checked_batch_to_ptr)
