"""Published backbones and their voxelizer, on a KITTI scan. Every step builds all its rulebooks."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from phikernels.testing import read_points, street_scene
from tools.benchmark.frameworks import to_torch
from tools.benchmark.inputs import Inputs, normal
from tools.benchmark.races import OURS, Array, Entrant, Race, Run, Runs, on_host
from tools.benchmark.sparse import allow_spconv_backward

# In metres along x, y, z.
LOW, HIGH = np.array([[0, -40, -3], [70.4, 40, 1]], np.float32)
SCAN_POINTS = 17_238
LAYERS = {OURS: "phikernels.torch.nn", "spconv": "spconv.pytorch", "spconv_triton": "spconv_triton.pytorch"}
# For sites, features and gradients. One ReLU that flips on rounding moves a deep network's gradients far more than its
# features.
AGREEMENT = (0, 1e-4, 2e-2)


def _scan(inputs: Inputs) -> Array:
    if inputs.folder:
        return np.ascontiguousarray(read_points(inputs.folder / "kitti_000008.bin")[:, :3])
    # KITTI's scans face forward, from a sensor 1.7 m above the road.
    xyz = street_scene(points=int(SCAN_POINTS * inputs.scale))[0][:, :3]
    return np.column_stack([abs(xyz[:, 0]), xyz[:, 1], xyz[:, 2] - 1.7]).astype(np.float32)


def voxels(inputs: Inputs, network: Any) -> tuple[Array, list[int]]:
    """Return the shuffled sites of the scan and of its mirror image, as rows of (batch, z, y, x), and their grid."""
    scan, size, clouds = _scan(inputs), np.array(network.voxel_size, np.float32), []
    grid = np.round((HIGH - LOW) / size).astype(int)
    for batch in (0, 1):
        cells = np.floor((scan[:: network.thinning + batch] * [1, (-1) ** batch, 1] - LOW) / size)
        cells = np.unique(cells[((cells >= 0) & (cells < grid)).all(axis=1), ::-1], axis=0)
        clouds.append(np.insert(np.random.default_rng(0).permutation(cells), 0, batch, axis=1))
    sites, (width, height, depth) = np.concatenate(clouds).astype(np.int32), grid.tolist()
    # Pillars have no z. Other grids get one more layer, as the published networks give them.
    return (np.delete(sites, 1, axis=1), [height, width]) if depth == 1 else (sites, [depth + 1, height, width])


def prepare(inputs: Inputs, name: str, entrant: str) -> tuple[Any, Callable[[Any], Any]]:
    """Build a network with seeded weights, and a function that runs a network on sites that no cache has seen."""
    import torch

    from phikernels.torch import clear_cache
    from tools.benchmark import networks

    if entrant == "spconv":
        allow_spconv_backward()
    sparse = importlib.import_module(LAYERS[entrant])
    model, random = getattr(networks, name)(sparse), torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        if weight.ndim > 1:
            weight.data.normal_(0, weight[0].numel() ** -0.5, generator=random)
        else:
            weight.data.uniform_(0.5, 1, generator=random)
    sites, grid = voxels(inputs, model)
    x, indices = (to_torch(each, inputs.place) for each in (normal((len(sites), model.features), np.float32), sites))

    def forward(network: Any) -> Any:
        clear_cache()
        return network(sparse.SparseConvTensor(x, indices.clone(), grid, 2))

    return model.to(x.device), forward


def by_site(result: Any) -> list[Array]:
    """Sort the rows, whose order differs between libraries."""
    sites, features, *gradients = on_host(result)
    order = np.lexsort(sites.T)
    return [sites[order], features[order], *([np.concatenate(gradients, axis=None)] if gradients else [])]


def _training(inputs: Inputs, name: str, entrant: str) -> Runs:
    model, forward = prepare(inputs, name, entrant)

    def step() -> Any:
        model.zero_grad()
        sites, features = forward(model)
        # Each row's weight comes from its site, so the loss does not depend on the order of the rows.
        (features * sites.sum(1, keepdim=True).sin()).mean().backward()
        return sites, features, [each.grad for _, each in sorted(model.named_parameters()) if each.grad is not None]

    return {"step": Run(step, by_site)}


def _inference(inputs: Inputs, name: str, entrant: str) -> Runs:
    import torch

    from phikernels.torch.nn import fold

    model, forward = prepare(inputs, name, entrant)
    model = fold(model.eval()) if entrant == OURS else model.eval()
    return {"step": Run(torch.no_grad()(lambda: forward(model)), by_site)}


def _voxelizer(inputs: Inputs, entrant: str) -> Runs:
    points = _scan(inputs)
    scan = to_torch(np.column_stack([points, normal(points.shape[:1], np.float32)]), "cpu")
    module = importlib.import_module("spconv.pytorch.utils" if entrant == "spconv" else LAYERS[entrant])
    # SECOND's settings: four features, and at most 16,000 voxels of five points.
    voxelize = module.PointToVoxel([0.05, 0.05, 0.1], [*LOW.tolist(), *HIGH.tolist()], 4, 16_000, 5)
    return {"cold": Run(lambda: voxelize(scan))}


def _entrants(runs: Callable[..., Runs], *arguments: Any) -> list[Entrant]:
    needs = {OURS: "torch", "spconv": "spconv"}
    return [Entrant(name, needs[name], functools.partial(runs, *arguments, name)) for name in needs]


def training(title: str, inputs: Inputs, targets: dict[str, float], *, network: str) -> Race:
    return Race(title, _entrants(_training, inputs, network), targets, agreement=AGREEMENT)


def inference(title: str, inputs: Inputs, targets: dict[str, float], *, network: str) -> Race:
    return Race(title, _entrants(_inference, inputs, network), targets, agreement=AGREEMENT[:2])


def voxelizer(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    return Race(title, _entrants(_voxelizer, inputs), targets)
