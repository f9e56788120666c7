"""Reduces and gathers by an index.

A reduction returns a list: its result, and then the winners' positions if `with_winners`. `skip_masked` is the
attribute of `segment_reduce`.
"""

from typing import Any

import torch
from torch import Tensor

from phikernels.torch.memory.operands import Ragged
from phikernels.torch.reductions import arguments
from phikernels.torch.reductions.arguments import SCATTER_REDUCTIONS, SEGMENT_REDUCTIONS, reduction_named
from phikernels.torch.reductions.grouping import Grouping
from phikernels.torch.reductions.scripting import Index, scriptable


def grouping_for(caller: str, src: Tensor, index: Any, dim: Any, out: Tensor | None, dim_size: Any) -> Grouping:
    """Check the arguments of a scatter, and group `src` by them."""
    index, dim = arguments.checked_index(caller, "index", index, src), arguments.checked_dim(caller, dim, src)
    return Grouping(caller, src.shape, index, dim, arguments.result_size(caller, src, index, dim, out, dim_size))


@scriptable
def reduce_scatter(
    caller: str,
    src: Tensor,
    index: Index,
    dim: int,
    out: Tensor | None,
    dim_size: int | None,
    reduce: str,
    with_winners: bool = False,
    skip_masked: bool = False,
) -> list[Tensor]:
    reduction = reduction_named(caller, reduce, SCATTER_REDUCTIONS)
    groups = grouping_for(caller, src, index, dim, out, dim_size)
    return reduce_groups(groups, src, out, reduction, "floor", with_winners, skip_masked)


@scriptable
def reduce_coo(
    caller: str,
    src: Tensor,
    index: Index,
    out: Tensor | None,
    dim_size: int | None,
    reduce: str,
    with_winners: bool = False,
    skip_masked: bool = False,
) -> list[Tensor]:
    reduction = reduction_named(caller, reduce, SEGMENT_REDUCTIONS)
    index = arguments.checked_index(caller, "index", index, src)
    groups = grouping_for(caller, src, index, arguments.last_axis(caller, "index", index), out, dim_size)
    return reduce_groups(groups, src, out, reduction, "trunc", with_winners, skip_masked)


def reduce_groups(
    groups: Grouping,
    src: Tensor,
    out: Tensor | None,
    reduction: str,
    rounding: str,
    with_winners: bool,
    skip_masked: bool,
) -> list[Tensor]:
    """Reduce `src`, together with what `out` holds. `rounding` is that of an integer mean."""
    rows, held = groups.to_rows(src), None if out is None else groups.to_rows(out)
    winners: Any = None
    is_whole = not (src.is_floating_point() or src.is_complex())
    if reduction == "MEAN" and (is_whole or held is not None):
        result = _mean(groups, rows.long() if is_whole else rows, held, rounding if is_whole else None)
    else:
        result, winners = groups.reduce(rows, reduction, skip_masked)
        if held is not None:
            result, winners = _joined(held, result, winners, reduction, rows.shape[0])
    result = groups.from_rows(result if result.dtype == src.dtype else result.to(src.dtype), groups.size)
    result = result if out is None else out.copy_(result)
    return [result, groups.positions(winners)] if with_winners else [result]


def _mean(groups: Grouping, rows: Tensor, held: Tensor | None, rounding: str | None) -> Tensor:
    """As in torch_scatter, what `out` holds adds to the sum but not to the count."""
    totals, _ = groups.reduce(rows, "SUM")
    return torch.div(
        totals if held is None else held + totals, groups.counts(rows).clamp(min=1), rounding_mode=rounding
    )


def _joined(held: Tensor, result: Tensor, winners: Any, reduction: str, absent: int) -> tuple[Tensor, Any]:
    if reduction == "SUM":
        return held + result, None
    if reduction == "MUL":
        # Autograd saves the factors, and `out` is about to be overwritten.
        return held.clone() * result, None
    wins = ((result < held if reduction == "MIN" else result > held) | result.isnan()) & (winners != absent)
    return torch.where(wins, result, held), torch.where(wins, winners, absent)


@scriptable
def gather_by_index(caller: str, src: Tensor, index: Index, out: Tensor | None) -> Tensor:
    index = arguments.checked_index(caller, "index", index, src)
    dim = arguments.last_axis(caller, "index", index)
    if out is None:
        return gather_groups(caller, src, index, dim, index.shape[dim])
    arguments.size_of_out(caller, out, src, dim, index.shape[dim])
    return out.copy_(gather_groups(caller, src, index, dim, index.shape[dim]))


def gather_groups(caller: str, src: Tensor, index: Index | Ragged, dim: int, length: int) -> Tensor:
    groups = Grouping(caller, arguments.resized(src.shape, dim, length), index, dim, src.shape[dim])
    return groups.from_rows(groups.gather(groups.to_rows(src)), length)
