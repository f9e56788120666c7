"""Programs for spconv 1, which use the names at the top of the package."""

import inspect

import numpy as np
import pytest
import torch
from bridge.support import BATCH, GRID, voxels
from compat.spconv_trees import our_tree
from torch.testing import assert_close

import phikernels as phi


@pytest.fixture
def old():
    return our_tree()["spconv"]


def test_the_layers_have_its_weights_and_exchange_checkpoints_with_those_of_spconv_2(old, ours):
    def network(spconv, **keywords):
        down, up = spconv.SparseConv3d(4, 4, 2, 2, indice_key="key"), spconv.SparseInverseConv3d(4, 2, 2, "key")
        return spconv.SparseSequential(spconv.SubMConv3d(3, 4, 3, **keywords), down, up, spconv.SubMConv3d(2, 5, 1))

    first, second, x = network(old, use_hash=False), network(ours), old.SparseConvTensor(*voxels(), GRID, BATCH)
    assert first[0].weight.shape == (3, 3, 3, 3, 4) and isinstance(first[0], old.conv.SparseConvolution)
    for source, target in ((first, second), (network(ours), first)):
        target.load_state_dict(source.state_dict())
        assert_close(target(x).features, source(x).features)


def test_a_constructor_shows_its_arguments(old):
    assert list(inspect.signature(old.SubMConv3d.__init__).parameters)[8:10] == ["bias", "indice_key"]


def test_features_can_be_assigned(old):
    x = old.SparseConvTensor(*voxels(), GRID, BATCH)
    out = old.SubMConv3d(3, 3, 3)(x)
    expected = out.features.relu() + x.features
    out.features = out.features.relu()
    out.features += x.features
    assert torch.equal(out.features, expected)


def test_a_dense_module_in_a_sequence_changes_the_tensor_that_the_caller_holds(old):
    layer, x = old.SubMConv3d(3, 3, 3), old.SparseConvTensor(*voxels(), GRID, BATCH)
    activated = x.replace_feature(x.features.relu())
    out = old.SparseSequential(torch.nn.ReLU(), layer, torch.nn.Tanh())(x)
    assert torch.equal(x.features, activated.features) and torch.equal(out.features, layer(activated).features.tanh())


def test_a_dilated_submanifold_layer_is_centred_and_says_so(old, ours):
    with pytest.warns(UserWarning, match="centred windows"):
        layer = old.SubMConv3d(3, 2, 3, dilation=2)
    same, x = ours.SubMConv3d(3, 2, 3, dilation=2), old.SparseConvTensor(*voxels(300), GRID, BATCH)
    same.load_state_dict(layer.state_dict())
    assert_close(layer(x).features, same(x).features)


def test_a_kernel_of_size_1_ignores_its_stride(old):
    layer, x = old.SparseConv3d(3, 2, 1, stride=2, bias=False), old.SparseConvTensor(*voxels(), GRID, BATCH)
    assert_close(layer(x).features, x.features @ layer.weight[0, 0, 0])


@pytest.mark.parametrize("size", [(3, 1, 3), 3])
def test_a_shared_key_gives_a_layer_the_first_ones_windows_and_says_so(old, size):
    first, second = (old.SubMConv3d(3, 2, each, bias=False, indice_key="shared") for each in ((1, 3, 3), size))
    x, same = old.SparseConvTensor(*voxels(300), GRID, BATCH), old.SubMConv3d(3, 2, (1, 3, 3), bias=False)
    same.weight.data = second.weight.flatten(0, 2)[:9].view_as(same.weight)
    first(x)
    with pytest.warns(UserWarning, match="share an indice_key"):
        assert_close(second(x).features, same(x).features)
    with pytest.raises(phi.InvalidArgumentError, match="indice_key 'shared'"):
        old.SubMConv3d(3, 2, (1, 1, 3), indice_key="shared")(x)


POINTS = np.float32([[0.5, 0.5, 0.25, 1], [9, 0, 0, 2], [3.5, 2.5, 0.5, 3], [0.75, 0.5, 0.75, 5], [1.5, 0.5, 0.5, 7]])
SPACE = [1, 1, 1], [0, 0, 0, 4, 8, 2]


def test_the_voxel_generators_return_a_dictionary_or_a_tuple(old):
    generator = old.utils.VoxelGeneratorV2(*SPACE, max_num_points=3, max_voxels=2)
    found, padded = generator.generate(POINTS), generator.generate_multi_gpu(POINTS, 4)
    assert (generator.grid_size.tolist(), found["voxel_num"], padded["voxel_num"]) == ([4, 8, 2], 2, 3)
    assert found["voxels"][..., 3].tolist() == [[1, 5, 0], [3, 0, 0]]
    assert found["voxel_point_mask"][..., 0].tolist() == [[1, 1, 0], [1, 0, 0]]
    assert padded["coordinates"].tolist() == [[0, 0, 0], [0, 2, 3], [0, 0, 1], [0, 0, 0]]
    held, _, counts = old.utils.VoxelGenerator(*SPACE, 3, full_mean=True).generate(POINTS)
    assert (held[0, :, 3].tolist(), held.dtype, counts.tolist()) == ([1, 5, 3], np.float32, [2, 1, 1])


@pytest.mark.parametrize(("factor", "size", "kept"), [(1, 1, [1]), (2, 1, [1, 7]), (1, 2, [1, 7]), (2, 3, [1, 3, 7])])
def test_block_filtering_drops_the_voxels_of_flat_ground(old, factor, size, kept):
    generator = old.utils.VoxelGeneratorV2(*SPACE, 3, block_filtering=True, block_factor=factor, block_size=size)
    assert generator.generate(POINTS)["voxels"][:, 0, 3].tolist() == kept
    with pytest.raises(phi.InvalidArgumentError, match="block_factor must divide"):
        old.utils.VoxelGeneratorV2(*SPACE, 3, block_filtering=True, block_factor=3)
