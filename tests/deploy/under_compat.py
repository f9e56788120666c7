"""Unedited programs for spconv and PyG leave Python. test_stand_ins.py runs this file under `compat`."""

import pytest
import spconv.pytorch as spconv
import torch
from deploy import routes
from deploy.routes import Calling, assert_agree, scan


@pytest.mark.parametrize("route", [routes.onnx_by_torchscript, routes.portable])
def test_repeated_sites(route):
    def run(layers, features, indices):
        return (layers(spconv.SparseConvTensor(features, indices, [12], 1)).dense(),)

    model = Calling(run, spconv.SparseSequential(spconv.SubMConv1d(2, 2, 3), spconv.SparseConv1d(2, 2, 2, 2)))
    exported = route(model, scan(5, (1, 12)), ["sites", "sites"])
    features, sites = scan(9, (1, 12))
    sites[4:7] = sites[:3]
    for inputs in ((features, sites), scan(0, (1, 12))):
        assert_agree(exported, model, inputs)


@pytest.mark.parametrize("route", [routes.onnx, routes.portable])
def test_graph_layers(route):
    layers = pytest.importorskip("torch_geometric.nn")

    def run(gcn, sage, attention, x, src, dst):
        edges = torch.stack([src, dst])
        return (attention(sage(gcn(x, edges), edges), edges),)

    def graph(nodes, edges):
        return torch.randn(nodes, 3), *torch.randint(nodes, (2, edges))

    model = Calling(run, layers.GCNConv(3, 4), layers.SAGEConv(4, 4), layers.GATConv(4, 2, 2, add_self_loops=False))
    exported = route(model, graph(7, 20), ["nodes", "edges", "edges"])
    for inputs in (graph(300, 9000), graph(4, 0)):
        assert_agree(exported, model, inputs)
