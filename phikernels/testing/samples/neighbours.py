"""Samples of the searches among points."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from phikernels.core.dtypes import DType
from phikernels.registry.schema import Sample
from phikernels.testing.samples.draws import Array, Draws, RandomDraws, scaled
from phikernels.testing.samples.windows import street_scan

# Empty samples, sizes on either side of a vector and of a warp, and one that is large enough for a tree.
SIZES = (0, 1, 17, 0, 16, 33, 600, 2, 0)


def _batch(draws: Draws, sizes: Any) -> Array:
    return np.repeat(np.arange(len(sizes)), sizes).astype(draws.index_dtype())


def _clouds(draws: Draws) -> Iterator[Array]:
    """Yield single samples, with neighbours at a distance of about 1."""
    for count, axes in ((40, 1), (70, 2), (700, 3), (300, 5)):
        yield draws.values(count, axes)
    yield (draws.values(50, 70) / 12).astype(draws.dtype)
    yield draws.tied(600, 3)
    yield np.ones((40, 3), draws.dtype)
    # Tenths are not exact, so which of two equal distances is less depends on how each step is rounded.
    yield (draws.rng.integers(0, 12, (200, 3)) * 0.1).astype(draws.dtype)
    # The outlier's squared distances overflow, except in float16.
    far = 6e4 if draws.dtype == np.float16 else 1e200 if draws.dtype == np.float64 else 1e30
    yield np.insert(draws.values(600, 2), 7, far, axis=0)
    yield draws.values(1, 3)
    yield draws.values(0, 3)


def _searches(draws: Draws) -> Iterator[tuple[Array | None, ...]]:
    for x in _clouds(draws):
        yield (x,)
    x, batch = draws.values(sum(SIZES), 3), _batch(draws, SIZES)
    yield x, None, batch
    yield x, draws.values(45, 3), batch, _batch(draws, [5] * 9)
    yield x[:40], draws.values(9, 3), np.repeat([3, 2**40], 20), np.repeat([0, 2**40, 2**62], 3)
    yield x, draws.values(30, 3)
    yield x[:0], x[:5]
    yield x[:5], x[:0]


def _search_at_random(draws: RandomDraws) -> tuple[Array | None, ...]:
    axes, samples = draws.pick.choice([1, 2, 3, 3, 9]), draws.pick.randint(1, 4)
    x, y = draws.values(draws.size(draws.pick.choice([40, 40, 700])), axes), draws.values(draws.size(30), axes)
    x_batch, y_batch = (np.sort(draws.skewed(len(each), samples)).astype(draws.index_dtype()) for each in (x, y))
    return draws.pick.choice([(x[:60],), (x, y), (x[:60], None, x_batch[:60]), (x, y, x_batch, y_batch)])


def _large_clouds(dtype: DType, scale: float) -> Iterator[tuple[str, Array, Array | None]]:
    scan = street_scan(0.3 * scale)[0][:, :3].astype(dtype)
    yield f"a scan of {len(scan):,} points", scan, None
    draws = Draws(dtype)
    batch = _batch(draws, draws.rng.integers(9, 30, scaled(1800, scale)))
    yield f"{batch[-1] + 1:,} molecules", (draws.values(len(batch), 3) / 3).astype(dtype), batch


def radius_pairs(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for number, tensors in enumerate(_searches(draws)):
        yield tensors, {"radius": 1.0, "limit": (5, 32, 20)[number % 3], "loops": number % 2 == 0}
    for x in (draws.values(300, 3), draws.tied(90, 2)):
        yield (x,), {"radius": 2.0}
        yield (x, x[:9]), {"radius": math.inf, "loops": False}
        yield (x,), {"radius": 0.0}
        yield (x,), {"radius": 1.0, "limit": 0}
    yield (draws.values(700, 3), draws.values(4, 3)), {"radius": 3.0, "limit": 290}
    yield ((draws.rng.integers(0, 9, (200, 3)) * 0.1).astype(dtype),), {"radius": 0.3}


def radius_pairs_at_random(draws: RandomDraws) -> Sample:
    attrs = {"radius": draws.pick.choice([0.5, 1.5, 3.0]), "limit": draws.pick.choice([None, 1, 4, 20])}
    return _search_at_random(draws), attrs | {"loops": draws.flag()}


def radius_pairs_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    for name, x, batch in _large_clouds(dtype, scale):
        yield name, ((x, None, batch), {"radius": 0.5, "limit": 32, "loops": False})


def nearest_pairs(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for number, tensors in enumerate(_searches(draws)):
        yield tensors, {"k": (16, 1, 5, 20)[number % 4], "loops": number % 3 == 0}
    for k in (0, 290, 2**40):
        yield (draws.tied(700, 3), draws.values(4, 3)), {"k": k}


def nearest_pairs_at_random(draws: RandomDraws) -> Sample:
    return _search_at_random(draws), {"k": draws.pick.choice([1, 2, 7, 20]), "loops": draws.flag()}


def nearest_pairs_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    for name, x, batch in _large_clouds(dtype, scale):
        yield name, ((x, None, batch), {"k": 16})


def farthest_points(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for x in _clouds(draws):
        yield (x, np.array([min(len(x) + 2, 45)], draws.index_dtype())), {}
    x, batch = draws.values(sum(SIZES), 3), _batch(draws, SIZES)
    counts = np.array([2, 3, 17, 0, 0, 9, 40, 1, 0])
    yield (x, counts, batch), {}
    yield (x, counts, batch, draws.rng.integers(0, 2**62, len(SIZES))), {}
    yield (x[:0], counts[:0], batch[:0]), {}


def farthest_points_at_random(draws: RandomDraws) -> Sample:
    x, samples = draws.values(draws.size(draws.pick.choice([40, 700])), draws.pick.randint(1, 4)), draws.size(3) + 1
    counts, starts = (draws.rng.integers(0, stop, samples).astype(draws.index_dtype()) for stop in (12, 999))
    batch = np.sort(draws.skewed(len(x), samples)) if samples > 1 else None
    return (x, counts, batch, starts if draws.flag() else None), {}


def farthest_points_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    for name, x, batch in _large_clouds(dtype, scale):
        yield f"an eighth of {name}", ((x, np.array([len(x)] if batch is None else np.bincount(batch)) // 8, batch), {})


def grid_clusters(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for axes in (1, 2, 3, 9):
        x, size, start = draws.values(300, axes), np.linspace(0.4, 0.9, axes).astype(dtype), np.full(axes, -6, dtype)
        yield from (((x, size, *corners), {}) for corners in ((), (start,), (None, -start), (start, -start)))
    # Points on the faces of cells; and near them, where the precision of the division picks the cell.
    yield (draws.tied(40, 3), np.ones(3, dtype)), {}
    yield ((draws.rng.integers(0, 30, (80, 3)) * 0.1).astype(dtype), np.full(3, 0.1, dtype)), {}
    yield (draws.values(2500, 3), np.full(3, 2.0**-14, dtype)), {}
    yield (draws.values(0, 3), np.ones(3, dtype)), {}


def grid_clusters_at_random(draws: RandomDraws) -> Sample:
    axes = draws.pick.randint(1, 5)
    start, end = (np.full(axes, corner, draws.dtype) if draws.flag() else None for corner in (-9, 9))
    return (
        draws.values(draws.size(60), axes),
        draws.rng.choice([0.3, 1, 2.5], axes).astype(draws.dtype),
        start,
        end,
    ), {}


def grid_clusters_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    scan = street_scan(scale)[0][:, :3].astype(dtype)
    yield f"{len(scan):,} points, 10 cm", ((scan, np.full(3, 0.1, dtype)), {})
