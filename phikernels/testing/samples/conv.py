"""Samples of sparse convolution."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import phikernels as phi
from phikernels.core.dtypes import DType
from phikernels.registry.schema import Sample
from phikernels.tensors.base import Tensor
from phikernels.testing.samples.draws import Array, Draws
from phikernels.testing.samples.windows import Sites, far_apart, scattered, street_voxels, strided_windows

# Input channels, output channels and groups.
Channels = tuple[int, int, int]

# One for each of `strided_windows`, the last of which has many sites and so few channels.
STRIDED_CHANNELS: tuple[Channels, ...] = (
    *((3, 17, 1), (1, 1, 1), (33, 70, 1), (6, 9, 3), (17, 17, 17), (70, 3, 1)),
    *((16, 32, 1), (3, 5, 1), (2, 3, 1), (1, 3, 1), (4, 8, 4), (2, 3, 1)),
)


def _kernel(draws: Draws, sizes: tuple[int, ...], channels: Channels) -> Array:
    """Weights scaled as a network's are, so that outputs stay near 1."""
    inputs, outputs, groups = channels
    weights = draws.rng.standard_normal((*sizes, inputs // groups, outputs)) / math.sqrt(max(inputs // groups, 1))
    return weights.astype(draws.dtype)


def _sample(draws: Draws, sites: Sites, sizes: tuple[int, ...], channels: Channels, **attrs: Any) -> Sample:
    x = sites.holding(draws.values(sites.nnz, channels[0]))
    return (x, _kernel(draws, sizes, channels)), attrs | {"groups": channels[2]}


def sparse_conv3d(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for (sites, sizes, window), channels in zip(strided_windows(draws), STRIDED_CHANNELS, strict=True):
        yield _sample(draws, sites, sizes, channels, **window)

    yield _sample(draws, scattered(draws, 50, ordered=True), (3, 3, 3), (17, 33, 1), subm=True)
    yield _sample(draws, scattered(draws, 70), (3, 3, 3), (32, 16, 1), subm=True, paddings=1)
    yield _sample(draws, scattered(draws, 90), (3, 1, 5), (3, 1, 1), subm=True, dilations=(2, 3, 1))
    yield _sample(draws, scattered(draws, 20), (1, 1, 1), (70, 70, 1), subm=True)
    yield _sample(draws, scattered(draws, 60), (5, 5, 5), (1, 3, 1), subm=True)
    yield _sample(draws, scattered(draws, 40), (1, 3, 3), (34, 6, 2), subm=True)
    yield _sample(draws, scattered(draws, 40), (3, 3, 3), (33, 33, 33), subm=True, dilations=2)
    yield _sample(draws, scattered(draws, 1), (3, 3, 3), (3, 3, 1), subm=True)
    yield _sample(draws, scattered(draws, 0), (3, 3, 3), (3, 2, 1), subm=True)
    yield _sample(draws, far_apart(draws, (1, 2048, 2048, 2048)), (3, 3, 3), (1, 1, 1), subm=True)
    yield _sample(draws, far_apart(draws, (2, 2**31 - 3, 4, 2**20)), (3, 1, 3), (3, 2, 1), subm=True)
    yield _sample(draws, scattered(draws, 1100, (1, 2, 20, 30)), (1, 1, 3), (3, 2, 1), subm=True)
    yield _sample(draws, scattered(draws, 9), (1, 1, 3), (0, 3, 1), subm=True)
    yield _sample(draws, scattered(draws, 9), (1, 1, 3), (3, 0, 1))

    # A NaN must reach its own windows and its own group, and no others.
    sites = scattered(draws, 30)
    for groups, subm in itertools.product((1, 2), (False, True)):
        tensors = sites.holding(draws.extreme(sites.nnz, 2)), _kernel(draws, (1, 3, 3), (2, 4, groups))
        yield tensors, {"groups": groups, "subm": subm}


def _inverse_sample(
    draws: Draws, target: Tensor, sizes: tuple[int, ...], channels: Channels, window: dict[str, Any]
) -> Sample:
    with phi.options(backends=["reference"], verify=False):
        coarse, _ = phi.dispatch("sparse_maxpool", target.astype(np.float32), kernel_sizes=sizes, **window)
    x = coarse.with_values(draws.values(len(coarse.data), channels[0]))
    return (x, _kernel(draws, sizes, channels), target), window | {"groups": channels[2]}


def sparse_conv3d_inverse(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for (sites, sizes, window), channels in zip(strided_windows(draws), STRIDED_CHANNELS, strict=True):
        yield _inverse_sample(draws, sites.holding(draws.values(sites.nnz, 2)), sizes, channels, window)

    target = scattered(draws, 30).holding(draws.extreme(30, 1))
    (x, *others), attrs = _inverse_sample(draws, target, (2, 2, 2), (2, 4, 2), {"strides": 2})
    yield (x.with_values(draws.extreme(*x.data.shape)), *others), attrs


def sparse_conv3d_workloads(dtype: DType) -> Iterator[tuple[str, Sample]]:
    draws, x = Draws(dtype), street_voxels(dtype, 32)
    yield "submanifold, 32 to 32", ((x, _kernel(draws, (3, 3, 3), (32, 32, 1))), {"subm": True})
    yield "stride 2, 32 to 64", ((x, _kernel(draws, (3, 3, 3), (32, 64, 1))), {"paddings": 1, "strides": 2})


def sparse_conv3d_inverse_workloads(dtype: DType) -> Iterator[tuple[str, Sample]]:
    target = street_voxels(dtype, 1)
    yield "stride 2, 64 to 32", _inverse_sample(Draws(dtype), target, (2, 2, 2), (64, 32, 1), {"strides": 2})
