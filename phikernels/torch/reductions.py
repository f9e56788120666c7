"""`scatter` and `segment_csr`, with the signatures and results of torch_scatter, for a 1-D index."""

from typing import Any

import torch

from phikernels.core import attributes
from phikernels.dispatcher.bounds import check_range
from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.registry.discovery import find_op
from phikernels.torch.crossing import is_integral, is_traced, torch_stream, uncompiled
from phikernels.torch.functions import function_for
from phikernels.torch.indexes import FrozenIndex, Index, derived, freeze, snapshot, unwrap
from phikernels.torch.operands import Ragged, as_part

_send_recv = function_for(find_op("graph_send_recv"))
_sequence_pool = function_for(find_op("sequence_pool"))

POOL_TYPES = {"sum": "SUM", "add": "SUM", "mean": "MEAN", "min": "MIN", "max": "MAX"}


def scatter(
    src: torch.Tensor,
    index: Index,
    dim: int = -1,
    out: torch.Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> torch.Tensor:
    """Reduce slice `i` of `src` along `dim` into slice `index[i]`, by "sum" (or "add"), "mean", "min" or "max".

    The result has `dim_size` slices, or `index.max() + 1`, and those that receive nothing are 0. What `out` holds takes
    part in the reduction, and it is updated in place. Every tied minimum or maximum gets the whole gradient.
    """
    pool_type, ids = _pool_type("scatter", reduce), _one_axis("scatter: index", index)
    if not -src.ndim <= dim < src.ndim:
        raise OutOfRangeError(f"scatter: dim {dim} is out of range for src of shape {tuple(src.shape)}")
    rows = _to_front(src, dim)
    if out is not None:
        if out.dtype != src.dtype or out.ndim != src.ndim or _to_front(out, dim).shape[1:] != rows.shape[1:]:
            raise InvalidArgumentError(f"scatter: out must be like src but for dim {dim}, got {_describe(out)}")
        dim_size = out.shape[dim]
    elif dim_size is None:
        dim_size = derived(ids, "size", _size_for)
    if not is_traced([src, unwrap(ids)]):
        _check_ids(ids, len(rows), dim_size)
    # The kernels truncate an integer mean where torch_scatter floors it, and know nothing of `out`.
    divides_here = pool_type == "MEAN" and (out is not None or not src.is_floating_point())
    result, counts = _reduce(rows, ids, "SUM" if divides_here else pool_type, dim_size)
    counts = counts.view(counts.shape[0], *[1] * (src.ndim - 1))
    if out is not None:
        result = _combine(_to_front(out, dim), result, counts, pool_type)
    if divides_here:
        mode = None if src.is_floating_point() else "floor"
        result = torch.div(result, counts.clamp(min=1), rounding_mode=mode).to(src.dtype)
    result = result.movedim(0, dim).contiguous() if dim % src.ndim else result
    return result if out is None else out.copy_(result)


def segment_csr(src: torch.Tensor, indptr: Index, out: torch.Tensor | None = None, reduce: str = "sum") -> torch.Tensor:
    """Reduce the rows `src[indptr[i]:indptr[i + 1]]` into row `i`, by "sum" (or "add"), "mean", "min" or "max".

    An empty segment is 0, and rows outside all segments are ignored. `out` is overwritten.
    The first of tied minima or maxima gets the gradient.
    """
    pool_type, pointers = _pool_type("segment_csr", reduce), _one_axis("segment_csr: indptr", indptr)
    if not src.ndim:
        raise InvalidArgumentError("segment_csr: src must have at least one axis, got a scalar")
    rows = src.shape[0]
    offsets = derived(pointers, ("offsets", rows), lambda given: _spanning(given, rows))
    if not src.is_floating_point():
        ids = derived(offsets, "ids", lambda spans: freeze(torch.repeat_interleave(spans.diff(), output_size=rows)))
        pooled, _ = _reduce(src, ids, pool_type, offsets.shape[0] - 1)
    elif pool_type == "MIN":
        # Subtracted from 0, since negating would leave -0.0 in the empty segments.
        pooled = 0 - _sequence_pool(Ragged(-src, offsets), pooltype="MAX")[0]
    else:
        pooled, _ = _sequence_pool(Ragged(src, offsets), pooltype="AVERAGE" if pool_type == "MEAN" else pool_type)
    result: torch.Tensor = pooled[1:-1]
    if out is not None and (out.shape != result.shape or out.dtype != result.dtype):
        raise InvalidArgumentError(f"segment_csr: out must be {_describe(result)}, got {_describe(out)}")
    return result if out is None else out.copy_(result)


def _pool_type(caller: str, reduce: Any) -> str:
    if not isinstance(reduce, str) or reduce.lower() not in POOL_TYPES:
        raise InvalidArgumentError(f"{caller}: reduce must be one of {', '.join(POOL_TYPES)}, got {reduce!r}")
    return POOL_TYPES[reduce.lower()]


def _one_axis(name: str, given: Any) -> FrozenIndex:
    index = as_part(name, given)
    if len(index.shape) != 1 or not is_integral(unwrap(index)):
        raise InvalidArgumentError(f"{name} must be integers with one axis, got {_describe(unwrap(index))}")
    return snapshot(index)


@uncompiled
def _check_ids(ids: FrozenIndex, slices: int, dim_size: Any) -> None:
    """The op checks the same, but would speak of its own arguments."""
    if ids.shape[0] != slices:
        raise InvalidArgumentError(f"scatter: index has {ids.shape[0]} entries, but src has {slices} along dim")
    assert ids._frozen is not None
    with torch_stream(unwrap(ids).device):
        check_range("scatter: index", ids._frozen, range(attributes.integer("scatter: dim_size", dim_size, 0)))


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


def _to_front(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.movedim(dim, 0) if dim % tensor.ndim else tensor


def _size_for(ids: torch.Tensor) -> Any:
    # The added 0 serves an empty index without a branch on its length, which may be a symbol.
    return torch.nn.functional.pad(ids.long() + 1, (0, 1)).max().item()


def _reduce(rows: torch.Tensor, ids: FrozenIndex, pool_type: str, size: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The reduction as a graph in which each row has one edge, and the number of rows that each result received."""
    sources = derived(ids, "sources", lambda each: freeze(torch.arange(each.shape[0], device=each.device)))
    is_narrow = is_integral(rows) and rows.dtype not in (torch.int32, torch.int64)
    result, counts = _send_recv(rows.long() if is_narrow else rows, sources, ids, pool_type=pool_type, out_size=size)
    return result.to(rows.dtype), counts


def _combine(held: torch.Tensor, result: torch.Tensor, counts: torch.Tensor, pool_type: str) -> torch.Tensor:
    if pool_type in ("SUM", "MEAN"):
        return held + result
    beaten = (result < held if pool_type == "MIN" else result > held) | result.isnan()
    return torch.where(beaten & (counts > 0), result, held)


def _spanning(indptr: torch.Tensor, rows: int) -> FrozenIndex:
    """Offsets with one more segment at each end, for the rows that `indptr` leaves out."""
    inner = indptr.long()
    offsets = torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), rows)])
    # In a traced call the op checks the offsets itself, when it runs.
    if not is_traced([indptr]) and (offsets.diff() < 0).any():
        raise InvalidArgumentError(
            f"segment_csr: indptr must not decrease, and must stay within the {rows} rows of src"
        )
    return freeze(offsets)
