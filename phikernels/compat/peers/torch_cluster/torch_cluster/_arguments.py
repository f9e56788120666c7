"""Converts torch_cluster's arguments to the ops'. A compiled graph leaves out the checks that read a tensor."""

import torch
from torch import Tensor

import phikernels.torch  # noqa: F401


def as_points(x: Tensor) -> Tensor:
    """Return floats with a row for each point. No result has a gradient, so none is tracked."""
    x = x.detach().unsqueeze(1) if x.dim() == 1 else x.detach().flatten(1)
    return x if x.is_floating_point() else x.double()


def as_alike_points(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x, y = as_points(x), as_points(y)
    # Programs write "no points" with any shape.
    if x.size(1) != y.size(1) and x.numel() == 0:
        x = x.new_empty(0, y.size(1))
    if x.size(1) != y.size(1) and y.numel() == 0:
        y = y.new_empty(0, x.size(1))
    dtype = torch.promote_types(x.dtype, y.dtype)
    return x.to(dtype), y.to(dtype)


def _greatest(batch: Tensor) -> int:
    return -1 if torch.compiler.is_compiling() or batch.numel() == 0 else int(batch.max())


def check_batch_size(name: str, batch: Tensor | None, batch_size: int | None) -> None:
    if batch is not None and batch_size is not None and _greatest(batch) >= batch_size:
        raise ValueError(f"{name} has the sample {_greatest(batch)}, which does not fit batch_size {batch_size}")


def _single_sample(name: str, points: Tensor, other_name: str, other: Tensor) -> Tensor:
    if _greatest(other) > 0:
        raise ValueError(f"{other_name} has several samples, so {name} must be given too")
    return other.new_zeros(points.size(0))


def both_batches(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Tensor | None, Tensor | None]:
    check_batch_size("batch_x", batch_x, batch_size)
    check_batch_size("batch_y", batch_y, batch_size)
    if batch_x is not None and batch_y is None:
        return batch_x, _single_sample("batch_y", y, "batch_x", batch_x)
    if batch_x is None and batch_y is not None:
        return _single_sample("batch_x", x, "batch_y", batch_y), batch_y
    return batch_x, batch_y


def batch_from(ptr: Tensor, points: Tensor) -> Tensor:
    """Number the samples from 1. The points before the first have 0, and those after the last have `len(ptr)`."""
    if not torch.compiler.is_compiling():
        is_valid = ptr.dim() == 1 and ptr.numel() > 0 and not ptr.is_floating_point()
        if not is_valid or bool((ptr.diff() < 0).any() | (ptr[0] < 0) | (ptr[-1] > points.size(0))):
            raise ValueError(f"ptr must be a vector of integers that rise from 0 to at most {points.size(0)} points")
    return torch.searchsorted(ptr.contiguous(), torch.arange(points.size(0), device=ptr.device), right=True)


def as_edges(pairs: Tensor, flow: str) -> Tensor:
    if flow != "source_to_target" and flow != "target_to_source":
        raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', got '{flow}'")
    return pairs.flip(0) if flow == "source_to_target" else pairs
