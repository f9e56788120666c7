"""Samples of `mode`."""

from collections.abc import Iterator

import numpy as np

from phikernels.core.dtypes import DType, is_floating
from phikernels.registry.schema import Sample
from phikernels.testing.samples.draws import LONG, WIDTHS, Draws, RandomDraws, scaled


def mode(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for shape in ((7,), (4, 6), (3, 5, 4), (2, 3, 4, 5)):
        for axis in range(len(shape)):
            yield (draws.tied(*shape),), {"axis": axis}
            yield (draws.values(*shape),), {"axis": axis - len(shape), "keepdim": True}
    for length in (*WIDTHS, 256, 1025):
        yield (draws.tied(2, length),), {}
    yield (draws.rng.integers(-300, 300, (LONG, 2)).astype(dtype),), {"axis": 0}
    yield (draws.values(1, LONG),), {}
    yield (draws.tied(1100, 3),), {}
    yield (draws.one_signed(-1, 3, 40),), {}
    yield (np.ones((2, 40), dtype),), {}

    yield (draws.values(),), {}
    yield (draws.values(),), {"axis": 0, "keepdim": True}
    yield (draws.values(0, 5),), {}
    yield (draws.values(2, 3, 0),), {"axis": 1, "keepdim": True}

    for length in (9, 70, 1100):
        yield (draws.extreme(3, length),), {}
    if is_floating(dtype):
        nan = np.nan
        lanes = [[2, nan, 2, nan, nan, 1], [nan] * 6, [nan, -nan, nan, 1, nan, nan], [0.0, 3, -0.0, 3, -1, nan]]
        yield (np.array(lanes).astype(dtype),), {}
        yield (np.full((2, 1100), nan).astype(dtype),), {}
    elif dtype.kind == "i":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        yield (np.array([[high, low, high, 0, high - 1], [low, high, low, high, -1]], dtype),), {}


def mode_at_random(draws: RandomDraws) -> Sample:
    shape = [draws.size(3) for _ in range(draws.pick.randint(0, 4))]
    axis = draws.pick.randint(-len(shape), len(shape) - 1) if shape else -1
    if shape:
        shape[axis] = draws.pick.choice([1, 2, 5, 16, 17, 33, 70])
    return (draws.features(*shape),), {"axis": axis, "keepdim": draws.flag()}


def mode_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws, lanes, length = Draws(dtype), scaled(4096, scale), scaled(16_384, scale)
    yield f"{lanes:,} lanes of 256, 20 values", ((draws.rng.integers(0, 20, (lanes, 256)).astype(dtype),), {})
    yield f"64 lanes of {length:,}, random", ((draws.values(64, length),), {})
    yield f"64 columns of {length:,}, 5 values", ((draws.tied(length, 64),), {"axis": 0})
