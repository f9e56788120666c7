"""Loads, stores and arithmetic on vectors, for use inside compiled loops.

A masked-off lane is neither read nor written, so no access strays past a row's end. It loads as zero.

Each operator rounds its own result. If LLVM were allowed to fuse a product with a sum, it would do so in some loops
and not in others, and two loops that must give the same bits would differ.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from phikernels_cpu.simd import target
from phikernels_cpu.simd.conversions import I32, convert
from phikernels_cpu.simd.kinds import Half, Mask, Vector


def instruction(define: Callable[..., Any]) -> Any:
    """An intrinsic, from a function of its argument types that returns the result's type and the code to emit.

    That code is a function of Numba's context, the LLVM builder and the argument values.
    """

    def typed(typing_context: Any, arguments: Any) -> Any:
        result, emit = define(*arguments)
        return result(arguments), lambda context, builder, _, values: emit(context, builder, *_unpack(builder, values))

    def packed(typing_context: Any, *arguments: Any) -> Any:
        return typed(typing_context, types.StarArgTuple.from_types([types.unliteral(kind) for kind in arguments]))

    packed.__name__, packed.__module__ = define.__name__, define.__module__
    return intrinsic(packed)


def _unpack(builder: Any, values: Any) -> Any:
    return cgutils.unpack_tuple(builder, values[0])


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(I32, lanes)(None))


def piece_of(builder: Any, vector: Any, start: int, lanes: int) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, lanes)(list(range(start, start + lanes))))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def address(builder: Any, pointer: Any, at: Any, lanes: int, element: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [at]), ir.VectorType(element, lanes).as_pointer())


def _masked_load(context: Any, builder: Any, dtype: Any, pointer: Any, at: Any, mask: Any) -> Any:
    element, lanes = context.get_value_type(dtype), mask.type.count
    kind, name = ir.VectorType(element, lanes), f"llvm.masked.load.v{lanes}{element.intrinsic_name}.p0"
    return call(builder, name, kind, address(builder, pointer, at, lanes, element), I32(1), mask, kind(None))


@instruction
def lanes_of(strip: Any) -> Any:
    return types.int64, lambda context, builder, _: ir.IntType(64)(strip.lanes)


@instruction
def leading(strip: Any, count: Any) -> Any:
    """The first `count` columns of a strip, or all of them if it has no more."""
    # LLVM takes a vector apart, lane by lane, unless its length is a power of two.
    lanes = 1 << (strip.lanes - 1).bit_length()

    def emit(context: Any, builder: Any, _: Any, wanted: Any) -> Any:
        if not strip.masked:
            return ir.VectorType(ir.IntType(1), lanes)([1] * lanes)
        limit = wanted.type(strip.lanes)
        taken = builder.trunc(builder.select(builder.icmp_signed("<", wanted, limit), wanted, limit), I32)
        if target.HAS_MASK_REGISTERS:
            # LLVM would repeat a comparison wherever its result is used, but it keeps these bits in a register.
            one = ir.IntType(128)(1)
            bits = builder.sub(builder.shl(one, builder.zext(taken, one.type)), one)
            return builder.bitcast(builder.trunc(bits, ir.IntType(lanes)), ir.VectorType(ir.IntType(1), lanes))
        positions = ir.VectorType(I32, lanes)(list(range(lanes)))
        return builder.icmp_signed("<", positions, broadcast(builder, taken, lanes))

    return Mask(strip.dtype, lanes), emit


@instruction
def first_column(strip: Any) -> Any:
    """Select one column, even of a strip that has no masks."""
    flags = [1] + [0] * (strip.lanes - 1)
    return Mask(strip.dtype, strip.lanes), lambda *_: ir.VectorType(ir.IntType(1), strip.lanes)(flags)


@instruction
def load(array: Any, at: Any, columns: Any) -> Any:
    """The elements from `at` on, widened to the dtype of `columns`."""

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        return convert(
            context, builder, _masked_load(context, builder, array.dtype, *values), array.dtype, columns.dtype
        )

    return Vector(columns.dtype, columns.lanes), emit


@instruction
def load_spaced(array: Any, at: Any, step: Any, columns: Any) -> Any:
    """Like `load`, for elements that are `step` apart and need no widening."""

    def emit(context: Any, builder: Any, pointer: Any, index: Any, gap: Any, mask: Any) -> Any:
        element, lanes = context.get_value_type(array.dtype), columns.lanes
        gap = builder.mul(gap, gap.type(context.get_abi_sizeof(element)))
        offsets = builder.mul(broadcast(builder, gap, lanes), ir.VectorType(gap.type, lanes)(list(range(lanes))))
        start = broadcast(builder, builder.ptrtoint(builder.gep(pointer, [index]), gap.type), lanes)
        places = builder.inttoptr(builder.add(start, offsets), ir.VectorType(pointer.type, lanes))
        kind, name = ir.VectorType(element, lanes), f"llvm.masked.gather.v{lanes}{element.intrinsic_name}.v{lanes}p0"
        return call(builder, name, kind, places, I32(1), mask, kind(None))

    return Vector(array.dtype, columns.lanes), emit


@instruction
def load_indices(array: Any, at: Any, columns: Any) -> Any:
    """Like `load`, for indices or bit patterns, which keep their own type."""
    return Vector(array.dtype, columns.lanes), lambda context, b, *values: _masked_load(
        context, b, array.dtype, *values
    )


@instruction
def load_repeated(array: Any, at: Any, columns: Any) -> Any:
    """The one element at `at`, in every lane."""

    def emit(context: Any, builder: Any, pointer: Any, index: Any, _: Any) -> Any:
        repeated = broadcast(builder, builder.load(builder.gep(pointer, [index])), columns.lanes)
        return convert(context, builder, repeated, array.dtype, columns.dtype)

    return Vector(columns.dtype, columns.lanes), emit


def _opaque(builder: Any, value: Any, vector: Any) -> Any:
    """Hide where a value came from. LLVM turns a store of `where(mask, new, old)` into a masked store of `new`.

    With AVX2 on AMD's processors, that takes several times as long as the plain store.
    """
    bits = vector.dtype.bitwidth
    # AVX2 has no masked store of narrower elements.
    if target.VECTOR_BYTES != 32 or bits < 32:
        return value
    floats = builder.bitcast(value, ir.VectorType(ir.FloatType() if bits == 32 else ir.DoubleType(), vector.lanes))
    return builder.bitcast(
        call(builder, f"llvm.arithmetic.fence.v{vector.lanes}f{bits}", floats.type, floats), value.type
    )


@instruction
def store(array: Any, at: Any, vector: Any, columns: Any) -> Any:
    """Write from `at` on, rounding to the array's dtype."""

    def emit(context: Any, builder: Any, pointer: Any, index: Any, value: Any, mask: Any) -> Any:
        stored = convert(context, builder, _opaque(builder, value, vector), vector.dtype, array.dtype)
        element = stored.type.element
        name = f"llvm.masked.store.v{vector.lanes}{element.intrinsic_name}.p0"
        call(
            builder, name, ir.VoidType(), stored, address(builder, pointer, index, vector.lanes, element), I32(1), mask
        )
        return context.get_dummy_value()

    return types.none, emit


