"""Reductions over the rows that share an id or a sequence."""

from typing import Any

import torch
from torch import Tensor

from phikernels.torch.memory.operands import Ragged
from phikernels.torch.plain.forms import register_plain_form
from phikernels.torch.plain.indexing import (
    after_zero_row,
    as_column,
    counts_of,
    ids_of_offsets,
    in_range,
    numbers,
    scattered,
    take,
    widened,
)

EXTREMES = {"MIN": "amin", "MAX": "amax"}


def reduce_rows(rows: Tensor, ids: Tensor, size: Any, pool_type: str) -> Tensor:
    """Take each segment's SUM, MEAN, MIN or MAX. An empty segment is 0, and NaN propagates."""
    wide = widened(rows)
    if pool_type == "SUM":
        return scattered(wide, ids, size).to(rows.dtype)
    counts = as_column(counts_of(ids, size), rows)
    if pool_type in EXTREMES:
        best = _extremes(wide, ids, size, pool_type)
        if rows.is_floating_point():
            # ONNX does not say what a scatter's minimum or maximum makes of NaN, but a sum keeps it.
            best = best + scattered(torch.where(wide.isnan(), wide, 0), ids, size)
        return torch.where(counts > 0, best, 0).to(rows.dtype)
    counts = counts.clamp(min=1)
    if rows.is_floating_point():
        return (scattered(wide, ids, size) / counts.to(wide.dtype)).to(rows.dtype)
    return _integer_mean(rows.long(), ids, size, counts).to(rows.dtype)


def _integer_mean(rows: Tensor, ids: Tensor, size: Any, counts: Tensor) -> Tensor:
    """Divide each row before adding, since the sum may wrap round. The mean truncates toward zero."""
    divisors = take(counts, ids)
    remainders = scattered(rows % divisors, ids, size)
    floor = scattered(rows // divisors, ids, size) + remainders // counts
    return floor + ((floor < 0) & (remainders % counts != 0)).long()


def _worst(rows: Tensor, pool_type: str) -> Any:
    if rows.is_floating_point():
        return torch.inf if pool_type == "MIN" else -torch.inf
    return torch.iinfo(rows.dtype).max if pool_type == "MIN" else torch.iinfo(rows.dtype).min


def _extremes(rows: Tensor, ids: Tensor, size: Any, pool_type: str) -> Tensor:
    return scattered(rows, ids, size, EXTREMES[pool_type], _worst(rows, pool_type))


def _first_rows(is_winner: Tensor, ids: Tensor, size: Any) -> Tensor:
    """Return the first winner in each column of each segment, or else the number of rows."""
    count = is_winner.shape[0]
    # Counted from the end, no winner is 0.
    from_end = as_column(count - numbers(count, ids), is_winner) * is_winner.long()
    return count - scattered(from_end, ids, size, "amax")


def _winners(rows: Tensor, best: Tensor, ids: Tensor, size: Any) -> Tensor:
    is_winner = rows == take(best, ids)
    return _first_rows(is_winner | rows.isnan() if rows.is_floating_point() else is_winner, ids, size)


def _ids(segment_ids: Any, size: Any) -> Tensor:
    if isinstance(segment_ids, Ragged):
        return ids_of_offsets(segment_ids.offsets[-1], segment_ids.values.shape[0])  # type: ignore[index,arg-type]
    return in_range(segment_ids, size, "segment_ids")


@register_plain_form("segment_reduce")
def segment_reduce(
    x: Tensor, segment_ids: Any, *, num_segments: Any, pool_type: str, skip_masked: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    ids = _ids(segment_ids, num_segments)
    if pool_type in EXTREMES and skip_masked and x.is_floating_point():
        worst = _worst(x, pool_type)
        rows = torch.where(x.isnan(), worst, widened(x))
        best = _extremes(rows, ids, num_segments, pool_type)
        winners = _first_rows((rows == take(best, ids)) & (rows != worst), ids, num_segments)
        return torch.where(best == worst, 0, best).to(x.dtype), None, winners.int()
    out = reduce_rows(x, ids, num_segments, pool_type)
    counts = counts_of(ids, num_segments).int() if pool_type == "MEAN" else None
    return out, counts, _winners(x, out, ids, num_segments).int() if pool_type in EXTREMES else None


@register_plain_form("segment_reduce_grad")
def segment_reduce_grad(
    out_grad: Tensor, segment_ids: Any, counts: Any, winners: Any, *, num_segments: Any, pool_type: str
) -> Tensor:
    """A network calls this gradient op as its gather."""
    ids = _ids(segment_ids, num_segments)
    if pool_type == "MEAN":
        wide = widened(out_grad)
        out_grad = (wide / as_column(counts.clamp(min=1), wide).to(wide.dtype)).to(out_grad.dtype)
    rows = take(out_grad, ids)
    if pool_type not in EXTREMES:
        return rows
    return torch.where(take(winners.long(), ids) == as_column(numbers(ids.shape[0], ids), rows), rows, 0)


@register_plain_form("segment_prod")
def segment_prod(x: Tensor, segment_ids: Tensor, *, num_segments: Any) -> Tensor:
    return scattered(widened(x), _ids(segment_ids, num_segments), num_segments, "prod", 1).to(x.dtype)


@register_plain_form("segment_softmax")
def segment_softmax(x: Tensor, segment_ids: Tensor, *, num_segments: Any) -> Tensor:
    ids, scores = _ids(segment_ids, num_segments), widened(x)
    weights = (scores - take(_extremes(scores, ids, num_segments, "MAX"), ids)).exp()
    return (weights / take(scattered(weights, ids, num_segments), ids)).to(x.dtype)


@register_plain_form("sequence_pool")
def sequence_pool(x: Any, *, pooltype: str, pad_value: float, is_test: bool) -> tuple[Ragged, Tensor | None]:
    rows, offsets, max_index = widened(x.values), x.offsets[-1].long(), None
    ids, size = ids_of_offsets(offsets, rows.shape[0]), offsets.shape[0] - 1
    lengths = counts_of(ids, size)
    has_rows = as_column(lengths > 0, rows)
    if pooltype in ("FIRST", "LAST"):
        ends = lengths.cumsum(0)
        out = take(after_zero_row(rows), ends if pooltype == "LAST" else ends - lengths + (lengths > 0).long())
    elif pooltype == "SQRT":
        out = scattered(rows, ids, size) / as_column(lengths, rows).to(rows.dtype).sqrt()
    else:
        out = reduce_rows(rows, ids, size, "MEAN" if pooltype == "AVERAGE" else pooltype)
    if pooltype == "MAX" and not is_test:
        max_index = torch.where(has_rows, _winners(rows, out, ids, size), -1).int()
    return Ragged(torch.where(has_rows, out, pad_value).to(x.values.dtype), x.offsets[:-1]), max_index
