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
    dtype, held = src.dtype, None
    winners: Any = None
    rows = src if groups.is_rows else groups.to_rows(src)
    if out is not None:
        # A half type could overflow in a part of the result, although the whole fits.
        wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        rows, held = rows.to(wide), groups.to_rows(out).to(wide)
    if reduction == "MEAN" and not (dtype.is_floating_point or dtype.is_complex):
        result = _integer_mean(groups, rows, held, rounding)
    else:
        result, winners = groups.reduce(rows, reduction, skip_masked)
        if held is not None and reduction == "MEAN":
            # As in torch_scatter, what `out` holds adds to the sum but not to the count.
            result = result + held / groups.counts(rows).clamp(min=1)
        elif held is not None:
            result, winners = _joined(held, result, winners, reduction, rows.shape[0])
    result = result if result.dtype == dtype else result.to(dtype)
    result = result if groups.is_rows else groups.from_rows(result, groups.size)
    result = result if out is None else out.copy_(result)
    return [result, groups.positions(winners)] if with_winners else [result]


def _integer_mean(groups: Grouping, rows: Tensor, held: Tensor | None, rounding: str) -> Tensor:
    """Divide the sum, with what `out` holds, by the count. The sum may wrap round, but the remainders below cannot."""
    rows = rows if rows.dtype == torch.uint64 else rows.long()
    quotient, counts = groups.reduce(rows, "MEAN")[0], groups.counts(rows).clamp(min=1).long()
    remainder = groups.reduce(rows, "SUM")[0] - quotient * counts
    if held is not None:
        quotient, remainder = quotient + held.long() // counts, remainder + held.long() % counts
    floor = quotient + remainder // counts
    return floor if rounding == "floor" else floor + ((floor < 0) & (remainder % counts != 0))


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