def fetch_lines(builder: Any, start: Any, byte_offsets: list[int]) -> None:
    for offset in byte_offsets:
        line = builder.gep(builder.bitcast(start, cgutils.voidptr_t), [I32(offset)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


@instruction
def prefetch(array: Any, at: Any, columns: Any) -> Any:
    """Ask for the cache lines that `load` would read. An address outside the array is harmless."""

    def emit(context: Any, builder: Any, pointer: Any, index: Any, _: Any) -> Any:
        size = columns.lanes * context.get_abi_sizeof(context.get_value_type(array.dtype))
        # The last byte too, because a row that does not start a line ends on one more.
        fetch_lines(builder, builder.gep(pointer, [index]), [*range(0, size, 64), size - 1])
        return context.get_dummy_value()

    return types.none, emit


@instruction
def prefetch_line(array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, pointer: Any, index: Any) -> Any:
        fetch_lines(builder, builder.gep(pointer, [index]), [0])
        return context.get_dummy_value()

    return types.none, emit


def _filled(dtype: Any, number: Any, lanes: int) -> Any:
    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        return broadcast(builder, context.cast(builder, value, number, dtype), lanes)

    return Vector(dtype, lanes), emit


@instruction
def filled(number: Any, columns: Any) -> Any:
    """`number` in every lane, in the dtype of `columns`."""
    return _filled(columns.dtype, number, columns.lanes)


@instruction
def filled_indices(number: Any, columns: Any) -> Any:
    return _filled(types.int32, number, columns.lanes)


@instruction
def as_stored(vector: Any, array: Any) -> Any:
    """`vector` with the rounding that a store to `array` would give it."""

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        if not isinstance(array.dtype, Half):
            return value
        stored = convert(context, builder, value, vector.dtype, array.dtype)
        return convert(context, builder, stored, array.dtype, vector.dtype)

    return vector, emit


@instruction
def converted(vector: Any, like: Any) -> Any:
    """`vector` in the dtype of another vector, or of a mask."""
    return Vector(like.dtype, vector.lanes), lambda context, builder, value, _: convert(
        context, builder, value, vector.dtype, like.dtype
    )


@instruction
def incremented(vector: Any, mask: Any) -> Any:
    """A vector of integers, plus 1 in the lanes of `mask`. It may wrap round."""
    return vector, lambda context, builder, value, flags: builder.add(value, builder.zext(flags, value.type))


@instruction
def where(mask: Any, chosen: Any, otherwise: Any) -> Any:
    return chosen, lambda context, builder, *values: builder.select(*values)


@instruction
def total(vector: Any) -> Any:
    """The sum of the lanes, in each of them, added by halves."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) > 0:
            value = builder.fadd(piece_of(builder, value, 0, half), piece_of(builder, value, half, half))
        return broadcast(builder, builder.extract_element(value, I32(0)), vector.lanes)

    return vector, emit


def _operator(function: Any, kind: type, emit: Callable[..., Any], gives_mask: bool = False) -> None:
    @type_callable(function)
    def typing(context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            if isinstance(left, Vector | Mask) and isinstance(left, kind) and left == right:
                return Mask(left.dtype, left.lanes) if gives_mask else left
            return None

        return result

    @lower_builtin(function, kind, kind)
    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, isinstance(signature.args[0].dtype, types.Float), *values)


def _arithmetic(on_floats: str, on_integers: str) -> Callable[..., Any]:
    def emit(builder: Any, is_float: bool, *values: Any) -> Any:
        return getattr(builder, on_floats if is_float else on_integers)(*values)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, is_float: bool, *values: Any) -> Any:
        # As in Python, a NaN makes every comparison false but `!=`.
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return (on_floats if is_float else builder.icmp_signed)(symbol, *values)

    return emit


for _function in (operator.add, operator.iadd):
    _operator(_function, Vector, _arithmetic("fadd", "add"))
_operator(operator.sub, Vector, _arithmetic("fsub", "sub"))
_operator(operator.mul, Vector, _arithmetic("fmul", "mul"))
# Integers truncate toward zero.
_operator(operator.truediv, Vector, _arithmetic("fdiv", "sdiv"))
for _function, _symbol in ((operator.eq, "=="), (operator.ne, "!="), (operator.lt, "<"), (operator.gt, ">")):
    _operator(_function, Vector, _comparison(_symbol), gives_mask=True)
_operator(operator.and_, Mask, lambda builder, _, *values: builder.and_(*values))
_operator(operator.or_, Mask, lambda builder, _, *values: builder.or_(*values))


@instruction
def bits_of(mask: Any) -> Any:
    """Pack a mask into an int64, with the first lane in the lowest bit."""

    def emit(context: Any, builder: Any, flags: Any) -> Any:
        return builder.zext(builder.bitcast(flags, ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64, emit


@instruction
def mask_of(bits: Any, columns: Any) -> Any:
    """Unpack what `bits_of` packed."""

    def emit(context: Any, builder: Any, packed: Any, like: Any) -> Any:
        return builder.bitcast(builder.trunc(packed, ir.IntType(columns.lanes)), like.type)

    return columns, emit


def _packed(builder: Any, pointer: Any, index: Any, strip: Any) -> Any:
    return builder.gep(builder.bitcast(pointer, ir.IntType(8 * strip.mask_bytes).as_pointer()), [index])


@instruction
def load_bits(array: Any, at: Any, strip: Any) -> Any:
    """Read one of the packed masks in an array of bytes. Each takes `strip.mask_bytes`.

    An array of wider integers would have a dtype that follows the strip, which `compile_other_widths` cannot know.
    """

    def emit(context: Any, builder: Any, pointer: Any, index: Any, _: Any) -> Any:
        return builder.zext(builder.load(_packed(builder, pointer, index, strip), align=1), ir.IntType(64))

    return types.int64, emit


@instruction
def store_bits(array: Any, at: Any, bits: Any, strip: Any) -> Any:
    def emit(context: Any, builder: Any, pointer: Any, index: Any, packed: Any, _: Any) -> Any:
        place = _packed(builder, pointer, index, strip)
        builder.store(builder.trunc(packed, place.type.pointee), place, align=1)
        return context.get_dummy_value()

    return types.none, emit
