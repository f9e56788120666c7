"""Reductions by the pointers between segments."""

from torch import Tensor

from phikernels.compat.absent import missing_names
from phikernels.torch.reductions import gather_csr, plain, segment_add_csr, segment_mean_csr, segment_sum_csr
from phikernels.torch.reductions.by_pointers import reduce_csr
from phikernels.torch.reductions.scripting import Index, recorded_as

__all__ = [
    "gather_csr",
    "segment_add_csr",
    "segment_csr",
    "segment_max_csr",
    "segment_mean_csr",
    "segment_min_csr",
    "segment_sum_csr",
]
__getattr__ = missing_names(__name__)


@recorded_as(plain.segment_csr)
def segment_csr(src: Tensor, indptr: Index, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduce as `phikernels.torch.segment_csr` does, except that "min" and "max" pass over masked values."""
    return reduce_csr("segment_csr", src, indptr, out, reduce, skip_masked=True)[0]


def segment_min_csr(src: Tensor, indptr: Index, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the minima and their positions, passing over NaN and +inf."""
    result, winners = reduce_csr("segment_min_csr", src, indptr, out, "min", True, skip_masked=True)
    return result, winners


def segment_max_csr(src: Tensor, indptr: Index, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the maxima and their positions, passing over NaN and -inf."""
    result, winners = reduce_csr("segment_max_csr", src, indptr, out, "max", True, skip_masked=True)
    return result, winners
