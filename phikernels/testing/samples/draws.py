"""Seeded random arrays, of the kinds that samples are made from."""

import itertools
import math
import random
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
# On either side of each vector length.
RANDOM_WIDTHS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 33)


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

    def near_limits(self, rows: int, columns: int) -> Array:
        """Draw integers whose sums overflow: columns near the greatest, near the least, and near either."""
        limits, gaps = np.iinfo(self.dtype), self.rng.integers(0, 9, (rows, columns)).astype(self.dtype)
        is_high = self.rng.random((rows, columns)) < np.resize([1, 0, 0.5, 0.5], columns)
        return np.asarray(np.where(is_high, limits.max - gaps, limits.min + gaps))

    def index_dtype(self) -> Any:
        return next(self._index_dtypes)

    def skewed(self, count: int, stop: int) -> Array:
        """Draw `count` integers below `stop`, most of which are among the few smallest."""
        return (self.rng.random(count) ** 4 * stop).astype(np.int64)

    def distinct(self, count: int, grid: Sequence[int]) -> Array:
        """`count` different cells of a small grid, in no order, as `[axes, count]`."""
        return np.array(np.unravel_index(self.rng.permutation(math.prod(grid))[:count], grid))


class RandomDraws(Draws):
    """Draws whose sizes are random too.

    `style` is "coarse" (exact values, many ties), "special" (also NaN and infinities) or "smooth" (no ties).
    """

    def __init__(self, dtype: DType, seed: int, style: str = "coarse") -> None:
        super().__init__(dtype, seed)
        self.pick, self.style = random.Random(seed), style

    def values(self, *shape: int) -> Array:
        if self.style == "smooth":
            return super().values(*shape)
        return np.asarray(self.rng.integers(-4, 5, shape) / (2 if is_floating(self.dtype) else 1)).astype(self.dtype)

    def features(self, *shape: int) -> Array:
        """Draw values for an op's main input, which alone gets the special ones."""
        values = self.values(*shape)
        if self.style == "special" and is_floating(self.dtype):
            chosen = self.rng.random(shape) < 0.1
            values[chosen] = self.rng.choice([np.nan, np.inf, -np.inf, -0.0], np.count_nonzero(chosen))
        return values

    def index_dtype(self) -> Any:
        return self.pick.choice((np.int32, np.int64))

    def flag(self) -> bool:
        return self.pick.random() < 0.5

    def ties(self) -> str:
        """Choose a rule for ties. Smooth calls are compared with finite differences, and "all" is no derivative."""
        return "split" if self.style == "smooth" else self.pick.choice(["split", "split", "all"])

    def size(self, most: int) -> int:
        return self.pick.randint(2 if self.style == "smooth" else 0, most)

    def width(self) -> int:
        return self.pick.choice(RANDOM_WIDTHS)

    def row_shape(self) -> tuple[int, ...]:
        width = self.width()
        return self.pick.choice([(width,), (width,), (width,), (), (2, width), (2, 1, 3), (0,)])

    def triple(self, least: int, most: int) -> tuple[int, ...]:
        return tuple(self.pick.randint(least, most) for _ in range(3))


def scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))
