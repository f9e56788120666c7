"""Samples of `segment_reduce` and `segment_prod`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from phikernels.core.dtypes import DType, is_floating
from phikernels.opdefs.graph import POOL_TYPES
from phikernels.registry.schema import Sample
from phikernels.tensors.construction import ragged
from phikernels.testing.samples.draws import LONG, WIDTHS, Array, Draws, RandomDraws, scaled

ROW_SHAPES = ((), (2, 3), (0,), *((width,) for width in WIDTHS))


def _sample(draws: Draws, x: Array, used: int, num_segments: int, **attrs: Any) -> Sample:
    """Deal the rows at random to the last `used` segments."""
    ids = draws.rng.integers(num_segments - used, max(num_segments, 1), len(x))
    return (x, ids.astype(draws.index_dtype())), {"num_segments": num_segments, **attrs}


def _ragged_sample(x: Array, lengths: Sequence[int], **attrs: Any) -> Sample:
    segments = ragged(np.empty((len(x), 0), np.int64), offsets=np.cumsum([0, *lengths]))
    return (x, segments), {"num_segments": len(lengths), **attrs}


def segment_reduce(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for pool_type in POOL_TYPES:
        for row_shape in ROW_SHAPES:
            yield _sample(draws, draws.values(20, *row_shape), 6, 8, pool_type=pool_type)
        yield _sample(draws, draws.tied(30, 16), 3, 4, pool_type=pool_type)
        yield _sample(draws, draws.extreme(20, 6), 9, 9, pool_type=pool_type)
        yield _sample(draws, draws.one_signed(1 if pool_type == "MIN" else -1, LONG, 3), 1, 2, pool_type=pool_type)
        yield _sample(draws, draws.values(1500), 1100, 1100, pool_type=pool_type)
        yield _sample(draws, draws.values(0, 3), 4, 4, pool_type=pool_type)
        yield _sample(draws, draws.values(0), 0, 0, pool_type=pool_type)
        yield _ragged_sample(draws.tied(LONG + 9, 17), [0, 4, LONG, 0, 5, 0], pool_type=pool_type)
        yield _ragged_sample(draws.values(0, 3), [0, 0], pool_type=pool_type)
    for pool_type in ("MIN", "MAX"):
        yield _sample(draws, draws.tied(LONG, 3), 2, 3, pool_type=pool_type)
        yield _sample(draws, draws.extreme(LONG, 3), 2, 3, pool_type=pool_type)
        # A winner that equals the value from which a search might start.
        bound = np.inf if is_floating(dtype) else np.iinfo(dtype).max
        yield _sample(draws, np.array([[bound, -bound - 1]] * 3, dtype), 1, 2, pool_type=pool_type)
        for rows, used in ((20, 12), (LONG, 2)):
            yield _sample(draws, draws.extreme(rows, 17), used, 13, pool_type=pool_type, skip_masked=True)
        yield _sample(draws, draws.tied(30, 16), 3, 4, pool_type=pool_type, skip_masked=True)
    if not is_floating(dtype):
        yield _sample(draws, draws.near_limits(40, 8), 6, 8, pool_type="MEAN")
        yield _ragged_sample(draws.near_limits(LONG + 5, 3), [2, LONG, 0, 3], pool_type="MEAN")


def _factors(draws: Draws, *shape: int) -> Array:
    """Draw values near 1 or -1, whose products neither overflow nor vanish."""
    sizes = np.exp(draws.rng.uniform(-0.5, 0.5, shape)) if is_floating(draws.dtype) else draws.rng.integers(1, 4, shape)
    return np.asarray(draws.rng.choice([-1, 1], shape) * sizes).astype(draws.dtype)


def segment_prod(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for row_shape in ROW_SHAPES:
        yield _sample(draws, _factors(draws, 20, *row_shape), 6, 8)
    # Segments with no zero, with one, and with several.
    yield _sample(draws, draws.tied(24, 16), 6, 7)
    yield _sample(draws, draws.rng.choice([-1, 1], (LONG, 3)).astype(dtype), 1, 2)
    yield _sample(draws, _factors(draws, 1500), 1100, 1100)
    yield _sample(draws, draws.values(0, 3), 4, 4)
    yield _sample(draws, draws.values(0), 0, 0)


def segment_reduce_at_random(draws: RandomDraws) -> Sample:
    x, segments = draws.features(draws.size(40), *draws.row_shape()), draws.size(8) + 1
    attrs = {"pool_type": draws.pick.choice(POOL_TYPES), "skip_masked": draws.flag()}
    if draws.flag():
        return _sample(draws, x, segments, segments, **attrs)
    return _ragged_sample(x, draws.rng.multinomial(len(x), [1 / segments] * segments).tolist(), **attrs)


def segment_prod_at_random(draws: RandomDraws) -> Sample:
    x, segments = draws.values(draws.size(12), *draws.row_shape()), draws.size(4) + 1
    return _sample(draws, x, segments, segments)


def segment_reduce_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws, rows, segments = Draws(dtype), scaled(500_000, scale), scaled(50_000, scale)
    x = draws.values(rows, 64)
    for pool_type in ("SUM", "MAX"):
        name = f"{rows:,} rows x 64, {segments:,} segments, {pool_type}"
        yield name, _sample(draws, x, segments, segments, pool_type=pool_type)


def segment_prod_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws, rows, segments = Draws(dtype), scaled(500_000, scale), scaled(50_000, scale)
    yield f"{rows:,} rows x 8, {segments:,} segments", _sample(draws, _factors(draws, rows, 8), segments, segments)
