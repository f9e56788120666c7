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
from phikernels.testing.samples.draws import Array, Draws, RandomDraws
from phikernels.testing.samples.windows import (
    Sites,
    far_apart,
    random_window,
    scattered,
    street_voxels,
    strided_windows,
)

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


def _coarse(target: Tensor, sizes: tuple[int, ...], window: dict[str, Any]) -> Tensor:
    """Return a tensor on the sites that the window makes of `target`."""
    with phi.options(backends=["reference"], verify=False):
        coarse: Tensor = phi.dispatch("sparse_maxpool", target.astype(np.float32), kernel_sizes=sizes, **window)[0]
    return coarse


def _inverse_sample(
    draws: Draws, target: Tensor, sizes: tuple[int, ...], channels: Channels, window: dict[str, Any]
) -> Sample:
    coarse = _coarse(target, sizes, window)
    x = coarse.with_values(draws.values(len(coarse.data), channels[0]))
    return (x, _kernel(draws, sizes, channels), target), window | {"groups": channels[2]}


def sparse_conv3d_inverse(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for (sites, sizes, window), channels in zip(strided_windows(draws), STRIDED_CHANNELS, strict=True):
        yield _inverse_sample(draws, sites.holding(draws.values(sites.nnz, 2)), sizes, channels, window)

    target = scattered(draws, 30).holding(draws.extreme(30, 1))
    (x, *others), attrs = _inverse_sample(draws, target, (2, 2, 2), (2, 4, 2), {"strides": 2})
    yield (x.with_values(draws.extreme(*x.data.shape)), *others), attrs


def _random_kernel(draws: RandomDraws, sizes: tuple[int, ...]) -> tuple[Array, int, int]:
    """Draw a kernel, and return it with its groups and the channels that it takes."""
    groups = draws.pick.choice([1, 1, 2, 3, 8])
    inputs, outputs = (draws.width() if groups == 1 else draws.pick.choice([1, 1, 2, 5]) for _ in range(2))
    return draws.values(*sizes, inputs, outputs * groups), groups, inputs * groups


def sparse_conv3d_at_random(draws: RandomDraws) -> Sample:
    sites, sizes, window = random_window(draws)
    if draws.flag():
        sizes, window = tuple(size | 1 for size in sizes), {"dilations": window["dilations"], "subm": True}
    kernel, groups, channels = _random_kernel(draws, sizes)
    return (sites.holding(draws.features(sites.nnz, channels)), kernel), window | {"groups": groups}


def sparse_conv3d_inverse_at_random(draws: RandomDraws) -> Sample:
    sites, sizes, window = random_window(draws)
    kernel, groups, channels = _random_kernel(draws, sizes)
    target = sites.holding(draws.features(sites.nnz, 1))
    coarse = _coarse(target, sizes, window)
    return (coarse.with_values(draws.features(len(coarse.data), channels)), kernel, target), window | {"groups": groups}


def sparse_conv3d_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws, x = Draws(dtype), street_voxels(dtype, 32, scale)
    yield "submanifold, 32 to 32", ((x, _kernel(draws, (3, 3, 3), (32, 32, 1))), {"subm": True})
    yield "stride 2, 32 to 64", ((x, _kernel(draws, (3, 3, 3), (32, 64, 1))), {"paddings": 1, "strides": 2})
    yield "depthwise, 32", ((x, _kernel(draws, (3, 3, 3), (32, 32, 32))), {"subm": True, "groups": 32})


def _fused(draws: Draws, sample: Sample, has_residual: bool, relu: bool) -> Sample:
    """Turn a call of `sparse_conv3d` into one of `sparse_conv3d_fused`."""
    (x, kernel), attrs = sample
    residual = draws.values(len(x.data), kernel.shape[4]) if has_residual and attrs.get("subm") else None
    return (x, kernel, draws.values(kernel.shape[4]), residual), {**attrs, "relu": relu}


def sparse_conv3d_fused(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for number, sample in enumerate(sparse_conv3d(dtype)):
        yield _fused(draws, sample, number % 4 != 3, number % 3 != 1)


def sparse_conv3d_fused_at_random(draws: RandomDraws) -> Sample:
    return _fused(draws, sparse_conv3d_at_random(draws), draws.flag(), draws.flag())


def sparse_conv3d_fused_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    name, sample = next(sparse_conv3d_workloads(dtype, scale))
    yield name, _fused(Draws(dtype), sample, True, True)


def sparse_conv3d_inverse_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws, target = Draws(dtype), street_voxels(dtype, 1, scale)
    yield "stride 2, 64 to 32", _inverse_sample(draws, target, (2, 2, 2), (64, 32, 1), {"strides": 2})
    yield "3x3x3, stride 2, 32 to 17", _inverse_sample(draws, target, (3, 3, 3), (32, 17, 1), {"strides": 2})


def _along_shuffled_table(draws: Draws, sample: Sample) -> Sample:
    """Turn a call of `sparse_conv3d` into one of `table_conv`. Its last output row has no pairs."""
    (x, kernel), attrs = sample
    with phi.options(backends=["reference"], verify=False):
        out, rulebook = phi.dispatch("sparse_conv3d", x, kernel, **attrs)
    table = np.ascontiguousarray(draws.rng.permutation(rulebook.numpy(), axis=1), draws.index_dtype())
    return (x.data, kernel, table), {"out_size": len(out.data) + 1, "groups": attrs.get("groups", 1)}


def table_conv(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for (sites, sizes, window), channels in zip(strided_windows(draws), STRIDED_CHANNELS, strict=True):
        yield _along_shuffled_table(draws, _sample(draws, sites, sizes, channels, **window))
    yield (draws.values(3, 2), _kernel(draws, (1, 1, 2), (2, 3, 1)), np.empty((3, 0), np.int32)), {"out_size": 0}


def table_conv_at_random(draws: RandomDraws) -> Sample:
    return _along_shuffled_table(draws, sparse_conv3d_at_random(draws))


def table_conv_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    name, sample = next(sparse_conv3d_workloads(dtype, scale))
    yield name, _along_shuffled_table(Draws(dtype), sample)
