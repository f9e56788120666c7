"""The rule by which an index is broadcast, which programs import for their own use."""

import torch

from phikernels.compat.absent import missing_names


def broadcast(src: torch.Tensor, other: torch.Tensor, dim: int) -> torch.Tensor:
    """Expand `src` to the shape of `other`. One axis lies along `dim`, and more are aligned with the first axes."""
    before = (dim + other.dim() if dim < 0 else dim) if src.dim() == 1 else 0
    after = other.dim() - before - src.dim()
    return src.view([1] * before + list(src.shape) + [1] * after).expand(other.shape)


__getattr__ = missing_names(__name__)
