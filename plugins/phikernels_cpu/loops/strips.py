"""Chooses how much of a row a loop keeps in registers, from the row's width and the processor."""

import functools
from typing import Any

import numpy as np

from phikernels_cpu.runtime.arrays import accumulator
from phikernels_cpu.simd import target
from phikernels_cpu.simd.kinds import Strip, element_type


def _strip(dtype: np.dtype[Any], width: int, vectors: int, rows: int) -> Strip:
    lanes = vectors * _vector_lanes(dtype)
    return Strip(element_type(accumulator(dtype)), lanes, rows, vectors == 3 or width % lanes != 0)


def _vector_lanes(dtype: np.dtype[Any]) -> int:
    return target.VECTOR_BYTES // accumulator(dtype).itemsize


def _vectors_in(dtype: np.dtype[Any], width: int) -> int:
    return max(-(-width // _vector_lanes(dtype)), 1)


@functools.lru_cache(maxsize=1024)
def for_rows(dtype: np.dtype[Any], width: int) -> Strip:
    """For a loop that reduces rows: one, two or four vectors, which keeps the variants to compile few."""
    # Integer division has no vector instruction, so a wide strip of integers would only be more code.
    needed = 1 if dtype.kind == "i" else _vectors_in(dtype, width)
    # Six vectors go as three pairs, since a half-empty strip would prefetch lines that nobody reads.
    return _strip(dtype, width, {1: 1, 2: 2, 6: 2}.get(needed, 4), 1)


def for_elements(dtype: np.dtype[Any], width: int) -> Strip:
    """For a loop that keeps nothing from one vector to the next."""
    return for_rows(dtype, 1 if width % _vector_lanes(dtype) else _vector_lanes(dtype))


@functools.lru_cache(maxsize=1024)
def for_products(dtype: np.dtype[Any], width: int) -> Strip:
    """For a matrix product: the tile that pads `width` least, and whose sums and factors fit in the registers."""
    needed, widest = _vectors_in(dtype, width), target.VECTOR_REGISTERS // 8
    # Three vectors are handled as four, under a mask.
    choices = [count for count in range(widest, min(needed, 2) - 1, -1) if count != 3 or target.HAS_MASK_REGISTERS]
    vectors = min(choices, key=lambda count: -needed % count)
    # More than eight rows would need more address registers than x86 has.
    return _strip(dtype, width, vectors, 6 if vectors == widest else 8)


def with_masks(strip: Strip) -> Strip:
    return strip if strip.masked else Strip(strip.dtype, strip.lanes, strip.rows, True)
