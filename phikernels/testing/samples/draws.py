"""Seeded random arrays, of the kinds that samples are made from."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phikernels.core.dtypes import DType, is_floating

Array: TypeAlias = NDArray[Any]

# Around the usual vector and tile sizes, so that every remainder loop runs.
WIDTHS = (1, 3, 17, 33, 70)
# Past a GPU block's 1,024 threads, and past 2,048, where float16 can no longer count.
LONG = 2500


class Draws:
    """Values of one dtype, and indices of alternating widths."""

    def __init__(self, dtype: DType, seed: int = 0) -> None:
        self.dtype = dtype
        self.rng = np.random.default_rng(seed)
        self._index_dtypes = itertools.cycle((np.int32, np.int64))

    def values(self, *shape: int) -> Array:
        drawn = self.rng.standard_normal(shape) if is_floating(self.dtype) else self.rng.integers(-99, 100, shape)
        return np.asarray(drawn).astype(self.dtype)

    def tied(self, *shape: int) -> Array:
        """Few distinct values, with both zeros among them."""
        return np.asarray(self.rng.choice([-2.0, -1.0, -0.0, 0.0, 1.0, 2.0], shape)).astype(self.dtype)

    def one_signed(self, sign: int, *shape: int) -> Array:
        """Values on one side of zero, which expose a maximum that starts from 0 and a total that stalls."""
        return np.asarray(sign * self.rng.uniform(1, 9, shape)).astype(self.dtype)

    def extreme(self, *shape: int) -> Array:
        """Floats with NaN and both infinities among them; or integers too large to survive a trip through floats."""
        if not is_floating(self.dtype):
            return np.asarray(self.values(*shape) + 2 ** (8 * self.dtype.itemsize - 7), self.dtype)
        values = self.values(*shape)
        count = max(1, values.size // 4)
        values.flat[self.rng.permutation(values.size)[:count]] = np.resize([np.nan, np.inf, -np.inf], count)
        return values

    def index_dtype(self) -> Any:
        return next(self._index_dtypes)

    def distinct(self, count: int, grid: Sequence[int]) -> Array:
        """`count` different cells of a small grid, in no order, as `[axes, count]`."""
        return np.array(np.unravel_index(self.rng.permutation(math.prod(grid))[:count], grid))
