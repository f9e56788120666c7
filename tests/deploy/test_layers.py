"""Sparse layers, exported on one scan and run on others."""

import subprocess
import sys

import pytest
import torch
from deploy import routes
from deploy.routes import Calling, assert_agree, assert_refused, scan

import phikernels.torch as pt
import phikernels.torch.nn as sparse

each_route = pytest.mark.parametrize("route", routes.ROUTES)
SITES = ["sites", "sites"]


def on_grid(grid, *layers, end=lambda y: (y.features, y.indices)):
    def run(network, features, indices):
        return end(network(sparse.SparseConvTensor(features, indices, grid[1:], grid[0])))

    return Calling(run, sparse.SparseSequential(*layers))


class OwnNorm(sparse.SparseModule):
    def __init__(self, conv):
        super().__init__()
        self.conv, self.norm = conv, torch.nn.BatchNorm1d(conv.out_channels)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.conv(x)
        return x.replace_feature(self.norm(x.features))


@each_route
def test_a_grid_of_more_than_2_to_the_31_cells(route):
    grid = (2, 70_000, 70_000, 70_000)
    layers = sparse.SubMConv3d(2, 3, (3, 1, 3)), OwnNorm(sparse.SparseConv3d(3, 2, (1, 2, 3), 2, (0, 0, 1)))
    model = on_grid(grid, *layers)
    run = route(model, scan(9, (2, 4, 4, 4)), SITES)
    for count in (60, 1, 0):
        features, sites = scan(count, (2, 4, 4, 4))
        sites[::2, 1:] += 69_996
        assert_agree(run, model, (features, sites))
    for site in ([0, 0, 0, 70_000], [0, -1, 0, 0], [2, 0, 0, 0]):
        assert_refused(run, (torch.ones(2, 2), torch.tensor([[0, 1, 1, 1], site]).int()), "outside the grid")
    assert_refused(run, (torch.ones(2, 2), torch.ones(2, 4).int()), "repeated")


@each_route
def test_a_u_net_in_two_dimensions_that_ends_dense(route):
    down = sparse.SparseConv2d(2, 4, 2, 2, groups=2, indice_key="down")
    up = sparse.SparseInverseConv2d(4, 2, 2, indice_key="down")
    model = on_grid((2, 7, 8), down, sparse.SparseReLU(), up, end=lambda y: (y.dense(),))
    run = route(model, scan(9, (2, 7, 8)), SITES)
    for count in (40, 0):
        assert_agree(run, model, scan(count, (2, 7, 8)))


class Branches(sparse.SparseModule):
    """Adds tensors that have different sites."""

    def __init__(self):
        super().__init__()
        self.pool, self.up = sparse.SparseMaxPool1d(3, 2, 1), sparse.SparseConvTranspose1d(2, 2, 2, 2)

    def forward(self, x):
        return x + self.up(self.pool(x))


@each_route
def test_pooling_transposing_and_adding_in_one_dimension(route):
    model = on_grid((2, 30), Branches(), end=lambda y: (y.features, y.indices, sparse.SparseGlobalAvgPool()(y)))
    run = route(model, scan(9, (2, 30)), SITES)
    for count in (20, 0):
        assert_agree(run, model, scan(count, (2, 30)))


def test_layers_on_the_same_sites_share_one_rulebook():
    class Looking(sparse.SparseModule):
        def forward(self, x):
            return x.replace_feature(x.features + x.indices[:, :1])

    def sorts(depth):
        model = on_grid((1, 9, 9), *[each for _ in range(depth) for each in (sparse.SubMConv2d(2, 2, 3), Looking())])
        graph = routes.portable(model, scan(9, (1, 9, 9)), SITES).graph
        return sum("aten.sort" in str(node.target) for node in graph.nodes)

    assert sorts(3) == sorts(1)


def test_an_edit_of_the_sites_is_seen_by_the_next_layer():
    class Shifting(sparse.SparseModule):
        def forward(self, x):
            x.indices[:, 1] *= 2
            return x

    model = on_grid((1, 20), sparse.SubMConv1d(2, 2, 3), Shifting(), sparse.SubMConv1d(2, 2, 3))
    assert_agree(routes.portable(model, scan(4, (1, 10)), SITES), model, scan(9, (1, 10)))


@pytest.mark.parametrize("is_training", [False, True])
def test_a_block_that_calls_its_own_norm_exports(is_training):
    blocks = [OwnNorm(sparse.SparseConv3d(2, 2, 2, 2)) for _ in range(2)]
    model = on_grid((1, 8, 8, 8), *blocks).train(is_training)
    run = routes.exported(model, scan(9, (1, 8, 8, 8)), SITES).module()
    for count in (50,) if is_training else (50, 1, 0):
        assert_agree(run, model, scan(count, (1, 8, 8, 8)))


def test_indices_that_were_first_read_in_inference_mode_serve_autograd():
    y = sparse.SparseConv1d(2, 2, 2, 2)(sparse.SparseConvTensor(*scan(4, (1, 8)), [8], 1))
    with torch.inference_mode():
        _ = y.indices
    assert not y.indices.is_inference()


COMPILE_WITHOUT_US = """
import sys, torch
sys.modules["phikernels"] = None
program, cases = torch.export.load("model.pt2"), torch.load("cases.pt")
compiled = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))
for inputs, outputs in cases:
    torch.testing.assert_close(list(compiled(*inputs)), list(outputs))
try:
    compiled(torch.ones(2, 2), torch.tensor([[0, 1], [0, 20]]).int())
except RuntimeError:
    print("refused")
"""


def test_aotinductor_compiles_a_portable_program_without_phikernels(tmp_path):
    model = on_grid((1, 20), sparse.SubMConv1d(2, 2, 3), OwnNorm(sparse.SparseConv1d(2, 2, 2, 2)))
    torch.export.save(pt.portable(routes.exported(model, scan(5, (1, 20)), SITES)), tmp_path / "model.pt2")
    with torch.no_grad():
        torch.save(
            [(inputs, model(*inputs)) for inputs in (scan(12, (1, 20)), scan(0, (1, 20)))], tmp_path / "cases.pt"
        )
    done = subprocess.run([sys.executable, "-c", COMPILE_WITHOUT_US], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "refused\n"), done.stderr


def test_a_compiled_layer_does_not_merge_the_symbols_of_two_grids():
    """Inductor would then refer to a symbol that no input of the graph defines."""
    merged = []

    def backend(graph, inputs):
        sizes = [each.node for each in inputs if isinstance(each, torch.SymInt)]
        merged.extend(size._expr != size.expr for size in sizes if size.hint in (10, 14))
        return graph

    down, layer = sparse.SparseConv2d(2, 2, 2, 2), sparse.SubMConv2d(2, 2, 3)
    compiled = torch.compile(layer, backend=backend)
    for grid in ((1, 12, 16), (1, 20, 28)):
        x = down(sparse.SparseConvTensor(*scan(30, grid), grid[1:], 1))
        torch.testing.assert_close(compiled(x).features, layer(x).features)
    assert merged and not any(merged)


def test_a_grid_whose_size_comes_from_the_sites():
    def run(network, features, indices):
        batch_size, extent = (indices.amax(0) + 2).tolist()
        y = network(sparse.SparseConvTensor(features, indices, [extent], batch_size))
        return y.features, y.indices

    model = Calling(run, sparse.SparseSequential(sparse.SubMConv1d(2, 2, 3), sparse.SparseConv1d(2, 2, 2, 2)))
    assert_agree(routes.portable(model, scan(5, (1, 10)), SITES), model, scan(30, (2, 40)))
