"""The heart of a matrix product: a tile of sums that stays in registers while outer products are added to it.

A tile's rows are scattered in memory, so each is named by an offset. Where fewer rows remain than a tile has, the
last is repeated: it is computed twice, to the same value, and there is no separate code for the remainder.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from phikernels_cpu.simd import target
from phikernels_cpu.simd.conversions import I32
from phikernels_cpu.simd.kinds import BFLOAT16, Tile, Vector
from phikernels_cpu.simd.vectors import address, broadcast, call, fetch_lines, instruction, piece_of

I64 = ir.IntType(64)


def _positions(builder: Any, rows: int, first: Any, stop: Any) -> list[Any]:
    last = builder.sub(stop, I64(1))
    wanted = [builder.add(first, I64(row)) for row in range(rows)]
    return [builder.select(builder.icmp_signed("<", position, last), position, last) for position in wanted]


@instruction
def rows_of(strip: Any) -> Any:
    return types.int64, lambda context, builder, _: I64(strip.rows)


@instruction
def row_offsets(strip: Any, first: Any, stop: Any, stride: Any) -> Any:
    """Where the rows from `first` on start."""

    def emit(context: Any, builder: Any, _: Any, start: Any, end: Any, step: Any) -> Any:
        return cgutils.pack_array(builder, [builder.mul(p, step) for p in _positions(builder, strip.rows, start, end)])

    return types.UniTuple(types.int64, strip.rows), emit


@instruction
def listed_offsets(strip: Any, listed: Any, first: Any) -> Any:
    """The offsets `listed[first]`, `listed[first + 1]`, ..., one for each row of a tile."""

    def emit(context: Any, builder: Any, _: Any, pointer: Any, start: Any) -> Any:
        places = (builder.gep(pointer, [builder.add(start, I64(row))]) for row in range(strip.rows))
        return cgutils.pack_array(builder, list(map(builder.load, places)))

    return types.UniTuple(types.int64, strip.rows), emit


@instruction
def prefetch_rows(array: Any, offsets: Any, at: Any) -> Any:
    """Ask for the cache line at `offsets[r] + at`, for each row `r`."""

    def emit(context: Any, builder: Any, pointer: Any, starts: Any, index: Any) -> Any:
        for start in cgutils.unpack_tuple(builder, starts):
            fetch_lines(builder, builder.gep(pointer, [builder.add(start, index)]), [0])
        return context.get_dummy_value()

    return types.none, emit


@instruction
def zero_tile(strip: Any) -> Any:
    lanes = 8 * target.VECTOR_BYTES // strip.dtype.bitwidth
    tile = Tile(Vector(strip.dtype, lanes), strip.lanes // lanes, strip.rows)
    return tile, lambda context, builder, _: context.get_value_type(tile)(None)


@instruction
def terms_at_once(array: Any) -> Any:
    """How many elements of each row one `add_outer` takes from this array."""
    return types.int64, lambda context, builder, _: I64(2 if array.dtype == BFLOAT16 else 1)


def _add_twos(builder: Any, left: Any, right: Any, sums: Any) -> Any:
    # llvmlite has no bfloat16 type. LLVM also accepts this older signature, with integers.
    bits = [builder.bitcast(each, ir.VectorType(I32, sums.type.count)) for each in (left, right)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *bits)


@instruction
def add_outer(tile: Any, array: Any, offsets: Any, at: Any, vector: Any) -> Any:
    """`tile[r] + array[offsets[r] + at] * vector`, for each row `r`, rounded once where the processor can.

    If `array` is bfloat16, each lane of `vector` holds two factors, for the elements `at` and `at + 1`.
    """
    lanes = tile.vector.lanes
    name = f"llvm.fmuladd.v{lanes}f{tile.vector.dtype.bitwidth}"

    def add(builder: Any, *terms: Any) -> Any:
        return _add_twos(builder, *terms) if array.dtype == BFLOAT16 else call(builder, name, terms[0].type, *terms)

    def emit(context: Any, builder: Any, sums: Any, pointer: Any, starts: Any, index: Any, factors: Any) -> Any:
        pieces = [piece_of(builder, factors, piece * lanes, lanes) for piece in range(tile.pieces)]
        for row, start in enumerate(cgutils.unpack_tuple(builder, starts)):
            place = builder.gep(builder.gep(pointer, [start]), [index])
            term = builder.load(builder.bitcast(place, factors.type.element.as_pointer()), align=1)
            scalar = broadcast(builder, term, lanes)
            for slot, piece in enumerate(pieces, row * tile.pieces):
                added = add(builder, scalar, piece, builder.extract_value(sums, slot))
                sums = builder.insert_value(sums, added, slot)
        return sums

    return tile, emit


@instruction
def accumulate(array: Any, offsets: Any, at: Any, tile: Any) -> Any:
    """Add each whole row of a tile to the elements from `array[offsets[r] + at]` on."""
    lanes = tile.vector.lanes

    def emit(context: Any, builder: Any, pointer: Any, starts: Any, index: Any, sums: Any) -> Any:
        element = context.get_value_type(array.dtype)
        places = [
            address(builder, builder.gep(pointer, [builder.add(start, index)]), I64(piece * lanes), lanes, element)
            for start in cgutils.unpack_tuple(builder, starts)
            for piece in range(tile.pieces)
        ]
        # Every load comes before every store, so that a repeated row is added only once.
        totals = [builder.fadd(builder.load(p, align=1), builder.extract_value(sums, r)) for r, p in enumerate(places)]
        for place, value in zip(places, totals, strict=True):
            builder.store(value, place, align=1)
        return context.get_dummy_value()

    return types.none, emit
