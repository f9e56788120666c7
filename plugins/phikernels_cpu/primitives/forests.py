"""Lays out batched points for searching: a k-d tree for each large sample, and a plain list for each small one."""

from typing import NamedTuple

import numpy as np

from phikernels import Context
from phikernels_cpu import loops
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.forests import LANES, MAX_DEPTH, Forest
from phikernels_cpu.runtime.threads import run_jobs, run_range, thread_count

# A tree pays from this many points. It rules out less with each axis, so it also needs this many for each.
TREE_POINTS, TREE_POINTS_PER_AXIS = 256, 32
# Placing a point in a tree takes about as long as streaming this many elements.
TREE_COST = 100


class Samples(NamedTuple):
    """The samples that have points, and then an empty one that stands for all the others."""

    ids: Array
    offsets: Array
    sizes: Array


def samples_of(count: int, batch: Array | None) -> Samples:
    if batch is None or not count:
        firsts = ids = np.zeros(min(count, 1), np.int64)
    else:
        firsts = np.concatenate(([0], (batch[1:] != batch[:-1]).nonzero()[0] + 1))
        ids = batch[firsts]
    offsets = np.concatenate((firsts, [count, count]))
    return Samples(ids, offsets, offsets[1:] - offsets[:-1])


def build(ctx: Context, x: Array, samples: Samples) -> tuple[Forest, Array]:
    """Return the Forest of float32 or float64 points, and their rows in the order of its leaves."""
    (count, axes), sizes, strip = x.shape, samples.sizes, loops.forests.strip_for(x.dtype)
    trees = (sizes > max(TREE_POINTS, TREE_POINTS_PER_AXIS * axes)).nonzero()[0].tolist()
    blocks = (sizes + (LANES - 1)) // LANES
    if trees:
        blocks[trees] += blocks[trees] // (LANES - 1) + MAX_DEPTH
    ends = blocks.cumsum()
    total = int(ends[-1])
    forest = Forest(
        low=ctx.empty((total, axes, LANES), x.dtype),
        high=ctx.empty((total if trees else 0, axes, LANES), x.dtype),
        rows=ctx.empty((total, LANES), np.int32),
        children=np.empty(total, np.int64),
        tops=ends - blocks,
        ends=ends,
        axes=axes,
    )
    # Whole vectors are read from it.
    order = np.arange(count + LANES, dtype=np.int32)

    def arrange(sample: int) -> None:
        first, size = int(samples.offsets[sample]), int(sizes[sample])
        room = size + LANES
        keys, sides = np.empty(3 * room, x.dtype), np.empty(2 * room, np.int32)
        loops.forests.arrange(x, axes, order, first, size, keys, sides, room, strip)

    if trees:
        run_jobs(ctx, min(thread_count(ctx, TREE_COST * count), len(trees)), arrange, zip(trees))
    run_range(ctx, loops.forests.fill_leaves.over_range(x, order, samples.offsets, forest), len(sizes), 2 * x.size)
    for sample in trees:
        loops.forests.add_boxes(forest, sample, strip)
    return forest, order
