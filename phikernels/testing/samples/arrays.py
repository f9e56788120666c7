"""Samples of `concat`, `split` and `full`."""

import itertools
from collections.abc import Iterator

import numpy as np

import phikernels as phi
from phikernels.core.dtypes import DType, is_floating, is_integer
from phikernels.registry.schema import Sample
from phikernels.testing.samples.draws import LONG, WIDTHS, Array, Draws, RandomDraws, scaled

# A whole's shape, an axis, and the lengths of its parts.
Cut = tuple[tuple[int, ...], int, list[int]]

CUTS: tuple[Cut, ...] = (
    ((5,), 0, [5]),
    ((7, 3), 0, [2, 5]),
    ((3, sum(WIDTHS)), 1, list(WIDTHS)),
    ((2, 6, 5), -2, [0, 4, 0, 0, 2, 0]),
    ((2, 1, 3, 2, 4), -1, [1, 3]),
    ((LONG, 2), 1, [1, 1]),
    ((0, 3), 0, [0, 0]),
    ((0, 3), 1, [2, 1]),
)


def _values(draws: Draws, *shape: int) -> Array:
    values = draws.values(*shape)
    if draws.dtype.kind == "c":
        return np.asarray(values + 1j * draws.values(*shape), draws.dtype)
    return draws.rng.random(shape) < 0.5 if draws.dtype.kind == "b" else values


def _wholes(draws: Draws) -> Iterator[tuple[Array, int, list[int]]]:
    for shape, axis, lengths in CUTS:
        yield _values(draws, *shape), axis, lengths
    if is_floating(draws.dtype) or (is_integer(draws.dtype) and draws.dtype.itemsize >= 4):
        yield draws.extreme(6, 4), 1, [3, 1]
    # More parts than a kernel may pass in one launch. That does not depend on the dtype, and is slow to check.
    if draws.dtype == np.float32:
        yield draws.values(70, 2), 0, [1] * 70


def _parts(whole: Array, axis: int, lengths: list[int]) -> list[Array]:
    return [part.copy() for part in np.split(whole, list(itertools.accumulate(lengths))[:-1], axis)]


def concat(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for whole, axis, lengths in _wholes(draws):
        yield (_parts(whole, axis, lengths),), {"axis": axis}
    yield ([_values(draws, 2, 3)] * 2,), {}
    yield ([phi.tensor(_values(draws, 2, channels, 4, 5), layout="NCHW") for channels in (3, 1)],), {"axis": 1}


def split(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for whole, axis, lengths in _wholes(draws):
        yield (whole,), {"sections": lengths, "axis": axis}
    yield (_values(draws, 6, 4),), {"sections": 3}
    yield (_values(draws, 3, 7),), {"sections": [2, -1, 1], "axis": 1}
    yield (phi.tensor(_values(draws, 2, 4, 3, 5), layout="NCHW"),), {"sections": 2, "axis": 1}


def full(dtype: DType) -> Iterator[Sample]:
    values: list[complex] = [0, 1, 100]
    if is_integer(dtype):
        values += [int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), 2.7]
    elif dtype.kind != "b":
        values += [-0.0, 0.1, -np.inf, np.nan, *([1 - 2j] if dtype.kind == "c" else [])]
    shapes = [(), (LONG,), (2, 0, 3), (2, 1, 3, 5), *((width,) for width in WIDTHS)]
    for shape, value in zip(shapes, itertools.cycle(values[::-1])):
        yield (), {"shape": shape, "value": value, "dtype": dtype}


def _random_whole(draws: RandomDraws) -> tuple[Array, int, list[int]]:
    lengths = [draws.size(5) for _ in range(draws.pick.randint(1, 4))]
    shape = list(draws.row_shape())
    axis = draws.pick.randint(0, len(shape))
    shape.insert(axis, sum(lengths))
    return draws.features(*shape), axis - len(shape) * draws.flag(), lengths


def concat_at_random(draws: RandomDraws) -> Sample:
    whole, axis, lengths = _random_whole(draws)
    return (_parts(whole, axis, lengths),), {"axis": axis}


def split_at_random(draws: RandomDraws) -> Sample:
    whole, axis, lengths = _random_whole(draws)
    return (whole,), {"sections": len(lengths) if len(set(lengths)) == 1 else lengths, "axis": axis}


def concat_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws, rows = Draws(dtype), scaled(100_000, scale)
    yield f"{rows:,} x 32, twice, side by side", (([_values(draws, rows, 32) for _ in range(2)],), {"axis": 1})
    parts = scaled(1000, scale)
    yield f"{parts:,} parts of 100 x 32", ((list(_values(draws, parts, 100, 32)),), {})


def split_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    parts = scaled(1000, scale)
    x = _values(Draws(dtype), 100 * parts, 64)
    yield f"{len(x):,} x 64, into 2 by columns", ((x,), {"sections": 2, "axis": 1})
    yield f"{len(x):,} x 64, into {parts:,} by rows", ((x,), {"sections": parts})


def full_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    rows = scaled(100_000, scale)
    yield f"{rows:,} x 64", ((), {"shape": (rows, 64), "value": 1, "dtype": dtype})
