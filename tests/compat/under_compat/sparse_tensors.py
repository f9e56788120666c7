"""Run by pytest under `phikernels.compat`: `SparseTensor` agrees with dense matrices, and PyG takes it."""

import io

import pytest
import torch
import torch_geometric
import torch_sparse
from torch.testing import assert_close
from torch_geometric import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn.models.dimenet import triplets
from torch_sparse import SparseTensor

DENSE = torch.tensor([[0.0, 2, 0, 1], [0, 0, 0, 0], [3, 4, 5, 0]])
MATRIX = SparseTensor.from_dense(DENSE)
EDGES = torch.tensor([[0, 1, 1, 2, 3], [1, 0, 2, 1, 1]])


@pytest.mark.parametrize(
    "index",
    [
        torch.tensor([2, 2, 0, -1]),
        slice(1, None),
        DENSE[:, 1] > 0,
        (..., [3, 0]),
        (slice(2), torch.tensor([], dtype=int)),
    ],
)
def test_selection(index):
    assert_close(MATRIX[index].to_dense(), DENSE[index])


def test_arithmetic():
    x = torch.randn(2, 4, 3)
    assert_close(MATRIX @ x, DENSE @ x)
    assert_close(MATRIX.set_value(None) @ x, (DENSE != 0).float() @ x)
    assert_close((MATRIX @ MATRIX.t()).to_dense(), DENSE @ DENSE.t())
    assert torch_sparse.matmul(MATRIX, torch.ones(4, 1), "max").tolist() == [[2], [0], [5]]
    assert (MATRIX.sum(1).tolist(), MATRIX.min(0).tolist(), MATRIX.mean().item()) == ([3, 0, 12], [3, 2, 5, 1], 3)
    assert_close((x[0, :3, :1] * MATRIX * x[:1, :, 0]).to_dense(), x[0, :3, :1] * DENSE * x[:1, :, 0])
    assert_close(MATRIX.fill_diag(7.0, 1).to_dense(), DENSE.diagonal_scatter(torch.full([3], 7.0), 1))
    assert_close(torch_sparse.cat([MATRIX, MATRIX], (0, 1)).to_dense(), torch.block_diag(DENSE, DENSE))
    assert_close(MATRIX[:, :3].to_symmetric().to_dense(), DENSE[:, :3] + DENSE[:, :3].t())


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16, torch.float64])
def test_scaling_keeps_the_matrixs_dtype(dtype):
    factors = torch.tensor([[3], [1], [0]]).to(dtype)
    assert_close(SparseTensor.from_dense(DENSE / 3).mul(factors).to_dense(), DENSE / 3 * factors.float())


def test_matrices_are_compared_by_their_entries():
    square = MATRIX[:, :3]
    assert MATRIX.clone() == MATRIX and square.to_symmetric().is_symmetric() and not square.is_symmetric()
    assert all(other != MATRIX for other in (MATRIX.set_value(None), MATRIX.fill_value(1), square, 1))


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_scipys_matrices(layout):
    pytest.importorskip("scipy")
    converted = MATRIX.to_scipy(layout)
    assert (converted.format, converted.toarray().tolist()) == (layout, DENSE.tolist())
    assert SparseTensor.from_scipy(converted) == MATRIX


def test_coalesce_sorts_and_reduces():
    index, values = torch.tensor([[1, 0, 1], [0, 2, 0]]), torch.tensor([1.0, 2, 4])
    assert [each.tolist() for each in torch_sparse.coalesce(index, values, 2, 3)] == [[[0, 1], [2, 0]], [2, 5]]
    assert torch_sparse.coalesce(index, values, 2, 3, "min")[1].tolist() == [2, 1]
    assert torch_sparse.coalesce(index, None, 2, 3)[1] is None


def test_it_can_be_saved():
    torch.save(MATRIX, saved := io.BytesIO())
    assert_close(torch.load(io.BytesIO(saved.getvalue())).to_dense(), DENSE)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="row runs from 0 to 3, which does not fit the size 3"):
        SparseTensor.from_edge_index(EDGES, sparse_sizes=(3, 3))
    with pytest.raises(ValueError, match="cannot be multiplied"):
        MATRIX @ torch.ones(5, 2)
    with pytest.raises(AttributeError, match=r"phikernels stands in for torch_sparse.*sample_adj"):
        MATRIX.sample_adj(torch.arange(2), 1)


def test_triplets():
    i, j, k = triplets(EDGES, 4)[2:5]
    assert torch.stack([k, j, i], 1).tolist() == [[2, 1, 0], [3, 1, 0], [0, 1, 2], [3, 1, 2]]


@pytest.mark.parametrize("kind", [nn.GCNConv, nn.GATConv, nn.GraphConv])
def test_a_layer_takes_it_in_place_of_edges(kind):
    layer, x = kind(3, 2), torch.randn(4, 3)
    assert_close(layer(x, SparseTensor.from_edge_index(EDGES.flip(0), sparse_sizes=(4, 4))), layer(x, EDGES))


def test_a_batch_gives_its_graphs_back():
    batch = Batch.from_data_list([Data(adj=MATRIX, num_nodes=3)] * 2)
    assert_close(batch[1].adj.to_dense(), DENSE)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_pyg_keeps_the_paths_that_need_no_torch_sparse():
    graph = torch_geometric.transforms.ToSparseTensor()(Data(edge_index=EDGES, num_nodes=4))
    assert graph.adj_t.layout == torch.sparse_csr
