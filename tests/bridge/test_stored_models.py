"""The samples stand for the files on users' disks, so they are never rewritten."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from bridge.stored_objects import objects
from compat.spconv_trees import standing_in
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch as pt
import phikernels.torch.nn as sparse_nn

pytestmark = pytest.mark.usefixtures("host_only")


def load(name):
    return torch.load(Path(__file__).parent / name, weights_only=False)


@pytest.fixture
def stored():
    return load("model-0.1.pt")


def test_a_whole_model_from_the_first_release_gives_its_stored_output_and_trains(stored):
    out = stored["model"](stored["input"])
    assert_close(out.features, stored["output"].features)
    assert torch.equal(out.indices, stored["output"].indices)
    out.features.sum().backward()
    assert all(parameter.grad is not None for parameter in stored["model"].parameters())


def test_a_stored_tensor_still_finds_its_way_back_through_inverse_layers(stored):
    out = stored["model"][6](stored["model"][5](stored["middle"]))
    assert_close(out.features, stored["output"].features)


def test_the_other_stored_objects_open(stored):
    fresh = objects()
    assert (stored["algo"], stored["functions"]) == (fresh["algo"], fresh["functions"])
    assert stored["frozen"].thaw().tolist() == [2, 0]
    for name in ("sparse", "ragged"):
        assert type(stored[name]) is type(fresh[name])
        assert torch.equal(stored[name].values, fresh[name].values)


@pytest.fixture(params=["models-0.2.pt", "compat-0.2.pt"])
def sample(request):
    with standing_in():
        yield load(request.param)


def assert_same_tensor(found, expected):
    assert (type(found), found.spatial_shape) == (type(expected), expected.spatial_shape)
    assert_close((found.features, found.indices), (expected.features, expected.indices))


def test_plain_and_folded_models_of_the_second_release_give_their_stored_output(sample):
    for model in sample["models"]:
        model.load_state_dict(model.state_dict())
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_same_tensor(each(sample["input"]), sample["output"])
    for end, expected in sample["ends"]:
        assert_close(end(sample["output"]), expected)
    assert {name: each.__name__ for name, each in sample["names"].items()} == {name: name for name in sample["names"]}


def test_a_stored_folded_model_is_still_folded_and_its_blocks_export(sample):
    head, x = sample["models"][1][0], sample["input"]
    with phi.trace() as calls:
        head(x)
    assert "sparse_conv3d_fused" in [call.key.op for call in calls]
    block, x = head[3], sparse_nn.SparseConvTensor(torch.randn(4, 3), x.indices, x.spatial_shape, x.batch_size)
    assert_close(torch.export.export(block, (x,)).module()(x).features, block(x).features)


def test_tensors_of_the_second_release_find_their_way_back(sample):
    for middle in sample["middles"]:
        assert_same_tensor(sample["models"][0][1](middle), sample["output"])


def test_the_bridges_other_objects_of_the_second_release_open():
    sample = load("models-0.2.pt")
    assert sample["bridge names"] == {name: getattr(pt, name) for name in sample["bridge names"]}
    assert sample["names"] == {name: getattr(sparse_nn, name) for name in sample["names"]}
    assert sample["frozen"].thaw().tolist() == [2, 0]
    assert type(sample["sparse"]) is pt.Sparse and torch.equal(sample["sparse"][0].thaw().T, sample["input"].indices)
    assert type(sample["ragged"]) is pt.Ragged and sample["ragged"].offsets.thaw().tolist() == [0, 1, 4]
    assert sample["voxelizer"](torch.tensor([[1.5, 2.5, 3.5]]))[1].tolist() == [[3, 2, 1]]


def test_the_stand_ins_other_objects_of_the_second_release_open():
    with standing_in():
        sample = load("compat-0.2.pt")
    for module, expected in sample["others"]:
        assert_close(module(sample["input"]).dense(), expected)
    for voxels in (sample["voxels"], sample["voxelizer"].point_to_voxel([[1.5, 2.5, 3.5]])):
        assert voxels[1].numpy().tolist() == [[3, 2, 1]]
    assert sample["table"].query(torch.tensor([3]))[0].tolist() == [30]
