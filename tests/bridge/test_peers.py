"""The same weights give the same results as in spconv and PyG."""

import inspect

import pytest
import torch
from bridge.support import BATCH, GRID, graph, in_site_order, strided_network, voxels, with_gradients
from torch.testing import assert_close

import phikernels.torch as pt
import phikernels.torch.nn as sparse_nn
from phikernels.testing import read_points

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def spconv(host_only):
    return pytest.importorskip("spconv.pytorch")


@pytest.fixture
def pyg():
    return pytest.importorskip("torch_geometric.nn")


@pytest.mark.parametrize(
    "name", ["SparseConvTensor", "SparseModule", "SubMConv3d", "SparseConv3d", "SparseInverseConv3d", "SparseMaxPool3d"]
)
def test_constructors_take_spconvs_arguments(spconv, name):
    def arguments(module):
        return [(p.name, p.default) for p in inspect.signature(getattr(module, name).__init__).parameters.values()]

    assert arguments(sparse_nn) == arguments(spconv)


def test_a_seed_gives_spconvs_initial_weights(spconv):
    def state(module):
        torch.manual_seed(1)
        counting = module.SparseConv3d(2, 3, 3, algo=module.ConvAlgo.Native, record_voxel_count=True)
        return module.SparseSequential(strided_network(module), counting).state_dict()

    assert_close(state(sparse_nn), state(spconv))


def assert_same_layers(spconv, build, *tensor):
    """Compares after every layer. spconv stays in training mode, since on the CPU it adds a bias in no other."""
    theirs, ours = build(spconv), build(sparse_nn)
    ours.load_state_dict(theirs.state_dict())
    expected, found = spconv.SparseConvTensor(*tensor), sparse_nn.SparseConvTensor(*tensor)
    with torch.no_grad():
        for position in range(len(ours)):
            expected = spconv.SparseSequential(theirs[position])(expected)
            found = sparse_nn.SparseSequential(ours[position])(found)
            assert found.spatial_shape == expected.spatial_shape
            assert_close(in_site_order(found), in_site_order(expected), rtol=1e-4, atol=1e-4)


def test_every_layer_gives_spconvs_outputs(spconv):
    assert_same_layers(spconv, strided_network, *voxels(200), GRID, BATCH)


def test_uneven_geometries_give_spconvs_outputs(spconv):
    def build(sparse):
        return sparse.SparseSequential(
            sparse.SubMConv3d(3, 4, (3, 1, 5), padding=1, dilation=(2, 1, 1)),
            sparse.SparseConv3d(4, 5, 1),
            sparse.SparseConv3d(5, 2, (3, 2, 1), (2, 1, 1), (1, 0, 0), indice_key="key"),
            sparse.SparseInverseConv3d(2, 3, (3, 2, 1), "key"),
            sparse.SparseConv3d(3, 2, 3, 1, 2, dilation=2),
            sparse.SparseConv3d(2, 4, 1, 2),
        )

    assert_same_layers(spconv, build, *voxels(200), GRID, BATCH)


def test_networks_give_spconvs_outputs_on_the_kitti_frame(spconv, data_dir, example):
    points = torch.from_numpy(read_points(data_dir / "kitti_000008.bin"))
    scan, _ = pt.voxelize(points, voxel_size=(0.05, 0.05, 0.1), origin=(0, -40, -3), grid=(41, 1600, 1408))
    tensor = scan.values[:, 1:].contiguous(), scan.indices.T.int().contiguous(), scan.shape[1:4], 1
    assert len(scan.values) > 10_000
    assert_same_layers(spconv, strided_network, *tensor)

    theirs, ours = (example("sparse_unet").UNet(3, 6, sparse=module) for module in (spconv, sparse_nn))
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        found, expected = ours(sparse_nn.SparseConvTensor(*tensor)), theirs(spconv.SparseConvTensor(*tensor))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_gcn_matches_pyg_in_values_and_gradients(pyg, example):
    gcn, (x, edges) = example("gcn"), graph(30, 120)
    theirs, ours = gcn.GCN(4, 3, conv=pyg.GCNConv).eval(), gcn.GCN(4, 3).eval()
    ours.load_state_dict(theirs.state_dict())
    found = with_gradients(ours(x, *gcn.normalized_edges(edges, 30)), x, *ours.parameters())
    assert_close(found, with_gradients(theirs(x, edges, None), x, *theirs.parameters()))


def test_learned_edge_weights_match_pyg_in_gradients(pyg, example):
    (x, edges), weights = graph(30, 120), torch.rand(120, requires_grad=True)
    theirs, ours = pyg.GCNConv(4, 3, normalize=False), example("gcn").GCNConv(4, 3)
    ours.load_state_dict(theirs.state_dict())
    assert_close(*(with_gradients(layer(x, edges, weights), x, weights) for layer in (ours, theirs)))


def test_a_gat_layer_matches_pyg_in_values_and_gradients(pyg):
    layer, (x, edges) = pyg.GATConv(4, 5, heads=3, add_self_loops=False), graph(30, 70)
    hidden, (src, dst) = layer.lin(x).view(30, 3, 5), edges
    scores = (hidden * layer.att_src).sum(-1)[src] + (hidden * layer.att_dst).sum(-1)[dst]
    weights = pt.segment_softmax(torch.nn.functional.leaky_relu(scores, 0.2), dst, num_segments=30)
    out = pt.graph_send_ue_recv(hidden, weights, src, dst)[0].flatten(1) + layer.bias
    assert_close(*(with_gradients(each, x, *layer.parameters()) for each in (out, layer(x, edges))))
