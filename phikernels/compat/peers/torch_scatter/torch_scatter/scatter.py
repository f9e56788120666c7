"""Reductions by an index that is broadcast to the source."""

from torch import Tensor

from phikernels.compat.absent import missing_names
from phikernels.torch import reductions
from phikernels.torch.reductions import plain, scatter_mul
from phikernels.torch.reductions.by_index import reduce_scatter
from phikernels.torch.reductions.scripting import Index, recorded_as

from .utils import broadcast

__all__ = [
    "broadcast",
    "scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_sum",
]
__getattr__ = missing_names(__name__)

scatter_sum = recorded_as(plain.scatter_sum)(reductions.scatter_sum)
scatter_add = recorded_as(plain.scatter_sum)(reductions.scatter_add)
scatter_mean = recorded_as(plain.scatter_mean)(reductions.scatter_mean)


@recorded_as(plain.scatter)
def scatter(
    src: Tensor,
    index: Index,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce as `phikernels.torch.scatter` does, except that "min" and "max" pass over masked values."""
    return reduce_scatter("scatter", src, index, dim, out, dim_size, reduce, skip_masked=True)[0]


def scatter_min(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the minima and their positions, passing over NaN and +inf."""
    result, winners = reduce_scatter("scatter_min", src, index, dim, out, dim_size, "min", True, skip_masked=True)
    return result, winners


def scatter_max(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the maxima and their positions, passing over NaN and -inf."""
    result, winners = reduce_scatter("scatter_max", src, index, dim, out, dim_size, "max", True, skip_masked=True)
    return result, winners
