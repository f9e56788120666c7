"""Operations on the bits of one integer."""

from typing import Any

from numba import types

from phikernels_cpu.simd.vectors import instruction


@instruction
def count_ones(word: Any) -> Any:
    """Count the set bits of an int64."""
    return types.int64, lambda context, builder, value: builder.ctpop(value)
