import pytest
import torch
from bridge.support import sparse_tensor, voxels, with_gradients
from torch.nn import functional
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch.nn as sparse_nn


def sample_by_sample(x, normalise):
    out = torch.empty_like(x.features)
    for sample in range(x.batch_size):
        rows = x.indices[:, 0] == sample
        out[rows] = normalise(x.features[rows].T[None])[0].T
    return out


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_norm_equals_torchs_on_each_samples_own_sites(groups, prepare):
    norm, x = sparse_nn.SparseGroupNorm(groups, 6), sparse_tensor(*voxels(channels=6))
    leaves = x.features.requires_grad_(), *map(torch.nn.init.normal_, norm.parameters())
    expected = sample_by_sample(x, lambda each: functional.group_norm(each, groups, norm.weight, norm.bias))
    found = (prepare(norm) if groups == 2 else norm)(x).features
    assert_close(with_gradients(found, *leaves), with_gradients(expected, *leaves), rtol=1e-4, atol=1e-5)


def test_instance_norm_equals_torchs_and_has_no_parameters():
    norm, x = sparse_nn.SparseInstanceNorm(3), sparse_tensor(*voxels())
    assert_close(sparse_nn.SparseSequential(norm)(x).features, sample_by_sample(x, functional.instance_norm))
    assert not norm.state_dict()
    assert list(sparse_nn.SparseInstanceNorm(3, affine=True).state_dict()) == ["weight", "bias"]


def test_half_types_samples_of_one_site_and_empty_samples():
    features = torch.tensor([[1000.0], [7], [3000]], dtype=torch.float16)
    x = sparse_nn.SparseConvTensor(features, torch.tensor([[0, 0], [2, 0], [0, 1]]), [2], 4)
    norm = sparse_nn.SparseInstanceNorm(1)
    assert_close(norm(x).features, features.new_tensor([[-1], [0], [1]]))
    assert norm(x.select_by_index([])).features.shape == (0, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sparse_nn.SparseGroupNorm(2, 3), "num_groups=2 must divide num_channels=3"),
        (lambda x: sparse_nn.SparseInstanceNorm(0), "num_features"),
        (lambda x: sparse_nn.SparseInstanceNorm(2)(x), "input has 3 channels, but the layer has 2"),
        (lambda x: sparse_nn.SparseInstanceNorm(3)(x.features), "must be a SparseConvTensor"),
        (lambda x: sparse_nn.SparseInstanceNorm(3)(sparse_tensor(x.features, x.indices + 1)), "range"),
    ],
)
def test_bad_input_is_a_clear_error(call, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        call(sparse_tensor(*voxels()))
