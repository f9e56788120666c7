"""Draws the values of an input: ordinary ones like a sample's, and the kinds on which kernels go wrong."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from phikernels.core.dtypes import DType
from phikernels.tensors.comparison import is_complex, is_inexact, widened

Array: TypeAlias = NDArray[Any]
Rng: TypeAlias = np.random.Generator

# Integers up to this size can be added up in any order without overflow.
SMALL_INTEGER = 99
# A float that cannot exceed this is expected to be computed in a wider one.
NARROW = 1e6
# With fewer elements, a sample may be of one sign by chance.
TELLING = 4


def ordinary(sample: Array, shape: tuple[int, ...], rng: Rng) -> Array:
    """Draw values with the size and the signs of those in `sample`, and with its share of NaN and infinities."""
    if not sample.size:
        return np.zeros(shape, sample.dtype)
    if not is_inexact(sample.dtype):
        low, high = max(int(sample.min()), -SMALL_INTEGER), min(int(sample.max()), SMALL_INTEGER)
        drawn = rng.integers(low, high + 1, shape) if low < high else rng.choice(sample.ravel(), shape)
        return np.asarray(drawn).astype(sample.dtype)
    known = widened(sample).ravel()
    finite = known[np.isfinite(known)].real
    low, high = (finite.min(), finite.max()) if finite.size else (-1, 1)
    if (low >= 0 or high <= 0) and (low or high) and not is_complex(sample.dtype):
        least, most = sorted([abs(low), abs(high)])
        drawn = rng.uniform(min(least, most / 2), most, shape) * np.sign(low + high)
    else:
        scale = float(np.abs(finite).mean()) if finite.size >= TELLING else 0
        drawn = _with_parts(lambda: rng.standard_normal(shape), sample.dtype) * (scale or 1)
    if finite.size < known.size:
        picked = rng.choice(known, shape)
        drawn = np.where(np.isfinite(picked), drawn, picked)
    return np.asarray(drawn).astype(sample.dtype)


def _with_parts(draw: Callable[[], Any], dtype: DType) -> Any:
    return draw() + 1j * draw() if is_complex(dtype) else draw()


class Style(NamedTuple):
    """A kind of values. `draw` gives real numbers, for a shape."""

    name: str
    draw: Callable[[tuple[int, ...], Rng], Any]
    # Whether even a square overflows, so that only an op that picks among its inputs can be held to an answer.
    is_extreme: bool = False

    def values(self, like: Array, rng: Rng) -> Array:
        return np.asarray(_with_parts(lambda: self.draw(like.shape, rng), like.dtype)).astype(like.dtype)


def _around(name: str, size: float, signs: tuple[int, ...] = (-1, 1), *, is_extreme: bool = False) -> Style:
    return Style(name, lambda shape, rng: size * rng.uniform(0.25, 1, shape) * rng.choice(signs, shape), is_extreme)


# Their sums are exact and their products cannot overflow.
TIED = Style("many ties", lambda shape, rng: rng.choice([-1, -0.5, 0, 0.5, 1], shape))
# The commonest of 70,000 such values occurs more than 65,536 times.
MOSTLY_EQUAL = Style("mostly equal values", lambda shape, rng: rng.choice([1] * 23 + [0], shape))
# A sum of these stalls in a narrow accumulator, and yet 2^17 of them fit in float16.
POSITIVE = _around("positive values", 0.5, (1,))


def styles(dtype: DType) -> list[Style]:
    """List the kinds of values to try in a dtype."""
    if not is_inexact(dtype):
        return _integer_styles(dtype)
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    top, tiny, epsilon = float(info.max), float(info.smallest_normal), float(info.eps)
    if top < NARROW:
        large, small, extreme = [2 * math.sqrt(top), top / 4], [math.sqrt(tiny) / 16, tiny / 4], []
    else:
        # A correct kernel may form a cube in the dtype itself, as the gradient of a norm does.
        large, small, extreme = [200, NARROW, top**0.25], [1 / NARROW, tiny**0.25], [top / 4, tiny * 16]
    found = [TIED, *(_around("large values", each) for each in large)]
    found += [_around("large negative values", large[-1], (-1,)), _around("large positive values", large[-1], (1,))]
    found += [_around("small values", each) for each in small]
    for each in extreme:
        found += [_around("values at the ends of the range", each, (sign,), is_extreme=True) for sign in (-1, 1)]
    return [
        *found,
        Style("outliers", lambda shape, rng: rng.standard_normal(shape) * rng.choice([1] * 15 + [large[0]], shape)),
        Style("a large mean", lambda shape, rng: rng.standard_normal(shape) + 0.5 / math.sqrt(epsilon)),
    ]


def _integer_styles(dtype: DType) -> list[Style]:
    found = [Style(TIED.name, lambda shape, rng: rng.integers(0, 2 if dtype.kind == "b" else 3, shape))]
    if dtype.kind in "iu" and dtype.itemsize > 2:
        # They do not survive a trip through floats of their own width, and the sum of 64 does not overflow.
        size, signs = 2 ** (8 * dtype.itemsize - 7), (1, -1) if dtype.kind == "i" else (1,)
        found += [
            Style("large values", lambda shape, rng, sign=sign: sign * (size - rng.integers(0, 99, shape)))  # type: ignore[misc]
            for sign in signs
        ]
    return found
