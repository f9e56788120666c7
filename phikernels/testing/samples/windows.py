"""The sparse tensors and the windows that convolution and pooling are tried on, and samples of `window_pairs`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import phikernels as phi
from phikernels.core.dtypes import DType
from phikernels.datasets import street_scene
from phikernels.registry.schema import Sample
from phikernels.tensors.base import Tensor
from phikernels.testing.samples.draws import Array, Draws, RandomDraws, scaled

GRID = (2, 5, 6, 7)


class Sites(NamedTuple):
    indices: Array
    grid: tuple[int, ...]

    @property
    def nnz(self) -> int:
        return int(self.indices.shape[1])

    def holding(self, values: Array) -> Tensor:
        return phi.sparse_coo(self.indices, values, (*self.grid, values.shape[1]))


def scattered(draws: Draws, count: int, grid: tuple[int, ...] = GRID, *, ordered: bool = False) -> Sites:
    indices = draws.distinct(count, grid).astype(draws.index_dtype())
    return Sites(indices[:, np.lexsort(indices[::-1])] if ordered else indices, grid)


def far_apart(draws: Draws, grid: tuple[int, ...]) -> Sites:
    """Clusters at both ends of a huge grid and half way down it, where 32-bit flat coordinates wrap round."""
    cluster, zeros = (1, *[2] * (len(grid) - 2), 3), [0] * (len(grid) - 2)
    corners = [(0, 0, *zeros), (0, grid[1] // 2, *zeros), tuple(np.subtract(grid, cluster))]
    indices = np.concatenate([draws.distinct(7, cluster) + np.array(corner)[:, None] for corner in corners], axis=1)
    return Sites(draws.rng.permutation(indices, axis=1).astype(draws.index_dtype()), grid)


def strided_windows(draws: Draws) -> Iterator[tuple[Sites, tuple[int, int, int], dict[str, Any]]]:
    """Sites, kernel sizes and geometry attributes, for every op that makes new sites."""
    yield scattered(draws, 30, ordered=True), (3, 3, 3), {"paddings": 1, "strides": 2}
    yield scattered(draws, 12), (3, 3, 3), {"strides": 1}
    yield scattered(draws, 40), (2, 2, 2), {"strides": 2}
    yield scattered(draws, 25), (1, 2, 3), {"paddings": (0, 1, 2), "dilations": (1, 3, 2), "strides": (2, 1, 3)}
    yield scattered(draws, 20), (3, 1, 2), {"paddings": (2, 0, 1), "dilations": 2, "strides": 2}
    # Strides that skip some sites, and padding that no window can cross.
    yield scattered(draws, 60), (1, 1, 1), {"paddings": 2, "strides": (1, 2, 3)}
    yield scattered(draws, 27, (1, 3, 3, 3)), (3, 3, 3), {"strides": 1}
    yield scattered(draws, 0), (3, 3, 3), {"paddings": 1, "strides": 2}
    # One site, which no window reaches.
    yield Sites(np.array([[0], [0], [0], [4]], np.int32), (1, 1, 1, 5)), (1, 1, 2), {"strides": (1, 1, 2)}
    yield far_apart(draws, (1, 2048, 2048, 2048)), (1, 1, 3), {"paddings": (0, 0, 1), "strides": 1}
    yield far_apart(draws, (3, 2**19, 2**19, 2**19)), (3, 3, 3), {"paddings": 1, "strides": 2}
    yield scattered(draws, 1300, (3, 2, 16, 24)), (1, 2, 2), {"strides": (1, 2, 2)}


def random_sites(draws: RandomDraws, grid: tuple[int, ...]) -> Sites:
    return scattered(draws, draws.size(40), grid, ordered=draws.flag())


def random_window(draws: RandomDraws, axes: int = 3) -> tuple[Sites, tuple[int, ...], dict[str, Any]]:
    """Draw sites, kernel sizes, and attributes under which the kernel fits the grid."""

    def per_axis(least: int, most: int) -> tuple[int, ...]:
        return tuple(draws.pick.randint(least, most) for _ in range(axes))

    sizes, paddings, dilations = per_axis(1, 3), per_axis(0, 2), per_axis(1, 2)
    spans = [gap * (size - 1) + 1 - 2 * pad for size, pad, gap in zip(sizes, paddings, dilations, strict=True)]
    grid = (draws.pick.randint(1, 2), *(max(span, 1) + draws.pick.randint(0, 3) for span in spans))
    window = {"paddings": paddings, "dilations": dilations, "strides": per_axis(1, 3)}
    return random_sites(draws, grid), sizes, window


def street_scan(scale: float) -> tuple[Array, dict[str, Any]]:
    """Generate a street scan, with attributes for `voxelize`. The voxels are 10 cm, and coarser for fewer points."""
    points, _ = street_scene(points=scaled(120_000, scale))
    size = 0.1 / math.sqrt(scale)
    return points, {"voxel_size": size, "origin": points.min(axis=0).tolist(), "grid": (128, 2048, 2048)}


def street_voxels(dtype: DType, channels: int, scale: float = 1) -> Tensor:
    """Voxelize a generated street scan, and give it random features."""
    points, attrs = street_scan(scale)
    with phi.options(backends=["reference"], verify=False):
        voxels, _ = phi.dispatch("voxelize", points, **attrs)
    filled: Tensor = voxels.with_values(Draws(dtype).values(len(voxels.data), channels))
    return filled


def window_pairs(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)

    def sample(sites: Sites, sizes: Any, **window: Any) -> Sample:
        return (sites.holding(draws.values(sites.nnz, 1)),), window | {"kernel_sizes": sizes}

    for grid in ((3, 40), (2, 9, 8), GRID, (2, 3, 4, 3, 5)):
        doubled = tuple(2 * extent - 1 for extent in grid[1:])
        yield sample(scattered(draws, 60, grid), 3, subm=True)
        yield sample(scattered(draws, 30, grid, ordered=True), 3, paddings=1, strides=2)
        yield sample(scattered(draws, 20, grid), 3, paddings=1, strides=2, transposed_shape=doubled)
    grid = (2, 4, 5, 3, 12)
    yield sample(scattered(draws, 300, grid, ordered=True), (3, 1, 3, 11), subm=True, dilations=(2, 1, 1, 1))
    yield sample(scattered(draws, 50, grid), (2, 1, 3, 10), paddings=(0, 2, 1, 4), dilations=(3, 1, 1, 2))
    # Padding that is wider than the kernel, and an output that ends before the last sites reach it.
    yield sample(scattered(draws, 50, grid), (1, 2, 3, 2), paddings=2, strides=3, dilations=2, transposed_shape=6)
    yield sample(scattered(draws, 0, grid), 3, subm=True)
    yield sample(scattered(draws, 0, grid), 2, transposed_shape=5)
    yield sample(far_apart(draws, (2, *[2**14] * 4)), 3, subm=True)
    yield sample(far_apart(draws, (2, *[2**14] * 4)), 2, strides=2)
    # Here a coordinate times the stride passes 32 bits.
    yield sample(far_apart(draws, (2, 2**30, 2**20)), (2, 3), strides=(8, 1), transposed_shape=(2**31 - 1, 2**21))


def window_pairs_at_random(draws: RandomDraws) -> Sample:
    sites, sizes, window = random_window(draws, draws.pick.randint(1, 4))
    kind = draws.pick.choice(["regular", "submanifold", "transposed"])
    if kind == "submanifold":
        sizes, window = tuple(size | 1 for size in sizes), {"dilations": window["dilations"], "subm": True}
    elif kind == "transposed":
        window["transposed_shape"] = tuple(draws.pick.randint(1, 3 * extent + 2) for extent in sites.grid[1:])
    return (sites.holding(draws.features(sites.nnz, 1)),), window | {"kernel_sizes": sizes}


def window_pairs_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    scan = street_voxels(dtype, 4, scale)
    batch, *space = scan.indices.numpy()
    in_time = [batch, np.arange(len(batch), dtype=batch.dtype) % 3, *space]
    x = phi.sparse_coo(np.array(in_time), scan.values, (1, 3, *scan.shape[1:]))
    yield "4-D submanifold", ((x,), {"kernel_sizes": 3, "subm": True})
    yield "4-D stride 2", ((x,), {"kernel_sizes": 3, "paddings": 1, "strides": 2})
    doubled = tuple(2 * extent for extent in scan.shape[1:-1])
    yield "transposed, stride 2", ((scan,), {"kernel_sizes": 2, "strides": 2, "transposed_shape": doubled})
