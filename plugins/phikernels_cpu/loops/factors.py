"""Multiplies the rows of each segment, and differentiates that product without dividing."""

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import filled, lanes_of, leading, load, store


@Loop
def multiply_segments(
    x: Array,
    direction: Array | None,
    out_grad: Array | None,
    out: Array | None,
    x_grad: Array | None,
    earlier: Array | None,
    earlier_slopes: Array | None,
    offsets: Array,
    rows: Array,
    width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Write each segment's product to `out`, and `out_grad` times the product of a row's others to `x_grad`.

    With `direction`, write the slopes of those two as `x` moves along it. The walk forward leaves the product of each
    row's earlier rows in `earlier`, and the walk back multiplies that by the product of its later rows.
    """
    for segment in range(first, last):
        start, stop = offsets[segment], offsets[segment + 1]
        for column in range(0, width, lanes_of(strip)):
            columns = leading(strip, width - column)
            product, slope = filled(1, columns), filled(0, columns)
            for member in range(start, stop):
                at, kept = rows[member] * width + column, member * width + column
                factor = load(x, at, columns)
                if earlier is not None:
                    store(earlier, kept, product, columns)
                if direction is not None:
                    store(earlier_slopes, kept, slope, columns)
                    slope = slope * factor + product * load(direction, at, columns)
                product = product * factor
            if out is not None:
                store(out, segment * width + column, product if direction is None else slope, columns)
            if out_grad is not None:
                product, slope = load(out_grad, segment * width + column, columns), filled(0, columns)
                for member in range(stop - 1, start - 1, -1):
                    at, kept = rows[member] * width + column, member * width + column
                    factor, before = load(x, at, columns), load(earlier, kept, columns)
                    grad = before * product
                    if direction is not None:
                        grad = before * slope + load(earlier_slopes, kept, columns) * product
                        slope = slope * factor + product * load(direction, at, columns)
                    store(x_grad, at, grad, columns)
                    product = product * factor
