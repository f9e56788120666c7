"""Samples of `segment_softmax`."""

from collections.abc import Iterator

import numpy as np

from phikernels.core.dtypes import DType
from phikernels.registry.schema import Sample
from phikernels.testing.samples.draws import LONG, WIDTHS, Array, Draws, RandomDraws, scaled


def _sample(draws: Draws, x: Array, used: int, num_segments: int) -> Sample:
    """Rows dealt at random to the last `used` segments."""
    ids = draws.rng.integers(num_segments - used, num_segments, len(x))
    return (x, ids.astype(draws.index_dtype())), {"num_segments": num_segments}


def segment_softmax(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for row_shape in ((), (2, 3), (2, 1, 4), (0,), *((width,) for width in WIDTHS)):
        yield _sample(draws, draws.values(20, *row_shape), 6, 8)
    yield (draws.tied(12, 2), np.arange(12) // 5), {"num_segments": 5}
    yield _sample(draws, draws.values(LONG, 2), 1, 2)
    yield _sample(draws, draws.values(1500), 1100, 1100)
    yield _sample(draws, draws.values(0, 3), 4, 4)
    yield (draws.values(0), np.zeros(0, np.int64)), {"num_segments": 0}

    # Scores whose exponentials overflow or vanish unless the segment's maximum is taken off first.
    for shift in (-1000, 1000):
        yield _sample(draws, (draws.rng.standard_normal((20, 2)) + shift).astype(dtype), 4, 4)
    yield _sample(draws, draws.extreme(20, 6), 9, 9)
    masked = np.array([-np.inf, 1, 2, -np.inf, -np.inf, 0, -np.inf]).astype(dtype)
    yield (masked, np.array([0, 0, 0, 1, 1, 2, 2])), {"num_segments": 3}


def segment_softmax_at_random(draws: RandomDraws) -> Sample:
    segments = draws.pick.randint(1, 7)
    return _sample(draws, draws.features(draws.size(30), *draws.row_shape()), segments, segments)


def segment_softmax_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws, segments = Draws(dtype), scaled(50_000, scale)
    rows = 10 * segments
    yield f"{rows:,} rows x 8, {segments:,} segments", _sample(draws, draws.values(rows, 8), segments, segments)
    skewed = (draws.values(rows, 4), draws.skewed(rows, segments)), {"num_segments": segments}
    yield f"{rows:,} rows x 4, skewed segments", skewed
