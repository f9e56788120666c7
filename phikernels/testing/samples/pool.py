"""Samples of sparse pooling."""

import itertools
from collections.abc import Iterator

import numpy as np

from phikernels.core.dtypes import DType
from phikernels.registry.schema import Sample
from phikernels.testing.samples.draws import LONG, WIDTHS, Draws, RandomDraws
from phikernels.testing.samples.windows import random_window, scattered, street_voxels, strided_windows


def _every_window(draws: Draws) -> Iterator[Sample]:
    for (sites, sizes, window), width in zip(strided_windows(draws), itertools.cycle(WIDTHS)):
        yield (sites.holding(draws.values(sites.nnz, width)),), window | {"kernel_sizes": sizes}


def sparse_maxpool(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    yield from _every_window(draws)

    sites = scattered(draws, 80)
    yield (sites.holding(draws.one_signed(-1, sites.nnz, 3)),), {"kernel_sizes": 2}
    for ties, width in (("split", 3), ("split", 70), ("all", 3)):
        x = sites.holding(draws.tied(sites.nnz, width))
        yield (x,), {"kernel_sizes": 3, "paddings": 1, "strides": 2, "ties": ties}
    yield (sites.holding(draws.extreme(sites.nnz, 17)),), {"kernel_sizes": (2, 3, 2), "strides": 2}
    yield (sites.holding(np.full((sites.nnz, 1), -np.inf).astype(dtype)),), {"kernel_sizes": 2}
    yield (sites.holding(draws.values(sites.nnz, 0)),), {"kernel_sizes": 2}


def sparse_avgpool_at_random(draws: RandomDraws) -> Sample:
    sites, sizes, window = random_window(draws)
    return (sites.holding(draws.features(sites.nnz, draws.width())),), window | {"kernel_sizes": sizes}


def sparse_maxpool_at_random(draws: RandomDraws) -> Sample:
    tensors, window = sparse_avgpool_at_random(draws)
    return tensors, {**window, "ties": draws.ties()}


def sparse_maxpool_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    x = street_voxels(dtype, 32, scale)
    yield "stride 2, 32 channels", ((x,), {"kernel_sizes": 2})
    yield "3x3x3, stride 2, 32 channels", ((x,), {"kernel_sizes": 3, "strides": 2})


def sparse_avgpool(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    yield from _every_window(draws)

    sites = scattered(draws, 80)
    yield (sites.holding(draws.extreme(sites.nnz, 17)),), {"kernel_sizes": (2, 3, 2), "strides": 2}
    yield (sites.holding(draws.values(sites.nnz, 0)),), {"kernel_sizes": 2}
    # A sum that overflows float16, where its mean does not.
    yield (sites.holding(np.full((sites.nnz, 1), 4e4).astype(dtype)),), {"kernel_sizes": 2}
    crowd = scattered(draws, LONG, (1, 1, 50, 50))
    yield (crowd.holding(draws.one_signed(1, LONG, 3)),), {"kernel_sizes": (1, 50, 50)}


sparse_avgpool_workloads = sparse_maxpool_workloads
