"""Finds a rulebook's pairs, for a few taps of one line at a time.

A hit is as likely as a miss, so the searches write every candidate and advance only past the hits, with no branch.
Each list therefore has room for one entry more than it can keep.
"""

from typing import NamedTuple

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop, inlined

# The sorted cells end with this many that are greater than any real one.
SENTINELS = 4


@Loop
def match_neighbours(
    cells: Array,
    ahead: int,
    shift: int,
    gap: int,
    taps: int,
    inputs: Array,
    outputs: Array,
    ends: Array,
    first: int,
    last: int,
) -> None:
    """Pair each site with the one `shift + t * gap` cells on, for each tap `t`, by merging the cells with themselves.

    The merge starts at the site `ahead`. `ends[t]` is where the tap's list starts in `inputs` and `outputs`, and then
    where it stops.
    """
    for site in range(first, last):
        wanted = cells[site] + shift
        ahead += (cells[ahead] < wanted) + (cells[ahead + 1] < wanted) + (cells[ahead + 2] < wanted)
        while cells[ahead] < wanted:
            ahead += 1
        other = ahead
        for tap in range(taps):
            while cells[other] < wanted:
                other += 1
            end, hit = ends[tap], cells[other] == wanted
            inputs[end], outputs[end], ends[tap] = other, site, end + hit
            other += hit
            wanted += gap


class Axis(NamedTuple):
    """Each site's padded coordinate, divided by the stride, and the same for each tap's reach.

    A tap takes a site to an output if their remainders are equal, and the difference of the quotients is in the grid.
    """

    quotients: Array
    remainders: Array
    tap_quotients: Array
    tap_remainders: Array
    out_extent: int


@inlined
def _lands(axis: Axis, site: int, tap_quotient: int, tap_remainder: int) -> bool:
    output = axis.quotients[site] - tap_quotient
    lands: bool = (axis.remainders[site] == tap_remainder) & (output >= 0) & (output < axis.out_extent)
    return lands


@Loop
def select_inputs(
    z: Axis,
    y: Axis,
    x: Axis,
    start: tuple[int, ...],
    taps: int,
    on_line: Array,
    inputs: Array,
    ends: Array,
    first: int,
    last: int,
) -> None:
    """List the sites that each tap from `start` on takes to an output. `ends` is as for `match_neighbours`."""
    kz, ky, kx = start
    z_tap, y_tap = (z.tap_quotients[kz], z.tap_remainders[kz]), (y.tap_quotients[ky], y.tap_remainders[ky])
    found = 0
    for site in range(first, last):
        on_line[found] = site
        found += _lands(z, site, *z_tap) & _lands(y, site, *y_tap)
    for tap in range(taps):
        end, x_tap = ends[tap], (x.tap_quotients[kx + tap], x.tap_remainders[kx + tap])
        for at in range(found):
            inputs[end] = on_line[at]
            end += _lands(x, on_line[at], *x_tap)
        ends[tap] = end


@Loop
def output_cells(
    origins: Array, tap_shifts: Array, starts: Array, inputs: Array, cells: Array, first: int, last: int
) -> None:
    for tap in range(first, last):
        shift = tap_shifts[tap]
        for pair in range(starts[tap], starts[tap + 1]):
            cells[pair] = origins[inputs[pair]] - shift
