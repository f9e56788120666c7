"""Operations across the lanes of one vector: its extremes, and packing chosen lanes together."""

from typing import Any

from llvmlite import ir
from numba import types

from phikernels_cpu.simd import target
from phikernels_cpu.simd.conversions import I32
from phikernels_cpu.simd.vectors import address, call, instruction, piece_of


def _extreme(vector: Any, symbol: str) -> Any:
    def emit(context: Any, builder: Any, value: Any) -> Any:
        compare = builder.fcmp_ordered if isinstance(vector.dtype, types.Float) else builder.icmp_signed
        while (half := value.type.count // 2) > 0:
            left, right = piece_of(builder, value, 0, half), piece_of(builder, value, half, half)
            value = builder.select(compare(symbol, left, right), left, right)
        return builder.extract_element(value, I32(0))

    return vector.dtype, emit


@instruction
def least(vector: Any) -> Any:
    """Return the least lane of a vector that has no NaN."""
    return _extreme(vector, "<")


@instruction
def greatest(vector: Any) -> Any:
    """Return the greatest lane of a vector that has no NaN."""
    return _extreme(vector, ">")


@instruction
def first_lane(bits: Any) -> Any:
    """Return the position of the lowest bit that is set. There must be one."""
    return types.int64, lambda context, builder, value: builder.cttz(value, ir.IntType(1)(1))


@instruction
def pack(array: Any, at: Any, vector: Any, bits: Any) -> Any:
    """Write the lanes that `bits` chooses side by side, from `at` on. The rest of a vector's length is overwritten."""

    def by_register(context: Any, builder: Any, pointer: Any, index: Any, value: Any, chosen: Any) -> Any:
        # Packing straight into memory is many times slower on AMD's processors.
        lanes, element = 512 // vector.dtype.bitwidth, value.type.element
        name = f"llvm.x86.avx512.mask.compress.v{lanes}{element.intrinsic_name}"
        for start in range(0, vector.lanes, lanes):
            piece = piece_of(builder, value, start, lanes)
            flags = builder.trunc(builder.lshr(chosen, chosen.type(start)), ir.IntType(lanes))
            mask = builder.bitcast(flags, ir.VectorType(ir.IntType(1), lanes))
            packed = call(builder, name, piece.type, piece, piece, mask)
            builder.store(packed, address(builder, pointer, index, lanes, element), align=1)
            index = builder.add(index, builder.zext(builder.ctpop(flags), index.type))
        return context.get_dummy_value()

    def by_lane(context: Any, builder: Any, pointer: Any, index: Any, value: Any, chosen: Any) -> Any:
        for lane in range(vector.lanes):
            builder.store(builder.extract_element(value, I32(lane)), builder.gep(pointer, [index]))
            index = builder.add(index, builder.and_(builder.lshr(chosen, chosen.type(lane)), chosen.type(1)))
        return context.get_dummy_value()

    return types.none, by_register if target.HAS_MASK_REGISTERS else by_lane
