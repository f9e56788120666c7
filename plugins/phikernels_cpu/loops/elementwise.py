"""Element by element, with any mix of floating dtypes."""

import enum

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import filled, lanes_of, leading, load, store, where


class Rule(enum.IntEnum):
    """The loop takes its plain value, so that one compiled variant serves them all."""

    COPY = enum.auto()
    RELU = enum.auto()
    RELU_GRAD = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()


@Loop
def combine(
    rule: int, x: Array, y: Array, y_rows: Array | None, out: Array, width: int, strip: Strip, first: int, last: int
) -> None:
    """`out = rule(x, y)`. Without `y_rows` the range counts elements; with it, row `r` meets `y[y_rows[r]]`."""
    for row in range(first, first + 1 if y_rows is None else last):
        start, count = (first, last - first) if y_rows is None else (row * width, width)
        y_start = start if y_rows is None else y_rows[row] * width
        for column in range(0, count, lanes_of(strip)):
            columns = leading(strip, count - column)
            a, b, zero = load(x, start + column, columns), load(y, y_start + column, columns), filled(0, columns)
            if rule == Rule.RELU:
                a = where(a < zero, zero, a)
            elif rule == Rule.RELU_GRAD:
                a = where(a > zero, b, zero)
            elif rule == Rule.ADD:
                a = a + b
            elif rule == Rule.SUBTRACT:
                a = a - b
            elif rule == Rule.MULTIPLY:
                a = a * b
            elif rule == Rule.DIVIDE:
                a = a / b
            store(out, start + column, a, columns)
