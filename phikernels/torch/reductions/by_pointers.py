"""Reduces and gathers by an `indptr`.

The ops need a segment for every slice. So one is added for the slices before the first pointer, and one for those
after the last.
"""

from typing import Any

import torch
from torch import Tensor

from phikernels.core.limits import MAX_ROWS, require_within
from phikernels.errors import InvalidArgumentError
from phikernels.torch.memory.indexes import freeze, per_index, snapshot, unwrap
from phikernels.torch.memory.operands import Ragged
from phikernels.torch.modes import guard_or_true, is_traced
from phikernels.torch.reductions import arguments
from phikernels.torch.reductions.arguments import SEGMENT_REDUCTIONS, reduction_named
from phikernels.torch.reductions.by_index import gather_groups, reduce_groups
from phikernels.torch.reductions.grouping import Grouping
from phikernels.torch.reductions.scripting import Index, scriptable


@scriptable
def reduce_csr(
    caller: str,
    src: Tensor,
    indptr: Index,
    out: Tensor | None,
    reduce: str,
    with_winners: bool = False,
    skip_masked: bool = False,
) -> list[Tensor]:
    reduction = reduction_named(caller, reduce, SEGMENT_REDUCTIONS)
    pointers, dim, count = _checked(caller, src, indptr)
    if out is not None:
        arguments.size_of_out(caller, out, src, dim, count)
    groups = Grouping(caller, src.shape, _segments(caller, pointers, src.shape[dim], "src"), dim, count + 2)
    padded = reduce_groups(groups, src, None, reduction, "trunc", with_winners, skip_masked)
    result, *winners = [each.narrow(dim, 1, count).contiguous() for each in padded]
    return [result if out is None else out.copy_(result), *winners]


@scriptable
def gather_by_pointers(caller: str, src: Tensor, indptr: Index, out: Tensor | None) -> Tensor:
    pointers, dim, count = _checked(caller, src, indptr)
    if src.shape[dim] != count:
        raise InvalidArgumentError(
            f"{caller}: indptr has {count} segments, but src has {src.shape[dim]} slices along dim {dim}"
        )
    length = _end(unwrap(pointers)) if out is None else arguments.size_of_out(caller, out, src, dim)
    border, segments = src.new_zeros(arguments.resized(src.shape, dim, 1)), _segments(caller, pointers, length, "out")
    result = gather_groups(caller, torch.cat([border, src, border], dim), segments, dim, length)
    if out is None:
        return result
    bounds, positions = unwrap(pointers).long(), torch.arange(length, device=out.device)
    is_inside = (positions >= bounds[..., :1]) & (positions < bounds[..., -1:]) if count else positions < 0
    return out.copy_(torch.where(is_inside[(..., *[None] * (src.ndim - dim - 1))], result, out))


def _checked(caller: str, src: Tensor, indptr: Any) -> tuple[Index, int, int]:
    """Return the pointers, the axis that they cut, and the number of segments."""
    pointers = arguments.checked_index(caller, "indptr", indptr, src)
    dim = arguments.last_axis(caller, "indptr", pointers)
    if any(found not in (1, wanted) for found, wanted in zip(pointers.shape[:dim], src.shape, strict=False)):
        raise InvalidArgumentError(
            f"{caller}: all axes of indptr but the last must broadcast to those of src, "
            f"got the shapes {tuple(pointers.shape)} and {tuple(src.shape)}"
        )
    return pointers, dim, pointers.shape[dim] - 1 if guard_or_true(pointers.shape[dim] > 0) else 0


def _end(indptr: Tensor) -> Any:
    # The added 0 serves an empty indptr.
    return arguments.size_from(torch.nn.functional.pad(indptr.long().flatten(), (0, 1)).max())


def _segments(caller: str, pointers: Index, length: int, name: str) -> Index | Ragged:
    """Say which segment each of the `length` slices of the argument `name` is in."""
    indptr = unwrap(pointers)
    if is_traced([indptr]):
        # The op refuses bad offsets or ids, when it runs.
        segments = _segments_of(indptr, _offsets(indptr, length), length)
    else:
        require_within(f"{caller}: the number of rows in {name}", length, MAX_ROWS)
        if (segments := _checked_segments(snapshot(pointers), length)) is None:
            raise InvalidArgumentError(
                f"{caller}: indptr must not decrease, and must stay within the {length} rows of {name}"
            )
    return Ragged(indptr.new_empty((length, 0), dtype=torch.int64), segments) if _is_flat(indptr) else segments


@per_index
def _checked_segments(indptr: Tensor, length: int) -> Any:
    offsets = _offsets(indptr, length)
    return freeze(_segments_of(indptr, offsets, length)) if _is_sorted(offsets) else None


def _offsets(indptr: Tensor, length: int) -> Tensor:
    start = indptr.new_zeros((*indptr.shape[:-1], 1), dtype=torch.int64)
    return torch.cat([start, indptr.long(), start + length], -1)


def _is_flat(indptr: Tensor) -> bool:
    """The ops take one row of offsets as it is, and need not sort it."""
    return indptr.ndim == 1 and guard_or_true(indptr.shape[0] > 0)


def _segments_of(indptr: Tensor, offsets: Tensor, length: int) -> Tensor:
    return offsets if _is_flat(indptr) else _ids(offsets, length)


def _is_sorted(offsets: Tensor) -> Tensor:
    return (offsets[..., 1:] >= offsets[..., :-1]).all()


def _ids(offsets: Tensor, length: int) -> Tensor:
    """Return each slice's segment, or -1 throughout if the offsets decrease."""
    positions = torch.arange(length, device=offsets.device).expand(*offsets.shape[:-1], length).contiguous()
    return torch.where(_is_sorted(offsets), torch.searchsorted(offsets, positions, right=True) - 1, -1)
