"""Intel's matrix unit (AMX), which multiplies blocks of bfloat16 and adds the products in float32.

It has eight registers of 16 rows by 64 bytes. Here four hold a square of sums, and two hold each factor.
"""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from phikernels_cpu.simd.vectors import call, instruction

I8, I64 = ir.IntType(8), ir.IntType(64)
# A square has this many rows and columns, and one step multiplies this many channels.
SIDE = 32
HALF = SIDE // 2
QUARTERS = list(itertools.product((0, 1), repeat=2))
LEFT, RIGHT = 4, 6
# Palette 1; then each register's bytes in a row, and each register's rows.
CONFIGURATION = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[HALF] * 8, *[0] * 8])


def _run(builder: Any, name: str, *arguments: Any) -> None:
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *(I8(each) if type(each) is int else each for each in arguments))


def _bytes_at(builder: Any, pointer: Any, *offsets: Any) -> Any:
    for offset in offsets:
        pointer = builder.gep(pointer, [offset])
    return builder.bitcast(pointer, cgutils.voidptr_t)


@instruction
def claim_matrix_unit() -> Any:
    def emit(context: Any, builder: Any) -> Any:
        constant = context.insert_const_bytes(builder.module, CONFIGURATION)
        _run(builder, "ldtilecfg", _bytes_at(builder, constant))
        return context.get_dummy_value()

    return types.none, emit


@instruction
def release_matrix_unit() -> Any:
    """Spare the operating system from saving the registers whenever it switches threads."""

    def emit(context: Any, builder: Any) -> Any:
        _run(builder, "tilerelease")
        return context.get_dummy_value()

    return types.none, emit


@instruction
def add_product(left: Any, left_at: Any, left_width: Any, right: Any, right_at: Any) -> Any:
    """Add to the square the product of `SIDE` channels.

    `left` has rows of bfloat16. `right` is `[SIDE / 2, SIDE]`, and each of its elements holds two channels.
    """

    def emit(context: Any, builder: Any, rows: Any, rows_at: Any, width: Any, panel: Any, panel_at: Any) -> Any:
        for half in (0, 1):
            start = _bytes_at(builder, rows, rows_at, builder.mul(width, I64(half * HALF)))
            _run(builder, "tileloadd64", LEFT + half, start, builder.mul(width, I64(2)))
            start = _bytes_at(builder, panel, panel_at, I64(half * HALF))
            _run(builder, "tileloadd64", RIGHT + half, start, I64(4 * SIDE))
        for register, (row, column) in enumerate(QUARTERS):
            _run(builder, "tdpbf16ps", register, LEFT + row, RIGHT + column)
        return context.get_dummy_value()

    return types.none, emit


@instruction
def take_square(array: Any, at: Any, width: Any) -> Any:
    """Move the square to rows of float32, and leave it zero."""

    def emit(context: Any, builder: Any, pointer: Any, index: Any, stride: Any) -> Any:
        for register, (row, column) in enumerate(QUARTERS):
            start = _bytes_at(builder, pointer, index, builder.mul(stride, I64(row * HALF)), I64(column * HALF))
            _run(builder, "tilestored64", register, start, builder.mul(stride, I64(4)))
            _run(builder, "tilezero", register)
        return context.get_dummy_value()

    return types.none, emit
