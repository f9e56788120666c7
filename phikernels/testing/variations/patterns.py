"""Resizes and rearranges the integers of a call: indices, the offsets of sequences, and the sites of sparse tensors."""

import enum
import math

import numpy as np

from phikernels.core.layouts import Layout
from phikernels.tensors.base import Tensor
from phikernels.tensors.construction import sparse_coo, sparse_csr
from phikernels.tensors.sites import expand_rows
from phikernels.testing.variations.values import Array, Rng


class Pattern(enum.StrEnum):
    SHUFFLED = "shuffled indices"
    SORTED = "sorted indices"
    REVERSED = "descending indices"
    SKEWED = "skewed indices"
    HUB = "equal indices"


def is_sorted(index: Array) -> bool:
    return not index.ndim or bool((index[..., 1:] >= index[..., :-1]).all())


def is_distinct(index: Array) -> bool:
    return np.unique(index).size == index.size


def cropped(array: Array, shape: tuple[int, ...], from_end: bool = False) -> Array:
    """Copy the first or the last elements of each axis. An axis that is too short is repeated."""
    pairs = zip(array.shape, shape, strict=True)
    picks = [(np.arange(new) + from_end * (old - new)) % max(old, 1) for old, new in pairs]
    return np.array(array[np.ix_(*picks)], order="C")


def uniform(shape: tuple[int, ...], valid: range, dtype: np.dtype[np.integer], rng: Rng) -> Array:
    """Draw indices, one of which is the last valid one, since a narrow integer fails on that first."""
    index = np.asarray(rng.integers(valid.start, valid.stop, shape)).astype(dtype)
    if index.size:
        index.flat[rng.integers(index.size)] = valid.stop - 1
    return index


def alike(sample: Array, shape: tuple[int, ...], valid: range, rng: Rng) -> Array:
    """Draw indices that are distinct, and sorted, if those of `sample` are."""
    if is_distinct(sample):
        index = (valid.start + np.asarray(rng.choice(len(valid), shape, replace=False))).astype(sample.dtype)
    else:
        index = uniform(shape, valid, sample.dtype, rng)
    return np.sort(index) if index.ndim and is_sorted(sample) else index


def arranged(index: Array, pattern: Pattern, rng: Rng) -> Array:
    """Return other indices, which lie between the least and the greatest of these."""
    if not index.ndim or not index.size:
        return index
    if pattern is Pattern.SHUFFLED:
        return rng.permuted(index, axis=-1)
    if pattern is Pattern.HUB:
        return np.full_like(index, index.max())
    if pattern is Pattern.SKEWED:
        present = np.unique(index)
        skewed: Array = present[(rng.random(index.shape) ** 6 * present.size).astype(int)]
        return skewed
    return np.ascontiguousarray(np.sort(index)[..., :: 1 if pattern is Pattern.SORTED else -1])


def offsets_for(old: Array, count: int, total: int, from_end: bool = False) -> Array:
    """Return the offsets of `count` sequences with `total` rows in all. Equal arguments give equal offsets."""
    if count >= len(old) or total > old[-1]:
        cuts = np.sort(np.random.default_rng([count, total]).integers(0, total + 1, count + 1))
    elif from_end:
        cuts = total - np.minimum(old[-1] - old[-count - 1 :], total)
    else:
        cuts = np.minimum(old[: count + 1], total)
    cuts[0], cuts[-1] = 0, total
    return np.asarray(cuts, old.dtype)


def arranged_offsets(old: Array, pattern: Pattern) -> Array:
    owners = np.repeat(np.arange(len(old) - 1), np.diff(old))
    if pattern in (Pattern.HUB, Pattern.SKEWED):
        lengths = np.bincount(arranged(owners, pattern, np.random.default_rng(0)), minlength=len(old) - 1)
    else:
        lengths = arranged(np.diff(old), pattern, np.random.default_rng(0))
    return np.concatenate([[0], np.cumsum(lengths)]).astype(old.dtype)


def sites_of(value: Tensor) -> Array:
    is_coo = value.layout is Layout.SPARSE_COO
    return value.indices.numpy() if is_coo else expand_rows(value.crows.numpy(), value.cols.numpy())


def sites_for(value: Tensor, count: int, grid: tuple[int, ...], from_end: bool = False) -> Array:
    """Return `count` distinct sites in `grid`: those of `value` if they will do. Equal arguments give equal sites."""
    old = sites_of(value)
    if count <= old.shape[1]:
        before, after = (np.array(each)[:, None] for each in (value.shape[: len(grid)], grid))
        sites = cropped(old, (len(grid), count), from_end)
        # The far half of a grid moves with its edge, which keeps neighbours together and reaches high coordinates.
        sites = np.maximum(np.where(2 * sites >= before, sites + after - before, np.minimum(sites, after - 1)), 0)
        if is_distinct(np.ravel_multi_index(tuple(sites), grid)):
            return np.asarray(sites, old.dtype)
    cells = np.random.default_rng([count, *grid]).choice(math.prod(grid), count, replace=False)
    return np.array(np.unravel_index(cells, grid), old.dtype)


def arranged_sites(value: Tensor, pattern: Pattern) -> Array:
    sites, grid = sites_of(value), value.shape[: value.meta.sparse_dims]
    cells = np.ravel_multi_index(tuple(sites), grid)
    if pattern in (Pattern.HUB, Pattern.SKEWED):
        # Sites must differ, so they fill one end of the grid. That makes full rows, or full columns.
        if pattern is Pattern.SKEWED:
            return np.array(np.unravel_index(np.arange(len(cells)), grid, order="F"), sites.dtype)
        cells = np.arange(len(cells))
    else:
        cells = arranged(cells, pattern, np.random.default_rng(0))
    return np.array(np.unravel_index(cells, grid), sites.dtype)


def on_sites(sites: Array, values: Array, grid: tuple[int, ...], layout: Layout) -> Tensor:
    shape = (*grid, *values.shape[1:])
    if layout is Layout.SPARSE_COO:
        return sparse_coo(sites, values, shape)
    order = np.argsort(sites[0], kind="stable")
    return sparse_csr(np.searchsorted(sites[0][order], np.arange(grid[0] + 1)), sites[1][order], values[order], shape)
