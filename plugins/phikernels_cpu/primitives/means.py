"""Averages int64 rows, whose sum may overflow where their mean does not."""

from collections.abc import Callable

import numpy as np

from phikernels_cpu.runtime.arrays import Array

LOW_BITS = 2**32 - 1


def exact_means(x: Array, add_up: Callable[[Array], tuple[Array, Array]]) -> tuple[Array, Array]:
    """Return the means, truncated toward zero, and the counts. `add_up` returns each group's sum and its count.

    There are fewer than 2^31 rows, so the sums of the upper and of the lower halves fit, and so does each step of
    their long division.
    """
    (high, counts), (low, _) = add_up(x >> 32), add_up(x & LOW_BITS)
    divisors = np.maximum(counts, 1).astype(np.int64).reshape(-1, *[1] * (x.ndim - 1))
    upper, carried = np.divmod(high + (low >> 32), divisors)
    lower, remainder = np.divmod((carried << 32) + (low & LOW_BITS), divisors)
    floors = (upper << 32) + lower
    return floors + ((floors < 0) & (remainder != 0)), counts
