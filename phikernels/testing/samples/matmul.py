"""Samples of `sparse_matmul`, each with the matrix in both layouts."""

from collections.abc import Iterator

import numpy as np

import phikernels as phi
from phikernels.core.dtypes import DType
from phikernels.registry.schema import Sample
from phikernels.tensors.base import Tensor
from phikernels.testing.samples.draws import LONG, WIDTHS, Array, Draws, RandomDraws, scaled

SHAPE = (7, 9)


def _layouts(draws: Draws, sites: Array, values: Array, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Build a matrix as COO with its entries in the given order, and as CSR with each row's columns in that order."""
    rows, cols = sites = sites.astype(draws.index_dtype())
    order = np.argsort(rows, kind="stable")
    crows = np.searchsorted(rows[order], np.arange(shape[0] + 1))
    return phi.sparse_coo(sites, values, shape), phi.sparse_csr(crows, cols[order], values[order], shape)


def sparse_matmul(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)

    def both(sites: Array, values: Array, shape: tuple[int, int], y: Array) -> list[Sample]:
        return [((x, y), {}) for x in _layouts(draws, sites, values, shape)]

    for row_shape in ((), (0,), *((width,) for width in WIDTHS)):
        yield from both(draws.distinct(20, SHAPE), draws.values(20), SHAPE, draws.values(SHAPE[1], *row_shape))
    yield from both(draws.distinct(3, SHAPE), draws.values(3), SHAPE, draws.values(SHAPE[1], 8))

    # A NaN must reach the rows that have an entry for it, even a stored zero, and no others.
    yield from both(draws.distinct(12, SHAPE), draws.tied(12), SHAPE, draws.extreme(SHAPE[1], 4))
    yield from both(draws.distinct(12, SHAPE), draws.extreme(12), SHAPE, draws.values(SHAPE[1], 4))

    # One row has every column, and then one column has every row.
    everyone, hub = draws.rng.permutation(LONG), np.ones(LONG, int)
    weights = np.asarray(draws.one_signed(1, LONG) / 16, dtype)
    yield from both(np.array([hub, everyone]), weights, (3, LONG), draws.one_signed(1, LONG, 2))
    yield from both(np.array([everyone, hub]), weights, (LONG, 2), draws.values(2, 1))

    for shape in (SHAPE, (0, 4), (4, 0)):
        yield from both(np.zeros((2, 0), int), draws.values(0), shape, draws.values(shape[1], 3))


def sparse_matmul_at_random(draws: RandomDraws) -> Sample:
    shape = draws.size(9), draws.size(9)
    sites = draws.distinct(draws.size(40), shape) if all(shape) else np.zeros((2, 0), int)
    x = draws.pick.choice(_layouts(draws, sites, draws.values(sites.shape[1]), shape))
    return (x, draws.features(shape[1], *draws.row_shape()[-1:])), {}


def sparse_matmul_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws, size = Draws(dtype), scaled(20_000, scale)
    cells = np.unique(draws.skewed(10 * size, size) * size + draws.rng.integers(0, size, 10 * size))
    sites, y = np.array(np.divmod(draws.rng.permutation(cells), size)), draws.values(size, 64)
    for x in _layouts(draws, sites, draws.values(len(cells)), (size, size)):
        yield f"{x.layout}, {len(cells):,} entries x 64", ((x, y), {})
