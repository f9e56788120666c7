"""Reductions by an index along its last axis."""

from torch import Tensor

from phikernels.compat.absent import missing_names
from phikernels.torch.reductions import gather_coo, segment_add_coo, segment_mean_coo, segment_sum_coo
from phikernels.torch.reductions.by_index import reduce_coo
from phikernels.torch.reductions.scripting import Index

__all__ = [
    "gather_coo",
    "segment_add_coo",
    "segment_coo",
    "segment_max_coo",
    "segment_mean_coo",
    "segment_min_coo",
    "segment_sum_coo",
]
__getattr__ = missing_names(__name__)


def segment_coo(
    src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce as `phikernels.torch.segment_coo` does, except that "min" and "max" pass over masked values."""
    return reduce_coo("segment_coo", src, index, out, dim_size, reduce, skip_masked=True)[0]


def segment_min_coo(
    src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the minima and their positions, passing over NaN and +inf."""
    result, winners = reduce_coo("segment_min_coo", src, index, out, dim_size, "min", True, skip_masked=True)
    return result, winners


def segment_max_coo(
    src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the maxima and their positions, passing over NaN and -inf."""
    result, winners = reduce_coo("segment_max_coo", src, index, out, dim_size, "max", True, skip_masked=True)
    return result, winners
