"""Keeps the precision of a long sum.

Adding a million terms one by one in float32 can be 1% off, because each term is rounded to the total's last digit. So
a loop adds `RUN` terms at a time into a subtotal, and starts the next subtotal from what the total lost by rounding:

    total = subtotal = filled(0, columns)
    for run in range(start, stop, RUN):
        for at in range(run, min(run + RUN, stop)):
            subtotal += ...
        total, subtotal = add_run(total, subtotal, columns)
"""

from typing import Any

from phikernels_cpu.simd.compiler import inlined
from phikernels_cpu.simd.vectors import filled, where

RUN = 1024


@inlined
def add_run(total: Any, subtotal: Any, columns: Any) -> tuple[Any, Any]:
    """Return the new total, and the part of `subtotal` that did not reach it."""
    result, zero = total + subtotal, filled(0, columns)
    lost = subtotal - (result - total)
    # Once the total is infinite, `lost` is infinite or NaN, and would turn the total into NaN.
    return result, where(lost - lost == zero, lost, zero)
