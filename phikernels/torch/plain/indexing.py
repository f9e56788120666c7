"""Gathers, scatters, searches and checks that mean the same in torch and in ONNX, for any number of rows.

Several torch ops do not. ONNX has no `searchsorted` and no stable sort, and wraps a negative index round. The exporter
drops assertions, makes `any` of nothing true, and divides integers in float32 if given a `rounding_mode`. It turns
`index_add` into a ScatterND, which a runtime may spread over threads although indices repeat.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from phikernels.core.limits import MAX_ROWS
from phikernels.torch import internals


def checked(value: Tensor, is_wrong: Tensor, message: str) -> Tensor:
    """Return integers as int64, in such a way that the graph fails if `is_wrong` is true anywhere."""
    count = is_wrong.long().sum()
    if not internals.is_jit_tracing():
        internals.assert_in_graph(count == 0, message)
    # In ONNX only this is left: a read past the end of a tensor, which the standard makes an error.
    return value.long() + count.new_zeros(1).index_select(0, count.reshape(1))


def in_range(index: Tensor, size: Any, name: str) -> Tensor:
    index = index.long()
    return checked(index, (index < 0) | (index >= size), f"{name} is out of range")


def differences(first: Tensor, second: Tensor) -> Tensor:
    """Return a mask that is true somewhere unless two integer tensors are equal. Their last axes may differ."""
    joined, swapped = (torch.cat([a.long(), b.long()], -1) for a, b in ((first, second), (second, first)))
    lengths_differ = full(1, first.shape[-1], first) != second.shape[-1]
    return torch.cat([(joined != swapped).flatten(), lengths_differ])


def checked_equal(value: Tensor, first: Tensor, second: Tensor, message: str) -> Tensor:
    return value.long() if first is second else checked(value, differences(first, second), message)


def numbers(count: Any, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def full(count: Any, value: Any, like: Tensor) -> Tensor:
    """Return `count` copies of an integer, which may be a traced size, as int64."""
    return torch.zeros(count, dtype=torch.int64, device=like.device).add(value)


def reals(values: Sequence[float], like: Tensor) -> Tensor:
    """Make a float64 vector. `portable` cannot add a constant tensor, and the ONNX exporter may round a scalar."""
    parts = [math.frexp(value) for value in values]
    return torch.cat([full(1, int(fraction * 2**53), like).double() * 2.0 ** (power - 53) for fraction, power in parts])


def take(rows: Tensor, index: Tensor) -> Tensor:
    return rows.index_select(0, index)


def after_zero_row(rows: Tensor) -> Tensor:
    return torch.cat([rows.new_zeros((1, *rows.shape[1:])), rows])


def where_true(mask: Tensor) -> Tensor:
    return positions_of(mask).squeeze(1)


def positions_of(mask: Tensor) -> Tensor:
    positions = mask.nonzero()
    if not internals.is_jit_tracing():
        # torch's own bound on this count grows with each layer, until it no longer fits ONNX's integers.
        torch._check(positions.shape[0] <= MAX_ROWS)
    return positions


def as_column(vector: Tensor, like: Tensor) -> Tensor:
    """Give a vector axes of extent 1, so that it broadcasts against the rows of `like`."""
    return vector[(..., *[None] * (like.ndim - 1))]


def widened(values: Tensor) -> Tensor:
    """Half types are added up in float32."""
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def scattered(rows: Tensor, ids: Tensor, size: Any, reduce: str = "sum", start: Any = 0) -> Tensor:
    """Reduce the rows that share an id, together with `start`."""
    out, index = rows.new_zeros((size, *rows.shape[1:])), as_column(ids, rows).expand_as(rows)
    if reduce == "sum":
        return out.scatter_add(0, index, rows)
    return out.add(start).scatter_reduce(0, index, rows, reduce)


def counts_of(ids: Tensor, size: Any) -> Tensor:
    return scattered(torch.ones_like(ids), ids, size)


def ids_of_offsets(offsets: Tensor, length: Any) -> Tensor:
    """Return the sequence that each of `length` rows is in."""
    offsets = offsets.long()
    is_wrong = torch.cat([offsets, full(1, length, offsets)]) < after_zero_row(offsets)
    ends = take(offsets, torch.cat([full(1, 0, offsets), full(1, offsets.shape[0] - 1, offsets)]))
    is_wrong = torch.cat([is_wrong, ends != numbers(2, offsets) * length])
    offsets = checked(offsets, is_wrong, "offsets must rise from 0 to the number of rows")
    return take(counts_of(offsets, length + 1).cumsum(0) - 1, numbers(length, offsets))


def keys_of(coordinates: Sequence[Tensor], extents: Sequence[Any]) -> Tensor:
    """Number cells in row-major order. The coordinates are int64, and broadcast against each other."""
    keys = coordinates[0]
    for coordinate, extent in zip(coordinates[1:], extents[1:], strict=True):
        keys = keys * extent + coordinate
    return keys


def starts_of_runs(ordered: Tensor) -> Tensor:
    """Mark each of some sorted keys, none negative, that differs from the one before it."""
    return ordered + 1 != take(after_zero_row(ordered + 1), numbers(ordered.shape[0], ordered))


def unsorted(values: Tensor, order: Tensor) -> Tensor:
    """Undo the sort that gave `order`."""
    return torch.zeros_like(values).scatter(0, order, values)


def distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return a row for each distinct key, from the least key to the greatest, and each row's place in that list."""
    ordered, order = torch.sort(keys)
    is_new = starts_of_runs(ordered)
    return take(order, where_true(is_new)), unsorted(is_new.long().cumsum(0) - 1, order)


def first_equal(keys: Tensor) -> Tensor:
    """Return for each key the first row that has it."""
    ordered, order = torch.sort(keys)
    runs, count = starts_of_runs(ordered).long().cumsum(0) - 1, keys.shape[0]
    return unsorted(take(scattered(order, runs, count, "amin", count), runs), order)


def count_below(keys: Tensor, wanted: Tensor) -> Tensor:
    """Count the keys that are less than each wanted one. In ONNX one sort of both is faster than a binary search."""
    _, order = torch.sort(torch.cat([wanted * 2, keys * 2 + 1]))
    counts = unsorted((order >= wanted.shape[0]).long().cumsum(0), order)
    return take(counts, numbers(wanted.shape[0], wanted))
