"""Sorts items by a key, which turns edges, points and pairs into segments."""

from typing import NamedTuple

import numpy as np

from phikernels import Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import kept
from phikernels_cuda.primitives.segments import LONGEST_WALK, Segments
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program

PROGRAM = Program("primitives/grouping")


class Groups(NamedTuple):
    """`order` lists the items segment by segment, and within each in their own order."""

    segments: Segments
    order: Array


def group(keys: Array, count: int, longest: int | None = None) -> Groups:
    """Make one segment for each int32 key in `range(count)`."""
    order, offsets = runtime.stable_order(keys), runtime.empty(count + 1, np.int64)
    PROGRAM()("find_offsets", count + 1, keys, order, keys.size, count, offsets)
    return Groups(Segments(offsets, keys.size, keys.size if longest is None else longest), order)


def measured(groups: Groups, index: Tensor) -> Groups:
    """Start to find the longest segment, so that later calls on a frozen `index` launch no needless tiles."""
    segments = groups.segments
    if not index.frozen or segments.longest <= LONGEST_WALK or runtime.is_capturing():
        return groups
    longest = runtime.zeros(1, np.int32)
    PROGRAM()("find_longest", segments.size, segments.offsets, segments.size, LONGEST_WALK, longest)
    return Groups(segments._replace(measure=runtime.Readback(longest)), groups.order)


def rows_named_by(index: Tensor) -> Array:
    """Return an index whose bounds were checked, as int32."""
    return index.data if index.dtype == np.int32 else kept(index, "int32", lambda: runtime.cast(index.data, np.int32))


def groups_of(index: Tensor, count: int) -> Groups:
    return kept(index, ("groups", count), lambda: measured(group(rows_named_by(index), count), index))


def groups_in_use(index: Tensor, count: int) -> tuple[Groups, Array]:
    """Return groups for the ids in `index`, and each item's group, in memory that follows the items and not `count`."""
    items = index.shape[0]
    if count <= items:
        return groups_of(index, count), rows_named_by(index)

    def renumber() -> tuple[Groups, Array]:
        launch, keys = PROGRAM(), runtime.cast(index.data, np.int64)
        order, is_new, ranks = (
            runtime.stable_order(keys),
            runtime.empty(items, np.int32),
            runtime.empty(items, np.int32),
        )
        launch("mark_new_keys", items, keys, order, items, is_new)
        launch("rank_keys", items, order, runtime.cumulative(is_new), items, ranks)
        # The host does not wait to learn how many ids there are, so the last segments may be empty.
        offsets = runtime.empty(items + 1, np.int64)
        launch("find_offsets", items + 1, ranks, order, items, items, offsets)
        return measured(Groups(Segments(offsets, items, items), order), index), ranks

    return kept(index, "groups in use", renumber)


def write_lengths(segments: Segments, lengths: Array) -> None:
    PROGRAM()("find_lengths", segments.size, segments.offsets, segments.size, lengths)


def owners_of(segments: Segments) -> Array:
    """Find each row's segment."""
    owners = runtime.empty(segments.rows, np.int32)
    PROGRAM()("find_owners", segments.rows, segments.offsets, segments.size, segments.rows, owners)
    return owners


def group_distinct(keys: Array, ranks: Array) -> tuple[Array, Groups]:
    """Return the distinct int64 keys that are not negative, sorted, and a segment for each.

    `ranks` receives each item's segment, or -1. The host waits to learn how many there are.
    """
    launch, items = PROGRAM(), keys.size
    order, is_new = runtime.stable_order(keys), runtime.empty(items, np.int32)
    launch("mark_new_keys", items, keys, order, items, is_new)
    seen, count = runtime.running_sum(is_new)
    distinct, offsets = runtime.empty(count, np.int64), runtime.zeros(count + 1, np.int64)
    launch("number_keys", items, keys, order, seen, items, distinct, ranks, offsets)
    return distinct, Groups(Segments(offsets, items, items), order)
