"""Searches among points. Each side builds its own tree within the timed call."""

from typing import Any

import numpy as np

import phikernels as phi
from phikernels.testing import read_points
from tools.benchmark.frameworks import to_torch
from tools.benchmark.inputs import Inputs, normal
from tools.benchmark.races import OURS, Array, Entrant, Race, Run, Runs, on_host

RADIUS, NEAREST = 0.2, 16
MOLECULES, CUTOFF = 128, 5.0
PICKS, KITTI_POINTS = 2048, 17_238


def _half_scan(inputs: Inputs) -> Array:
    return np.ascontiguousarray(inputs.points[::2, :3], np.float32)


def radius(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    """SciPy measures in float64, so a pair on the edge may differ. The results are compared by their sizes."""
    x = _half_scan(inputs)

    def ours() -> Runs:
        points = inputs.tensor(x)
        return {"cold": Run(lambda: phi.dispatch("radius_pairs", points, radius=RADIUS), lambda p: _count(p.shape[1]))}

    def as_lists() -> Runs:
        from scipy.spatial import cKDTree

        def search() -> Any:
            return cKDTree(x).query_ball_point(x, RADIUS, workers=-1)

        return {"cold": Run(search, lambda lists: _count(sum(map(len, lists))))}

    def as_pairs() -> Runs:
        """Far faster, but it lists each pair in one direction only, in no order."""
        from scipy.spatial import cKDTree

        def search() -> Any:
            return cKDTree(x).query_pairs(RADIUS, output_type="ndarray")

        return {"cold": Run(search, lambda pairs: _count(2 * len(pairs) + len(x)))}

    peers = [Entrant("SciPy query_ball_point", "scipy", as_lists), Entrant("SciPy query_pairs", "scipy", as_pairs)]
    return Race(title, [Entrant(OURS, OURS, ours), *peers], targets, agreement=[1e-4])


def _count(pairs: int) -> list[Array]:
    return [np.array([pairs])]


def nearest(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    """SciPy breaks ties in another way, so the results are compared by their distances."""
    x = _half_scan(inputs)

    def distances(rows: Array) -> list[Array]:
        return [np.linalg.norm(x[rows.reshape(len(x), -1)] - x[:, None], axis=2)]

    def ours() -> Runs:
        points = inputs.tensor(x)
        return {
            "cold": Run(lambda: phi.dispatch("nearest_pairs", points, k=NEAREST), lambda p: distances(p.numpy()[1]))
        }

    def in_scipy() -> Runs:
        from scipy.spatial import cKDTree

        return {"cold": Run(lambda: cKDTree(x).query(x, NEAREST, workers=-1)[1], distances)}

    return Race(title, [Entrant(OURS, OURS, ours), Entrant("SciPy", "scipy", in_scipy)], targets)


def molecules(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    """The molecules have QM9's numbers of atoms, so none reaches the limit of 32 neighbours. Both sides use torch."""
    batch = np.repeat(np.arange(MOLECULES), np.random.default_rng(0).integers(9, 30, MOLECULES))
    arrays = 1.5 * normal((len(batch), 3), "float32"), batch

    def in_order(edges: Any) -> list[Array]:
        return [np.unique(on_host(edges)[0], axis=1)]

    def ours() -> Runs:
        import phikernels.torch as pt

        x, ids = (to_torch(each, inputs.place) for each in arrays)
        search = {"radius": CUTOFF, "limit": 32, "loops": False}
        return {"cold": Run(lambda: pt.radius_pairs(x, None, ids, **search).flip(0), in_order)}

    def in_torch_cluster() -> Runs:
        from torch_cluster import radius_graph

        x, ids = (to_torch(each, inputs.place) for each in arrays)
        return {"cold": Run(lambda: radius_graph(x, CUTOFF, ids), in_order)}

    peer = Entrant("torch_cluster", "torch_cluster", in_torch_cluster)
    return Race(title, [Entrant(OURS, "torch", ours), peer], targets)


def farthest(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    scan = read_points(inputs.folder / "kitti_000008.bin") if inputs.folder else inputs.points[:KITTI_POINTS]
    x = np.ascontiguousarray(scan[:, :3], np.float32)
    picks = min(PICKS, len(x))

    def ours() -> Runs:
        points, counts = inputs.tensor(x), inputs.tensor(np.array([picks]))
        return {"cold": Run(lambda: phi.dispatch("farthest_points", points, counts))}

    def in_torch_cluster() -> Runs:
        from torch_cluster import fps

        points = to_torch(x, inputs.place)
        return {"cold": Run(lambda: fps(points, ratio=(picks - 0.5) / len(x), random_start=False))}

    return Race(
        title, [Entrant(OURS, OURS, ours), Entrant("torch_cluster", "torch_cluster", in_torch_cluster)], targets
    )
