"""LLVM code that turns vectors of one element type into another."""

from typing import Any

from llvmlite import ir
from numba import types

from phikernels_cpu.simd import target
from phikernels_cpu.simd.kinds import BFLOAT16, FLOAT16

I16, I32, F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
FLOAT32_INFINITY = 0x7F80_0000


def convert(context: Any, builder: Any, value: Any, source: Any, wanted: Any) -> Any:
    """`value`, a vector of the Numba type `source`, as one of `wanted`. The half types go to and from float32."""
    if source == wanted:
        return value
    if source in (FLOAT16, BFLOAT16):
        return (_from_float16 if source == FLOAT16 else _from_bfloat16)(builder, value)
    if wanted in (FLOAT16, BFLOAT16):
        return (_to_float16 if wanted == FLOAT16 else _to_bfloat16)(builder, value)
    if isinstance(source, types.Integer) and isinstance(wanted, types.Float):
        return builder.sitofp(value, _of(context.get_value_type(wanted), value))
    widens = wanted.bitwidth > source.bitwidth
    if isinstance(source, types.Float):
        cast = builder.fpext if widens else builder.fptrunc
    else:
        cast = builder.sext if widens else builder.trunc
    return cast(value, _of(context.get_value_type(wanted), value))


def _of(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.type.count)


def _all(like: Any, number: float) -> Any:
    return ir.Constant(like.type, [number] * like.type.count)


def _from_bfloat16(builder: Any, bits: Any) -> Any:
    wide = builder.zext(bits, _of(I32, bits))
    return builder.bitcast(builder.shl(wide, _all(wide, 16)), _of(F32, bits))


def _to_bfloat16(builder: Any, value: Any) -> Any:
    """Round to nearest, ties to even. A NaN is replaced, since rounding its payload could make it an infinity."""
    bits = builder.bitcast(value, _of(I32, value))
    is_odd = builder.and_(builder.lshr(bits, _all(bits, 16)), _all(bits, 1))
    rounded = builder.lshr(builder.add(builder.add(bits, _all(bits, 0x7FFF)), is_odd), _all(bits, 16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _all(bits, 0x7FC0), rounded), _of(I16, value))


def _from_float16(builder: Any, bits: Any) -> Any:
    if target.CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, _of(ir.HalfType(), bits)), _of(F32, bits))
    # Moved into a float32's fields, the number is too small by the difference between the exponents' biases.
    wide = builder.sext(bits, _of(I32, bits))
    fields = builder.and_(builder.shl(wide, _all(wide, 13)), _all(wide, 0x8FFF_E000))
    shifted = builder.bitcast(fields, _of(F32, bits))
    finite = builder.fmul(shifted, _all(shifted, 2.0**112))
    is_finite = builder.icmp_unsigned("!=", builder.and_(wide, _all(wide, 0x7C00)), _all(wide, 0x7C00))
    special = builder.bitcast(builder.or_(fields, _all(wide, FLOAT32_INFINITY)), finite.type)
    return builder.select(is_finite, finite, special)


def _to_float16(builder: Any, value: Any) -> Any:
    if target.CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, _of(ir.HalfType(), value)), _of(I16, value))
    bits = builder.bitcast(value, _of(I32, value))
    size = builder.and_(bits, _all(bits, 0x7FFF_FFFF))
    # A normal number changes its exponent's bias, and drops 13 bits with ties to even.
    is_odd = builder.and_(builder.lshr(size, _all(bits, 13)), _all(bits, 1))
    normal = builder.lshr(builder.add(builder.sub(size, _all(bits, (112 << 23) - 0xFFF)), is_odd), _all(bits, 13))
    # Adding 0.5 lines a subnormal's last bit up with float32's, and lets the hardware round.
    aligned = builder.fadd(builder.bitcast(size, value.type), _all(value, 0.5))
    subnormal = builder.and_(builder.bitcast(aligned, bits.type), _all(bits, 0x7FF))
    result = subnormal
    for least, replacement in ((113 << 23, normal), (143 << 23, 0x7C00), (FLOAT32_INFINITY + 1, 0x7E00)):
        chosen = _all(bits, replacement) if isinstance(replacement, int) else replacement
        result = builder.select(builder.icmp_unsigned(">=", size, _all(bits, least)), chosen, result)
    sign = builder.and_(builder.lshr(bits, _all(bits, 16)), _all(bits, 0x8000))
    return builder.trunc(builder.or_(result, sign), _of(I16, value))
