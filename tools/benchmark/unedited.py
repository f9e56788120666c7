"""PyG's own layers under `compat`, against the same layers with fusion switched off.

PyG stays adapted for the rest of the process, so these rows come last in a table.
"""

import contextlib
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from phikernels import compat
from tools.benchmark.frameworks import to_torch
from tools.benchmark.inputs import Inputs, normal
from tools.benchmark.races import OURS, Entrant, Race, Run, Runs
from tools.benchmark.training import step_of

WIDTH, MOLECULES = 64, 128
LAYERS: dict[str, Callable[[Any], Any]] = {
    "GCN": lambda nn: nn.GCNConv(WIDTH, WIDTH),
    "SAGE": lambda nn: nn.SAGEConv(WIDTH, WIDTH),
    "GAT": lambda nn: nn.GATConv(WIDTH, WIDTH // 4, heads=4),
    "SAGE with max": lambda nn: nn.SAGEConv(WIDTH, WIDTH, aggr="max"),
}


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    fusion = importlib.import_module("phikernels_pyg.fusion")
    with mock.patch.multiple(fusion, LEAST_VALUES=math.inf, LEAST_SCORES=math.inf):
        yield


def _race(title: str, targets: dict[str, float], prepare: Callable[[Any], Callable[[], Any]]) -> Race:
    def runs(entrant: str) -> Runs:
        compat.install("torch_geometric")
        step = prepare(importlib.import_module("torch_geometric.nn"))
        return {"step": Run(step if entrant == OURS else _unfused()(step))}

    return Race(
        title, [Entrant(name, "torch_geometric", functools.partial(runs, name)) for name in (OURS, "PyG")], targets
    )


def _owners() -> Any:
    """Return each atom's molecule. The molecules have QM9's numbers of atoms."""
    return np.repeat(np.arange(MOLECULES), np.random.default_rng(0).integers(9, 30, MOLECULES))


def _chains() -> Any:
    owners = _owners()
    links = np.flatnonzero(owners[1:] == owners[:-1])
    return np.concatenate([[links, links + 1], [links + 1, links]], axis=1)


def layers(title: str, inputs: Inputs, targets: dict[str, float], *, layer: str, on_molecules: bool = False) -> Race:
    def prepare(nn: Any) -> Callable[[], Any]:
        import torch

        edges = to_torch(_chains() if on_molecules else np.stack(inputs.graph), "cpu").long()
        x = to_torch(normal((int(edges.max()) + 1, WIDTH), np.float32), "cpu")
        model = torch.nn.ModuleList([LAYERS[layer](nn) for _ in range(2)])
        return step_of(model, lambda: model[1](model[0](x, edges).relu(), edges), len(x))["step"].call

    return _race(title, targets, prepare)


def schnet(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    """Both sides use our search for neighbours. The atoms come in a new order at each step, and so do the edges."""

    def prepare(nn: Any) -> Callable[[], Any]:
        import torch

        torch.manual_seed(0)
        model, batch = nn.SchNet(num_interactions=3, cutoff=5.0), to_torch(_owners(), "cpu")
        points, steps = 1.5 * to_torch(normal((len(batch), 3), np.float32), "cpu"), itertools.count()

        def step() -> Any:
            order = (batch + torch.rand(len(batch), generator=torch.Generator().manual_seed(next(steps))) / 2).argsort()
            positions = points.clone().requires_grad_()
            model.zero_grad()
            energy = model(order % 8 + 1, positions[order], batch).sum()
            (forces,) = torch.autograd.grad(energy, positions, create_graph=True)
            forces.square().mean().backward()
            return forces, model.embedding.weight.grad

        return step

    return _race(title, targets, prepare)
