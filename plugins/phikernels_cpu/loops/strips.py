"""Chooses how much of a row a loop keeps in registers, from the row's width and the processor."""

import functools
import random
from typing import Any

import numpy as np
from numba.np.numpy_support import as_dtype

from phikernels_cpu.runtime.arrays import accumulator
from phikernels_cpu.simd import target
from phikernels_cpu.simd.compiler import disk_cache, variants
from phikernels_cpu.simd.kinds import Strip, element_type


def _strip(purpose: str, dtype: np.dtype[Any], vectors: int, rows: int, width: int | None) -> Strip:
    """Make a strip that has masks unless `width` is a whole number of them."""
    lanes = vectors * _vector_lanes(dtype)
    return Strip(element_type(accumulator(dtype)), lanes, rows, width is None or width % lanes != 0, purpose)


def _vector_lanes(dtype: np.dtype[Any]) -> int:
    return target.VECTOR_BYTES // accumulator(dtype).itemsize


def _vectors_in(dtype: np.dtype[Any], width: int) -> int:
    return max(-(-width // _vector_lanes(dtype)), 1)


@functools.lru_cache(maxsize=1024)
def for_rows(dtype: np.dtype[Any], width: int) -> Strip:
    """Choose for a loop that reduces rows: one, two or four vectors, which keeps the variants to compile few."""
    # Integer division has no vector instruction, so a wide strip of integers would only be more code.
    needed = 1 if dtype.kind == "i" else _vectors_in(dtype, width)
    # Six vectors go as three pairs, since a half-empty strip would prefetch lines that nobody reads.
    vectors = {1: 1, 2: 2, 6: 2}.get(needed, 4)
    # One mask register for a whole row is free, and saves a variant.
    return _strip("rows", dtype, vectors, 1, None if needed == 1 and target.HAS_MASK_REGISTERS else width)


@functools.lru_cache(maxsize=1024)
def for_segments(dtype: np.dtype[Any], width: int) -> Strip:
    """Choose as `for_rows`, but take eight AVX2 vectors where they fit, so that a segment is read in fewer passes."""
    if target.VECTOR_BYTES == 32 and dtype.kind != "i" and width % (8 * _vector_lanes(dtype)) == 0:
        return _strip("segments", dtype, 8, 1, width)
    strip = for_rows(dtype, width)
    return Strip(strip.dtype, strip.lanes, strip.rows, strip.masked, "segments")


@functools.lru_cache(maxsize=1024)
def for_elements(dtype: np.dtype[Any], width: int) -> Strip:
    """Choose for a loop that keeps nothing from one vector to the next."""
    return _strip("elements", dtype, 1, 1, width)


@functools.lru_cache(maxsize=1024)
def for_one_pass(dtype: np.dtype[Any], width: int) -> Strip:
    """Choose as `for_elements`, but take four vectors where they need no masks, so that a row takes fewer branches."""
    return _strip(
        "one pass", dtype, 4 if dtype.kind != "i" and width % (4 * _vector_lanes(dtype)) == 0 else 1, 1, width
    )


@functools.lru_cache(maxsize=1024)
def for_narrow_rows(dtype: np.dtype[Any], width: int) -> Strip:
    """Choose for rows of at most eight columns, which are padded to the strip and so should waste little of it."""
    return Strip(element_type(accumulator(dtype)), 4 if width <= 4 else 8, 1, True, "narrow rows")


@functools.lru_cache(maxsize=1024)
def for_products(dtype: np.dtype[Any], width: int) -> Strip:
    """Choose for a matrix product: the tile that pads `width` least, and whose sums and factors fit in registers."""
    needed, widest = _vectors_in(dtype, width), target.VECTOR_REGISTERS // 8
    # Three vectors are handled as four, under a mask.
    choices = [count for count in range(widest, min(needed, 2) - 1, -1) if count != 3 or target.HAS_MASK_REGISTERS]
    vectors = min(choices, key=lambda count: -needed % count)
    # More than eight rows would need more address registers than x86 has.
    rows = 6 if vectors == widest else 8
    # A product masks only its first load or last store of a row. With mask registers that is free, and saves a variant.
    return _strip("products", dtype, vectors, rows, None if target.HAS_MASK_REGISTERS else width)


@functools.cache
def for_panels(dtype: np.dtype[Any]) -> Strip:
    """Choose for rearranging weights, whose padding needs masks at any width."""
    return _strip("any width", dtype, 1, 1, None)


@functools.cache
def for_matrix_unit(dtype: np.dtype[Any]) -> Strip | None:
    """Choose for a matrix product of this dtype, if the processor has a unit that multiplies it."""
    return _strip("any width", dtype, 2, 1, None) if dtype.name == "bfloat16" and target.has_matrix_unit() else None


@functools.cache
def multiplies_in_twos(dtype: np.dtype[Any]) -> bool:
    """Tell whether a strip from `for_products` can take this dtype as it is, two inputs at a time."""
    return target.MULTIPLIES_BFLOAT16 and dtype.name == "bfloat16"


@functools.cache
def _alternatives(strip: Strip) -> set[Strip]:
    if strip.purpose == "any width":
        return {strip}
    rules = {
        "rows": for_rows,
        "segments": for_segments,
        "elements": for_elements,
        "one pass": for_one_pass,
        "narrow rows": for_narrow_rows,
        "products": for_products,
    }
    choose = rules[strip.purpose]
    # Past 16 vectors, the choices only repeat.
    return {choose(as_dtype(strip.dtype), width) for width in range(1, 16 * target.VECTOR_BYTES // 4 + 1)}


def compile_other_widths() -> None:
    """Compile each loop that this process has run again, with every strip that another width could choose."""
    wanted = [
        (loop, tuple(other if kind is strip else kind for kind in signature))
        for loop, signature in list(variants)
        for strip in signature
        if isinstance(strip, Strip)
        for other in _alternatives(strip)
    ]
    # Processes that do this side by side then mostly find each other's results on disk.
    random.Random().shuffle(wanted)
    for loop, signature in wanted:
        loop.compiled_for(signature)
    if failure := disk_cache().failure:
        raise OSError(f"compiled loops cannot be saved ({failure}); set NUMBA_CACHE_DIR to a folder that has room")
