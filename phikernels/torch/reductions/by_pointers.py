"""Reduces and gathers by an `indptr`, which is first turned into an index.

Segment `i` gets the id `i + 1`. The slices before the first segment get 0, and those after the last get one more id.
"""

from typing import Any

import torch
from torch import Tensor

from phikernels.errors import InvalidArgumentError
from phikernels.torch.crossing import is_traced
from phikernels.torch.indexes import FrozenIndex, derived, freeze, snapshot, unwrap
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
    groups = Grouping(caller, src.shape, _ids(caller, pointers, src.shape[dim], "src"), dim, count + 2)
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
    ids, border = _ids(caller, pointers, length, "out"), src.new_zeros(arguments.resized(src.shape, dim, 1))
    result = gather_groups(caller, torch.cat([border, src, border], dim), ids, dim)
    if out is None:
        return result
    is_inside = (unwrap(ids) > 0) & (unwrap(ids) <= count)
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
    return pointers, dim, torch.sym_max(pointers.shape[dim] - 1, 0)


def _end(indptr: Tensor) -> Any:
    # The added 0 serves an empty indptr.
    return torch.nn.functional.pad(indptr.long().flatten(), (0, 1)).max().item()


def _ids(caller: str, pointers: Index, length: int, name: str) -> Index:
    """Return the id of each of the `length` slices of the argument `name`."""
    pointers = snapshot(pointers)
    if isinstance(pointers, FrozenIndex):
        return derived(pointers, ("ids", length), lambda indptr: freeze(_spread(caller, indptr, length, name)))
    return _spread(caller, pointers, length, name)


def _spread(caller: str, indptr: Tensor, length: int, name: str) -> Tensor:
    batch_shape = indptr.shape[:-1]
    start = indptr.new_zeros((*batch_shape, 1), dtype=torch.int64)
    lengths = indptr.long().diff(prepend=start, append=start + length)
    # In a traced call `repeat_interleave` refuses a negative length, when it runs.
    if not is_traced([indptr]) and (lengths < 0).any():
        raise InvalidArgumentError(
            f"{caller}: indptr must not decrease, and must stay within the {length} rows of {name}"
        )
    ids = torch.repeat_interleave(lengths.flatten(), output_size=batch_shape.numel() * length)
    return ids.view(*batch_shape, length) % lengths.shape[-1] if batch_shape else ids
