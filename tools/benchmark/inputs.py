"""The scan and the graph: the real ones from a folder, or generated ones of the same shape."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import phikernels as phi
from phikernels.testing import read_points, street_scene
from tools.benchmark.edges import read_edges
from tools.benchmark.races import Array

GRID, ORIGIN, VOXEL_SIZE = (80, 1600, 1600), (-80.0, -80.0, -2.0), 0.1
SCAN_POINTS, GRAPH_NODES, GRAPH_EDGES = 198_130, 37_700, 578_006


def normal(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def power_law_graph(nodes: int, edges: int) -> tuple[Array, Array]:
    """Draw edges, each in both directions, between nodes whose chances fall with a power of their rank."""
    random = np.random.default_rng(0)
    chances = random.permutation(np.arange(1, nodes + 1) ** -0.72)
    first, second = random.choice(nodes, (2, edges // 2), p=chances / chances.sum())
    return np.concatenate([first, second]), np.concatenate([second, first])


@dataclass(frozen=True)
class Inputs:
    folder: Path | None
    place: str
    # Generated inputs are this fraction of the real ones' size.
    scale: float = 1.0

    @functools.cached_property
    def points(self) -> Array:
        if self.folder:
            return read_points(self.folder / "street_scan.npy")
        return street_scene(points=int(SCAN_POINTS * self.scale))[0]

    def sites(self, batch: int = 1) -> Array:
        """Return sorted int32 (batch, z, y, x). Each scan of a batch is turned by another angle."""
        scans = []
        for number in range(batch):
            cosine, sine = np.cos(2 * np.pi * number / batch), np.sin(2 * np.pi * number / batch)
            turned = self.points[:, :3] @ np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])
            voxels, _ = phi.dispatch("voxelize", turned, voxel_size=VOXEL_SIZE, origin=ORIGIN, grid=GRID)
            scans.append(voxels.indices.numpy() + np.array([[number], [0], [0], [0]], np.int32))
        return np.concatenate(scans, axis=1)

    @functools.cached_property
    def graph(self) -> tuple[Array, Array]:
        """Sources and destinations."""
        if not self.folder:
            return power_law_graph(int(GRAPH_NODES * self.scale), int(GRAPH_EDGES * self.scale))
        first, second = read_edges(self.folder / "github_edges.csv")
        return np.concatenate([first, second]), np.concatenate([second, first])

    def tensor(self, array: Array) -> phi.Tensor:
        return phi.tensor(array, place=self.place)
