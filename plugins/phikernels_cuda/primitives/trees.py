"""Builds a k-d tree for each sample of batched points."""

from typing import NamedTuple

import numpy as np

from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import FLOATS, accumulator
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program, constant

PROGRAM = Program("primitives/trees", FLOATS)
LEAF = constant("primitives/trees.cuh", "LEAF")
# A tree rules out less with each axis, so it needs this many points for each.
POINTS_PER_AXIS = 32


class Trees(NamedTuple):
    points: Array
    rows: int
    axes: int
    batch: Array | None
    order: Array | None = None
    corners: Array | None = None
    lowest_rows: Array | None = None


def build(points: Array, batch: Array | None, most_without: int) -> Trees:
    """Build the trees if a sample has over `most_without` points. The host may wait to learn that. `batch` is int64."""
    launch, (count, axes) = PROGRAM(points.dtype), points.shape
    trees, longest, most_without = Trees(points, count, axes, batch), count, max(most_without, POINTS_PER_AXIS * axes)
    if batch is not None and count > most_without:
        found = runtime.zeros(1, np.int32)
        launch("find_longest_sample", count, trees, found)
        longest = int(runtime.download(found)[0])
    if longest <= most_without:
        return trees
    spans = [LEAF << level for level in range(((longest - 1) // LEAF).bit_length())]
    wide = accumulator(points.dtype)
    chosen, origins, keys = (runtime.empty(count, dtype) for dtype in (np.int64, wide, np.int64))
    for half in reversed(spans):
        launch("choose_axes", count, trees, 2 * half, chosen, origins)
        launch("find_keys", count, trees, 2 * half, chosen, origins, keys)
        # The sort is stable, so equal points stay in the order of their rows, and a search among them ends early.
        order = runtime.stable_order(keys)
        launch("follow_order", count, trees, order)
        trees = trees._replace(order=order)
    cuts = count // LEAF + 1
    corners = runtime.empty((cuts, 2, 2, axes), wide)
    trees = trees._replace(corners=corners, lowest_rows=runtime.empty((cuts, 2), np.int32))
    for span in spans:
        launch("find_boxes", count, trees, span)
    return trees
