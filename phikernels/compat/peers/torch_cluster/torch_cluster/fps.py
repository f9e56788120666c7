"""Farthest-point sampling."""

import torch
from torch import Tensor

from ._arguments import as_points, batch_from, check_batch_size


def _counts(sizes: Tensor, ratio: Tensor | float | None) -> Tensor:
    """Round up each sample's share. The product is in float32, as in torch_cluster, so that 0.1 of 10 is 1."""
    if isinstance(ratio, Tensor):
        shares = ratio.detach().flatten().to(sizes.device, torch.float32)
    else:
        shares = torch.full([1], 0.5 if ratio is None else ratio, dtype=torch.float32, device=sizes.device)
    if not torch.compiler.is_compiling():
        if shares.numel() != 1 and shares.numel() != sizes.numel():
            raise ValueError(f"ratio must be one number, or one for each of {sizes.numel()} samples")
        if not bool((shares.isfinite() & (shares >= 0)).all()):
            raise ValueError("ratio must be finite and at least 0")
    return (sizes.float() * shares).ceil().long()


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """Return the rows of `ratio` of each sample's points, half by default, as the op `farthest_points` picks them.

    `ptr` gives the samples' bounds in place of `batch`. A random start comes from torch's generator.
    """
    src = as_points(src)
    if ptr is not None:
        bounds = ptr.to(src.device) if isinstance(ptr, Tensor) else torch.tensor(ptr, device=src.device)
        batch = batch_from(bounds, src)
        counts = torch.nn.functional.pad(_counts(bounds.diff(), ratio), [1, 1])
    elif batch is not None:
        check_batch_size("batch", batch, batch_size)
        # The op says what is wrong with a bad batch more clearly than bincount would.
        sizes = batch.flatten().long().clamp(min=0).bincount(minlength=0 if batch_size is None else batch_size)
        counts = _counts(sizes, ratio)
    else:
        counts = _counts(torch.full([1], src.size(0), dtype=torch.int64, device=src.device), ratio)
    starts = torch.randint_like(counts, 1 << 62) if random_start else None
    rows: Tensor = torch.ops.phikernels.farthest_points(src, counts, batch, starts)
    return rows
