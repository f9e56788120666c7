"""The 25 functions of torch_scatter 2.1, with its signatures and results. docs/migrating.md lists the differences.

Their reductions are the ops `segment_reduce`, `segment_prod` and `segment_softmax`. TorchScript compiles the functions
in this file, so each is one call of a function that is marked `scriptable`. An `index` or `indptr` may be a
FrozenIndex.
"""

from torch import Tensor

from phikernels.torch.reductions import by_index, by_pointers, statistics
from phikernels.torch.reductions.scripting import Index

__all__ = [
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]


def scatter(
    src: Tensor,
    index: Index,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the elements of `src` along `dim` at the positions in `index`, by "sum", "mul", "mean", "min" or "max".

    `index` is broadcast to `src`: with one axis it lies along `dim`, and with more it is aligned with the first axes.
    The result has the size `dim_size` along `dim`, or else `index.max() + 1`. Where nothing arrives it is 0, or 1 for
    "mul". What `out` holds takes part in the reduction, and it is updated in place. The first of tied minima or maxima
    gets the gradient. "add" is another name for "sum".
    """
    return by_index.reduce_scatter("scatter", src, index, dim, out, dim_size, reduce)[0]


def scatter_sum(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Sum by `index`, as `scatter` describes."""
    return by_index.reduce_scatter("scatter_sum", src, index, dim, out, dim_size, "sum")[0]


def scatter_add(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Sum by `index`. This is another name for `scatter_sum`."""
    return by_index.reduce_scatter("scatter_add", src, index, dim, out, dim_size, "sum")[0]


def scatter_mul(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Multiply by `index`, as `scatter` describes."""
    return by_index.reduce_scatter("scatter_mul", src, index, dim, out, dim_size, "mul")[0]


def scatter_mean(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Average by `index`, as `scatter` describes. A mean of integers is rounded down."""
    return by_index.reduce_scatter("scatter_mean", src, index, dim, out, dim_size, "mean")[0]


def scatter_min(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the minima by `index` and their positions along `dim`, as `scatter_max` describes."""
    result, winners = by_index.reduce_scatter("scatter_min", src, index, dim, out, dim_size, "min", True)
    return result, winners


def scatter_max(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the maxima by `index`, as `scatter` describes, and their positions along `dim`.

    The position is that of the first NaN, or else the first among ties. It is `src.size(dim)` where nothing arrives, or
    where `out` keeps its value.
    """
    result, winners = by_index.reduce_scatter("scatter_max", src, index, dim, out, dim_size, "max", True)
    return result, winners


def segment_coo(
    src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce as `scatter` does, along the axis `index.dim() - 1`, by "sum" (or "add"), "mean", "min" or "max".

    Unlike torch_scatter, this does not need `index` to be sorted.
    """
    return by_index.reduce_coo("segment_coo", src, index, out, dim_size, reduce)[0]


def segment_sum_coo(src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """Sum by `index`, as `segment_coo` describes."""
    return by_index.reduce_coo("segment_sum_coo", src, index, out, dim_size, "sum")[0]


def segment_add_coo(src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """Sum by `index`. This is another name for `segment_sum_coo`."""
    return by_index.reduce_coo("segment_add_coo", src, index, out, dim_size, "sum")[0]


def segment_mean_coo(src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """Average by `index`, as `segment_coo` describes. A mean of integers is truncated toward zero."""
    return by_index.reduce_coo("segment_mean_coo", src, index, out, dim_size, "mean")[0]


def segment_min_coo(
    src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the minima that `segment_coo` finds, and their positions, as `scatter_max` does."""
    result, winners = by_index.reduce_coo("segment_min_coo", src, index, out, dim_size, "min", True)
    return result, winners


def segment_max_coo(
    src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the maxima that `segment_coo` finds, and their positions, as `scatter_max` does."""
    result, winners = by_index.reduce_coo("segment_max_coo", src, index, out, dim_size, "max", True)
    return result, winners


def gather_coo(src: Tensor, index: Index, out: Tensor | None = None) -> Tensor:
    """Take the slices of `src` that `index` names, along the axis `index.dim() - 1`. `out` is overwritten."""
    return by_index.gather_by_index("gather_coo", src, index, out)


def segment_csr(src: Tensor, indptr: Index, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduce the slices `indptr[i]:indptr[i + 1]` of `src` into slice `i`, by "sum" (or "add"), "mean", "min" or "max".

    The slices lie along the axis `indptr.dim() - 1`, and the earlier axes of `indptr` are broadcast to `src`. An empty
    segment is 0, and slices outside all segments are ignored. `out` is overwritten. The first of tied minima or maxima
    gets the gradient.
    """
    return by_pointers.reduce_csr("segment_csr", src, indptr, out, reduce)[0]


def segment_sum_csr(src: Tensor, indptr: Index, out: Tensor | None = None) -> Tensor:
    """Sum by `indptr`, as `segment_csr` describes."""
    return by_pointers.reduce_csr("segment_sum_csr", src, indptr, out, "sum")[0]


def segment_add_csr(src: Tensor, indptr: Index, out: Tensor | None = None) -> Tensor:
    """Sum by `indptr`. This is another name for `segment_sum_csr`."""
    return by_pointers.reduce_csr("segment_add_csr", src, indptr, out, "sum")[0]


def segment_mean_csr(src: Tensor, indptr: Index, out: Tensor | None = None) -> Tensor:
    """Average by `indptr`, as `segment_csr` describes. A mean of integers is truncated toward zero."""
    return by_pointers.reduce_csr("segment_mean_csr", src, indptr, out, "mean")[0]


def segment_min_csr(src: Tensor, indptr: Index, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the minima that `segment_csr` finds, and their positions, as `scatter_max` does."""
    result, winners = by_pointers.reduce_csr("segment_min_csr", src, indptr, out, "min", True)
    return result, winners


def segment_max_csr(src: Tensor, indptr: Index, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the maxima that `segment_csr` finds, and their positions, as `scatter_max` does."""
    result, winners = by_pointers.reduce_csr("segment_max_csr", src, indptr, out, "max", True)
    return result, winners


def gather_csr(src: Tensor, indptr: Index, out: Tensor | None = None) -> Tensor:
    """Repeat slice `i` of `src` over the slices `indptr[i]:indptr[i + 1]` of the result.

    Slices outside all segments are 0, or keep what `out` holds.
    """
    return by_pointers.gather_by_pointers("gather_csr", src, indptr, out)


def scatter_std(
    src: Tensor,
    index: Index,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Compute the standard deviation by `index`.

    As in torch_scatter, the squared deviations are added to `out`, and the result is a new tensor computed from that.
    """
    return statistics.std("scatter_std", src, index, dim, out, dim_size, unbiased)


def scatter_logsumexp(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None, eps: float = 1e-12
) -> Tensor:
    """Compute `log(sum(exp(src)))` by `index`. It is 0 where nothing but -inf arrives.

    What `out` holds is one more term, and it is updated in place.
    """
    return statistics.logsumexp("scatter_logsumexp", src, index, dim, out, dim_size, eps)


def scatter_softmax(src: Tensor, index: Index, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """Compute a softmax over the elements along `dim` that share an index."""
    return statistics.softmax("scatter_softmax", src, index, dim, dim_size)


def scatter_log_softmax(
    src: Tensor, index: Index, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """Compute the logarithm of `scatter_softmax`."""
    return statistics.log_softmax("scatter_log_softmax", src, index, dim, eps, dim_size)
