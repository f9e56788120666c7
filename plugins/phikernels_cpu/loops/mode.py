"""Counts each lane's values in a hash table. The values arrive as their bit patterns, in signed integers."""

from typing import Any, NamedTuple

import numpy as np

from phikernels_cpu.loops.segments import LOOKAHEAD
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.vectors import prefetch_line

# 2**64 divided by the golden ratio: its multiples spread both counting numbers and floats evenly.
SPREAD = np.uint64(0x9E3779B97F4A7C15)
# A lane is counted again with another multiplier after this many collisions for each of its values.
COLLISIONS = 2


class Lanes(NamedTuple):
    """An array seen as `[outer, length, inner]`. `infinity` is its dtype's bit pattern for that, or 0 for integers."""

    bits: Array
    length: int
    inner: int
    magnitude_mask: int
    infinity: int


class Scratch(NamedTuple):
    """`keys` holds `batch` lanes, `pitch` apart and each after one spare entry. `slots` has `2**slot_bits` entries."""

    keys: Array
    batch: int
    pitch: int
    counts: Array
    slots: Array
    slot_bits: int


@inlined
def _key(lanes: Lanes, bits: int) -> int:
    """Return an integer that orders like the value. Both zeros give 0, and a NaN gives more than `infinity`."""
    magnitude = bits & lanes.magnitude_mask
    signed = -magnitude if (bits < 0) & (magnitude <= lanes.infinity) else magnitude
    return signed if lanes.infinity else bits


@inlined
def _best_position(scratch: Scratch, base: int, length: int, greatest: int) -> int:
    """Find where the least of the keys with the highest count reaches it, or 0 if no key was counted.

    These three passes are vectorised, which makes them quicker than keeping track while counting.
    """
    keys, counts = scratch.keys, scratch.counts
    # Read back from the spare entry, it has the keys' own width.
    keys[base] = greatest
    best_count, best_key, best = counts[0], keys[base], 0
    for at in range(length):
        best_count = max(best_count, counts[1 + at])
    for at in range(length):
        key, loser = keys[base + 1 + at], keys[base]
        best_key = min(best_key, key if counts[1 + at] == best_count else loser)
    for at in range(length):
        best = max(best, at * ((keys[base + 1 + at] == best_key) & (counts[1 + at] == best_count)))
    return best


@inlined
def _most_frequent(scratch: Scratch, base: int, length: int, greatest: int, spread: Any, budget: int) -> int:
    """Find the last position, from 0, of the mode of the keys up to `greatest` in the lane that follows `base`.

    Return -1 instead after `budget` collisions. Every multiplier `spread` sends some evenly spaced integers to
    neighbouring slots, and counting those would take quadratic time.
    """
    keys, counts, slots = scratch.keys, scratch.counts, scratch.slots
    size, shift = 1 << scratch.slot_bits, np.uint64(64 - scratch.slot_bits)
    for at in range(size):
        slots[at] = 0
    counts[0] = 0
    for position in range(1, length + 1):
        key = keys[base + position]
        if key > greatest:
            counts[position] = 0
            continue
        # A slot holds its key's latest position. An empty one holds 0, the spare entry, which is made to match
        # so that one test ends the search either way.
        keys[base] = key
        slot = np.int64(np.uint64(key) * spread >> shift)
        while keys[base + slots[slot]] != key:
            slot = (slot + 1) & (size - 1)
            budget -= 1
            if budget < 0:
                return -1
        counts[position], slots[slot] = counts[slots[slot]] + 1, position
    return _best_position(scratch, base, length, greatest)


@Loop
def find_modes(lanes: Lanes, scratch: Scratch, values: Array, indices: Array, first: int, last: int) -> None:
    bits, length, inner, keys = lanes.bits, lanes.length, lanes.inner, scratch.keys
    greatest = lanes.infinity if lanes.infinity else lanes.magnitude_mask
    lane, spread = first, SPREAD
    while lane < last:
        # Lanes that lie side by side are read together, so that each cache line is fetched once.
        outer, column = divmod(lane, inner)
        start, batch = outer * length * inner + column, min(scratch.batch, inner - column, last - lane)
        if inner == 1:
            for position in range(length):
                keys[1 + position] = _key(lanes, bits[start + position])
        else:
            for position in range(length):
                # The processor's own prefetcher does not follow a stride of a page or more.
                prefetch_line(bits, start + (position + LOOKAHEAD) * inner)
                prefetch_line(bits, start + (position + LOOKAHEAD) * inner + batch - 1)
                for each in range(batch):
                    keys[each * scratch.pitch + 1 + position] = bits[start + position * inner + each]
            # In a pass of its own, this is vectorised.
            for at in range(batch * scratch.pitch):
                keys[at] = _key(lanes, keys[at])
        for each in range(batch):
            budget = COLLISIONS * length
            while True:
                index = _most_frequent(scratch, each * scratch.pitch, length, greatest, spread, budget)
                if index >= 0:
                    break
                # The result does not depend on the multiplier. The budget grows, so that the search always ends.
                spread, budget = (spread ^ spread >> np.uint64(29)) * SPREAD | np.uint64(1), 2 * budget
            indices[lane + each], values[lane + each] = index, bits[start + index * inner + each]
        lane += batch


@Loop
def place_gradients(
    out_grad: Array, indices: Array, x_grad: Array, length: int, inner: int, first: int, last: int
) -> None:
    for lane in range(first, last):
        outer, column = divmod(lane, inner)
        x_grad[(outer * length + indices[lane]) * inner + column] = out_grad[lane]
