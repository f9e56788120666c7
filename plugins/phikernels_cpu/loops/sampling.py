"""Picks farthest points from a Forest, and finds the cells of a grid."""

import math
from typing import Any

from phikernels_cpu.loops.forests import squared_distances
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.forests import LANES, NO_ROW, Forest
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.lanes import first_lane, greatest, least
from phikernels_cpu.simd.vectors import bits_of, filled, filled_indices, leading, load, load_indices, store, where

# These stand for distances. A point that was picked loses to all others, and an unused entry even to that.
PICKED, UNUSED = -1, -2


@inlined
def _winner(gaps: Any, rows: Any, lanes: Any) -> tuple[Any, Any]:
    widest = greatest(gaps)
    return widest, least(where(gaps == filled(widest, lanes), rows, filled_indices(NO_ROW, lanes)))


@Loop
def pick_farthest(
    x: Array,
    forest: Forest,
    gaps: Array,
    starts: Array,
    offsets: Array,
    picks: Array,
    parents: Array,
    pending: Array,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """`gaps` starts infinite, and keeps each point's squared distance to the nearest pick.

    A box keeps the widest gap in it, and `forest.rows` is overwritten with the row that has it. A new pick visits only
    the boxes that are nearer than that, so later picks cost less and less.
    """
    lanes = leading(strip, LANES)
    for sample in range(first, last):
        pick = starts[sample]
        for at in range(offsets[sample], offsets[sample + 1]):
            picks[at], picked = pick, filled_indices(pick, lanes)
            best, best_rows = filled(-math.inf, lanes), picked
            for top in range(forest.tops[sample], forest.ends[sample]):
                block, depth = top, 0
                while True:
                    new, old = squared_distances(forest, block, x, pick, lanes), load(gaps, block * LANES, lanes)
                    is_pick = load_indices(forest.rows, block * LANES, lanes) == picked
                    bits = bits_of(new < old) | bits_of(is_pick)
                    if forest.children[block] < 0:
                        new, bits = where(is_pick, filled(PICKED, lanes), where(new < old, new, old)), 0
                        store(gaps, block * LANES, new, lanes)
                    while depth and not bits:
                        own, rows = load(gaps, block * LANES, lanes), load_indices(forest.rows, block * LANES, lanes)
                        depth -= 1
                        entry = parents[depth] * LANES + block - forest.children[parents[depth]]
                        gaps[entry], forest.rows[entry] = _winner(own, rows, lanes)
                        block, bits = parents[depth], pending[depth]
                    if not bits:
                        break
                    parents[depth], pending[depth] = block, bits & bits - 1
                    block, depth = forest.children[block] + first_lane(bits), depth + 1
                own, rows = load(gaps, top * LANES, lanes), load_indices(forest.rows, top * LANES, lanes)
                best, best_rows = where(own > best, own, best), where(own > best, rows, best_rows)
            pick = _winner(best, best_rows, lanes)[1]


@Loop
def number_cells(x: Array, axes: int, size: Array, start: Array, end: Array, out: Array, first: int, last: int) -> None:
    step = 1
    for axis in range(axes):
        for row in range(first, last):
            cell = int((x[row * axes + axis] - start[axis]) / size[axis])
            out[row] = cell * step + (out[row] if axis else 0)
        step *= int((end[axis] - start[axis]) / size[axis]) + 1
