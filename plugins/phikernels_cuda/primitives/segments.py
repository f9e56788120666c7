"""Launches the segment reduction of segments.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from phikernels_cuda import runtime
from phikernels_cuda.runtime import Array, Readback
from phikernels_cuda.runtime.programs import Launch, Program, constant

TILE_BITS = constant("primitives/segments.cuh", "TILE_BITS")
LONGEST_WALK = constant("primitives/segments.cuh", "LONGEST_WALK")


class Segments(NamedTuple):
    """Segment `i` is the rows `offsets[i]:offsets[i + 1]`, out of `rows`."""

    offsets: Array
    rows: int
    # A bound that the host knows without asking the device.
    longest: int
    # The longest length that is above LONGEST_WALK, or 0. It replaces the bound once it has reached the host.
    measure: Readback | None = None

    @property
    def size(self) -> int:
        return int(self.offsets.size) - 1


class Level(NamedTuple):
    """What one launch of a reduction reads and makes, which kernels receive as `Segments`."""

    offsets: Array
    count: int  # type: ignore[assignment]
    rows: int
    width: int
    tiles: Array | None
    levels: int
    makes_tiles: bool


class Reducer(NamedTuple):
    """The instance of a program in which a thread takes `pack` of the `width` columns."""

    launch: Launch
    width: int
    pack: int = 1

    def reduce(self, name: str, segments: Segments, partial_bytes: int, *arguments: Any) -> None:
        """Run a kernel that calls `reduce_segments`. `partial_bytes` is the size of its Partial."""
        tile_counts: list[int] = []
        arrived = segments.measure.peek() if segments.measure else None
        longest = segments.longest if arrived is None else int(arrived[0])
        while longest >> TILE_BITS * len(tile_counts) > LONGEST_WALK:
            tile_counts.append(segments.rows >> TILE_BITS * (len(tile_counts) + 1))
        tiles = runtime.empty(sum(tile_counts) * self.width * partial_bytes, np.uint8) if tile_counts else None
        for levels, tasks in enumerate([*tile_counts, segments.size]):
            makes_tiles = levels < len(tile_counts)
            level = Level(segments.offsets, segments.size, segments.rows, self.width, tiles, levels, makes_tiles)
            self.launch(name, tasks * self.width // self.pack, level, *arguments)


def reducer_for(
    program: Program, dtype: np.dtype[Any], width: int, run: int, *arrays: Array | None, constants: Sequence[int] = ()
) -> Reducer:
    """Choose the widest instance that suits `arrays`. No thread's columns may straddle a multiple of `run`.

    `constants` are the program's own, which follow WIDE.
    """
    pack = 16 // dtype.itemsize
    is_wide = run % pack == 0 and all(array is None or runtime.address(array) % 16 == 0 for array in arrays)
    return Reducer(program(dtype, is_wide, *constants), width, pack if is_wide else 1)
