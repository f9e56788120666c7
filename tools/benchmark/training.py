"""Whole training steps through the PyTorch bridge: forward, loss, backward and the optimiser's update."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tools.benchmark.frameworks import to_torch
from tools.benchmark.inputs import GRID, Inputs, normal
from tools.benchmark.races import OURS, Entrant, Race, Run, Runs
from tools.benchmark.sparse import allow_spconv_backward

CLASSES = 8


def step_of(model: Any, forward: Callable[[], Any], rows: int) -> Runs:
    """Give every entrant the same weights, which it keeps, so that their scores and gradients can be compared."""
    import torch

    random = torch.Generator().manual_seed(0)
    parameters = [parameter for _, parameter in sorted(model.named_parameters())]
    for parameter in parameters:
        parameter.data.normal_(0, 0.1, generator=random)
    labels, optimizer = torch.randint(CLASSES, (rows,), generator=random), torch.optim.SGD(parameters, lr=0)

    def step() -> Any:
        torch.default_generator.manual_seed(0)
        optimizer.zero_grad()
        scores = forward()
        torch.nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()
        return scores, torch.cat([parameter.grad.flatten() for parameter in parameters])

    return {"step": Run(step)}


def _unet(inputs: Inputs, layers: str) -> Runs:
    """The example's network on the scan. Each step gets sites that are new to it, and builds every rulebook."""
    import importlib
    import itertools

    from examples.sparse_unet import UNet

    if layers.startswith("spconv"):
        allow_spconv_backward()
    module, sites = importlib.import_module(layers), inputs.sites()
    model, x = UNet(4, CLASSES, sparse=module), to_torch(normal((sites.shape[1], 4), np.float32), "cpu")
    indices, steps = to_torch(np.ascontiguousarray(sites.T), "cpu"), itertools.count()

    def forward() -> Any:
        # A shift by the network's total stride changes every coordinate and no result.
        shift = 4 * next(steps)
        grid = [*GRID[:2], GRID[2] + shift]
        return model(module.SparseConvTensor(x, indices + indices.new_tensor([0, 0, 0, shift]), grid, 1))

    return step_of(model, forward, len(x))


def unet(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    ours = Entrant(OURS, "torch", functools.partial(_unet, inputs, "phikernels.torch.nn"))
    return Race(title, [ours, Entrant("spconv", "spconv", functools.partial(_unet, inputs, "spconv.pytorch"))], targets)


def _gcn(inputs: Inputs, entrant: str) -> Runs:
    """The example's network, 64 wide, on the graph. The edges are normalised and prepared beforehand."""
    import torch

    import phikernels.torch as bridge
    from examples.gcn import GCN, GCNConv, normalized_edges

    nodes = int(inputs.graph[0].max()) + 1
    edges, weights = normalized_edges(to_torch(np.stack(inputs.graph), "cpu"), nodes)
    x, conv = to_torch(normal((nodes, 64), np.float32), "cpu"), GCNConv
    graph: tuple[Any, Any] = ([bridge.freeze(index) for index in edges], weights)
    if entrant != OURS:
        from torch_geometric import nn

        conv, graph = functools.partial(nn.GCNConv, normalize=False), (edges, weights)  # type: ignore[assignment]
        if entrant == "PyG CSR":
            graph = (torch.sparse_coo_tensor(edges.flip(0), weights, (nodes, nodes)).to_sparse_csr(), None)
    model = GCN(64, CLASSES, 64, conv)
    return step_of(model, lambda: model(x, *graph), nodes)


def gcn(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    needs = {OURS: "torch", "PyG": "torch_geometric", "PyG CSR": "torch_geometric"}
    return Race(title, [Entrant(name, needs[name], functools.partial(_gcn, inputs, name)) for name in needs], targets)
