"""Defines `torch.ops.torch_cluster`, which saved TorchScript models and copies of that library's Python code call."""

import torch
from torch import Tensor

from phikernels.torch.reductions.scripting import cuda_version, define_operator

from ._arguments import batch_from
from .fps import fps
from .grid import grid_cluster
from .knn import knn
from .nearest import nearest
from .radius import radius

_library = torch.library.Library("torch_cluster", "FRAGMENT")


def _batch(ptr: Tensor | None, points: Tensor) -> Tensor | None:
    return None if ptr is None else batch_from(ptr, points) - 1


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None,
    ptr_y: Tensor | None,
    r: float,
    max_num_neighbors: int,
    num_workers: int,
    ignore_same_index: bool = False,
) -> Tensor:
    return radius(x, y, r, _batch(ptr_x, x), _batch(ptr_y, y), max_num_neighbors, ignore_same_index=ignore_same_index)


def _knn(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, k: int, cosine: bool, num_workers: int
) -> Tensor:
    return knn(x, y, k, _batch(ptr_x, x), _batch(ptr_y, y), cosine)


def _nearest(x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor) -> Tensor:
    return nearest(x, y, _batch(ptr_x, x), _batch(ptr_y, y))


def _fps(src: Tensor, ptr: Tensor, ratio: Tensor, random_start: bool) -> Tensor:
    return fps(src, None, ratio, random_start, None, ptr)


def define_all() -> None:
    # If the real library was imported first, its operators cannot be removed.
    if not hasattr(torch.ops.torch_cluster, "cuda_version"):
        define_operator(_library, "grid", grid_cluster)
        for function in (cuda_version, _radius, _knn, _nearest, _fps):
            define_operator(_library, function.__name__.removeprefix("_"), function)
