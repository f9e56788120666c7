"""SparseConvTensor's own methods and PointToVoxel."""

import numpy as np
import pytest
import torch
from bridge.support import on_a_line, sparse_tensor, voxels

import phikernels as phi
import phikernels.torch as pt
import phikernels.torch.nn as sparse_nn


def listed(x):
    return list(zip(x.indices[:, 3].tolist(), x.features.flatten().tolist(), strict=True))


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        (([1, 5], [10, 20]), [(0, 1), (1, 12), (5, 20)]),
        (([1, 0], [10, 20]), [(0, 21), (1, 12)]),
        (([4], [10]), [(0, 1), (1, 2), (4, 10)]),
        (([5, 3, 0], [10, 20, 30]), [(0, 31), (1, 2), (5, 10), (3, 20)]),
    ],
)
def test_plus_adds_site_by_site(right, expected):
    left, right = on_a_line([0, 1], [1, 2]), on_a_line(*right)
    assert listed(left + right) == listed(sparse_nn.AddTable()([left, right])) == expected


def test_plus_dispatches_nothing_for_the_same_sites():
    x = sparse_tensor(*voxels())
    others = sparse_nn.SubMConv3d(3, 3, 3)(x), sparse_tensor(x.features, x.indices.long())
    with phi.trace() as calls:
        assert all(torch.equal((x + other).features, x.features + other.features) for other in others)
    assert not calls


def test_the_advice_about_repeated_sites_works():
    x, layer = on_a_line([3, 1, 3], [1, 2, 4]), sparse_nn.SparseMaxPool3d(1)
    for refusing in (layer, sparse_nn.SubMConv3d(1, 1, 3), sparse_nn.ToDense()):
        with pytest.raises(phi.InvalidArgumentError, match=r"rows 0 and 2 .* \[0, 0, 0, 3\].* x.coalesce\(\)"):
            refusing(x)
    assert listed(x.coalesce()) == [(3, 5), (1, 2)] and listed(layer(x.coalesce())) == [(1, 2), (3, 5)]


def test_sites_are_checked_again_once_their_rows_were_edited():
    out = sparse_nn.SparseMaxPool3d(1)(on_a_line([0, 1], [1, 2]))
    out.indices[1] = 0
    with pytest.raises(phi.InvalidArgumentError, match="coalesce"):
        sparse_nn.SparseMaxPool3d(1)(out)


def test_a_tensor_is_detached_converted_and_moved_with_its_way_back():
    x = sparse_nn.SparseConv3d(3, 3, 2, 2, indice_key="key")(sparse_tensor(*voxels()))
    up = sparse_nn.SparseInverseConv3d(3, 2, 2, "key")
    assert x.features.requires_grad and not x.detach().features.requires_grad
    assert torch.equal(up(x.detach().cpu().to(x.features.device)).features, up(x).features)
    assert x.to(torch.float64).features.dtype == torch.float64 and x.to(torch.float64).indices.dtype == torch.int32
    moved = x.to("meta")
    assert moved.features.is_meta and moved.indices.is_meta and moved.indice_dict["key"].sites.thaw().is_meta


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
@pytest.mark.parametrize("wrap", [torch.clone, pt.freeze])
def test_narrow_indices_do_not_wrap_round(dtype, wrap):
    top = torch.iinfo(dtype).max
    x = sparse_nn.SparseConvTensor(torch.ones(1, 1), wrap(torch.tensor([[0, top]], dtype=dtype)), [top + 1], 1)
    assert sparse_nn.SparseConvTranspose1d(1, 1, 2, stride=2)(x).indices[:, 1].tolist() == [2 * top, 2 * top + 1]
    beyond = sparse_nn.SparseConvTensor(torch.ones(1, 1), torch.tensor([[0, top + 1]]), [top + 2], 1)
    x.spatial_shape = [top + 2]
    assert (x + beyond).indices[:, 1].tolist() == [top, top + 1]


@pytest.mark.parametrize("shape", [[6.999999], np.float32([7.000001]), torch.tensor([0.7]) / 0.1, [np.uint8(7)]])
def test_a_size_that_was_computed_in_floats_is_rounded(shape):
    x = sparse_nn.SparseConvTensor(torch.ones(1, 1), torch.tensor([[0, 6]]), shape, 1.0)
    assert (x.spatial_shape, x.dense().shape) == ([7], (1, 1, 7))


def pillars(max_voxels=10, max_points=2):
    return sparse_nn.PointToVoxel([0.16, 0.16], [0, -39.68, 69.12, 39.68], 3, max_voxels, max_points)


def test_point_to_voxel_divides_in_float32():
    _, sites, _ = pillars()(torch.tensor([[0.16, -39.68, 0]]))
    assert sites.tolist() == [[0, 1]]


def test_point_to_voxel_keeps_the_first_voxels_and_points():
    points = torch.tensor([[9.0, 0, 1], [-1, 0, 2], [1, 0, 3], [9, 0, 4], [5, 0, 5], [9, 0, 6], [1, torch.nan, 7]])
    held, sites, counts, rows = pillars(2, 2).generate_voxel_with_id(points)
    assert (held[..., 2].tolist(), sites[:, 1].tolist(), counts.tolist()) == ([[1, 4], [3, 0]], [56, 6], [2, 1])
    assert rows.tolist() == [0, -1, 1, 0, -1, 0, -1]
    assert pillars(2, 4)(points[:4], empty_mean=True)[0][..., 2].tolist() == [[1, 4, 2.5, 2.5], [3, 3, 3, 3]]
    assert [each.shape for each in pillars()(points[:0])] == [(0, 2, 3), (0, 2), (0,)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + sparse_tensor(*voxels(channels=1)), "also differ in batch_size or spatial_shape"),
        (lambda x: x + on_a_line([6], [1]), "outside the grid"),
        (lambda x: sparse_nn.sparse_add(x, x.features), "must be a SparseConvTensor, got Tensor"),
        (lambda x: sparse_nn.JoinTable()([x, on_a_line([1, 0], [1, 2])]), "same sites in the same order"),
        (lambda x: x.select_by_index(torch.tensor([True])), r"mask of shape \(2,\)"),
        (lambda x: x.select_by_index([2]), "valid_indices"),
        (
            lambda x: sparse_nn.SparseConvTensor(x.features.cpu().numpy(), x.indices, [1, 1, 6], 1),
            "features must be a torch",
        ),
        (lambda x: sparse_nn.SparseConvTensor(x.features, x.indices, 6, 1), "spatial_shape must be a sequence"),
        (lambda x: sparse_nn.SparseConvTensor(x.features, x.indices, [1, 1, 6], None), "batch_size"),
        (lambda x: sparse_nn.convert_checkpoint(sparse_nn.SubMConv1d(2, 3, 1), {"weight": x.features}), "in RSCK"),
        (lambda x: sparse_nn.SparseConvTensor(x.features, x.indices, [1, 1, 6.5], 1), "spatial_shape must hold int"),
        (lambda x: pillars()(torch.zeros(5, 4)), "num_point_features=3"),
        (lambda x: sparse_nn.PointToVoxel([1, 1], [0, 0, 1], 3, 1, 1), "coors_range_xyz the least"),
        (lambda x: sparse_nn.PointToVoxel([0.0], [0, 1], 3, 1, 1), "at least one voxel"),
    ],
)
def test_bad_input_is_a_clear_error(call, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        call(on_a_line([0, 1], [1, 2]))
