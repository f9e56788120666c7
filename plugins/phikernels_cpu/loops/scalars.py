"""Adds up rows that hold one number each."""

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop


@Loop
def add_by_id(x: Array, ids: Array, rows: int, totals: Array, counts: Array) -> None:
    for row in range(rows):
        totals[ids[row]] += x[row]
        counts[ids[row]] += 1
