"""Under torch.compile, torch.func and torch.export, the layers give what an eager call gives, errors included."""

import copy
import dataclasses
import importlib
import io

import pytest
import torch
from bridge.support import BATCH, GRID, on_a_line, strided_network, voxels
from compat.spconv_trees import standing_in
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import phikernels as phi
import phikernels.torch.nn as sparse_nn


@pytest.fixture
def spconv():
    # The compiler looks the modules up by name.
    with standing_in():
        yield importlib.import_module("spconv.pytorch")


@pytest.fixture(params=["nn", "compat"])
def layers(request):
    return sparse_nn if request.param == "nn" else request.getfixturevalue("spconv")


TRANSFORMS = {
    "compile": lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    "vmap": lambda function: lambda x, *sites: torch.vmap(lambda each: function(each, *sites))(x[None])[0],
    "vjp": lambda function: lambda x, *sites: torch.func.vjp(lambda each: function(each, *sites), x)[0],
}
every_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


def line(*columns):
    return torch.tensor([[0, column] for column in columns])


def outcome(function, *arguments):
    try:
        return function(*arguments).tolist()
    except phi.InvalidArgumentError as error:
        return type(error), str(error)


@every_transform
@pytest.mark.parametrize("kind", ["dense", "convolve", "join", "add", "add with broadcasting", "coalesce"])
def test_sites_are_checked_as_in_an_eager_call(transform, kind):
    layer, join = sparse_nn.SubMConv1d(1, 1, 3), sparse_nn.JoinTable()
    use = {
        "dense": lambda x, other: x.dense(),
        "convolve": lambda x, other: layer(x).features,
        "join": lambda x, other: join([other, x]).features,
        "add": lambda x, other: (other + x).features,
        "add with broadcasting": lambda x, other: (other.replace_feature(other.features.repeat(1, 2)) + x).features,
        "coalesce": lambda x, other: x.coalesce().features,
    }[kind]

    def run(features, sites, others):
        return use(*[sparse_nn.SparseConvTensor(features, each, [3], 1) for each in (sites, others)])

    features, transformed = torch.tensor([[1.0], [2.0]]), transform(run)
    cases = [(line(*sites), line(0, 1)) for sites in ((0, 1), (1, 0), (0, -1), (2, 3), (1, 1))]
    cases.append((line(1, 1), line(1, 1)))
    expected = [outcome(run, features, *case) for case in cases]
    assert [outcome(transformed, features, *case) for case in cases] == expected
    assert {type(each) for each in expected} == {list, tuple}


@every_transform
def test_compat_keeps_its_rules_for_repeated_sites(transform, spconv):
    layer = spconv.SubMConv1d(1, 1, 3)

    def run(features, sites):
        x = spconv.SparseConvTensor(features, sites, [3], 1)
        return (layer(x) + x).dense()

    arguments = torch.tensor([[1.0], [2.0], [4.0]]), line(1, 0, 1)
    assert_close(transform(run)(*arguments), run(*arguments))


@every_transform
def test_indices_that_were_edited_in_place_are_added_by_site(transform):
    layer = sparse_nn.SubMConv1d(1, 1, 3)

    def run(features, sites):
        x = layer(sparse_nn.SparseConvTensor(features, sites, [3], 1))
        moved = layer(x)
        moved.indices[:, 1] += 1
        return (x + moved).dense()

    arguments = torch.tensor([[1.0], [2.0]]), line(0, 1)
    assert_close(transform(run)(*arguments), run(*arguments))


@pytest.mark.parametrize("channels_first", [True, False])
def test_dense_keeps_the_samples_of_vmap_apart(layers, channels_first):
    def dense(features):
        return layers.SparseConvTensor(features, indices, GRID, BATCH).dense(channels_first)

    indices, batch = voxels(3)[1], torch.randn(3, 3, 3)
    assert torch.equal(torch.vmap(dense)(batch), torch.stack([dense(each) for each in batch]))


def test_vmap_takes_a_batch_of_sites(layers):
    layer, features = layers.SubMConv1d(1, 1, 3), torch.tensor([[1.0], [2.0]])

    def run(sites):
        x = layers.SparseConvTensor(features, sites, [3], 1)
        return x.dense() + (layer(x) + x).dense()

    batch = torch.stack([line(0, 1), line(2, 0)])
    assert_close(torch.vmap(run)(batch), torch.stack([run(each) for each in batch]))


def test_vmap_takes_a_batch_of_biases():
    layer, x, biases = sparse_nn.SubMConv3d(1, 2, 3), on_a_line([0, 1], [1, 2]), torch.randn(3, 2)

    def run(bias):
        return torch.func.functional_call(layer, {"bias": bias}, x).features

    assert_close(torch.vmap(run)(biases), torch.stack([run(each) for each in biases]))


@pytest.mark.parametrize(
    "rebuild",
    [lambda x: tree_map(torch.clone, x), lambda x: dataclasses.replace(x, features=x.features.clone())],
    ids=["pytree", "dataclass"],
)
def test_a_tensor_that_torch_has_rebuilt_keeps_its_way_back(layers, rebuild):
    model, x = strided_network(layers), layers.SparseConvTensor(*voxels(), GRID, BATCH)
    middle, tail = layers.SparseSequential(*model[:8])(x), layers.SparseSequential(*model[8:])
    rebuilt = rebuild(middle)
    assert type(rebuilt) is type(middle) and rebuilt.features is not middle.features
    assert list(map(type, rebuilt.indice_dict.values())) == list(map(type, middle.indice_dict.values()))
    assert torch.equal(tail(rebuilt).dense(), tail(middle).dense())


def test_writing_to_a_tensors_leaves_changes_that_tensor_and_no_other(layers):
    down, up = layers.SparseConv1d(1, 1, 2, 2, indice_key="down"), layers.SparseInverseConv1d(1, 1, 2, "down")
    with torch.no_grad():
        refilled, untouched, new = (
            down(layers.SparseConvTensor(torch.tensor([[1.0], [2.0]]), line(*columns), [6], 1))
            for columns in ((0, 3), (0, 3), (2, 5))
        )
        expected = up(new).dense(), up(untouched).dense()
        tree_map(torch.Tensor.copy_, refilled, new)
        assert_close((up(refilled).dense(), up(untouched).dense()), expected, rtol=0, atol=0)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    "transform",
    [*TRANSFORMS.values(), lambda function: lambda x: torch.export.export(Calling(function), (x,)).module()(x)],
    ids=[*TRANSFORMS, "export"],
)
def test_a_transform_leaves_a_tensor_that_it_captured_as_it_was(transform):
    x, layer = (
        sparse_nn.SparseConv3d(1, 1, (1, 1, 2), 2)(on_a_line([0, 5], [1, 2])).detach(),
        sparse_nn.SubMConv3d(1, 1, 3),
    )
    assert transform(lambda scale: scale * x.indices[:, 3])(torch.ones(2)).tolist() == [0, 2]
    assert type(x.indices) is torch.Tensor and torch.equal(layer(copy.deepcopy(x)).dense(), layer(x).dense())


def test_a_layers_output_loads_with_the_defaults_of_torch_load(layers):
    down, up = layers.SparseConv3d(3, 2, 2, 2, indice_key="down"), layers.SparseInverseConv3d(2, 1, 2, "down")
    x, file = down(layers.SparseConvTensor(*voxels(), GRID, BATCH)).detach(), io.BytesIO()
    torch.save(x, file)
    assert torch.equal(up(torch.load(io.BytesIO(file.getvalue()))).dense(), up(x).dense())


def test_an_exported_model_takes_and_returns_sparse_tensors_of_any_size(layers):
    members = [layers.SubMConv3d(3, 3, 3, indice_key="fine") for _ in range(2)]
    model = layers.SparseSequential(*members, layers.SparseConv3d(3, 2, 2, 2, indice_key="down"))
    example, other = (layers.SparseConvTensor(*voxels(count), GRID, BATCH) for count in (20, 30))
    count, file = torch.export.Dim.DYNAMIC, io.BytesIO()
    program = torch.export.export(model, (example,), dynamic_shapes=([{0: count}, {0: count}],))
    assert sum("first_rows" in str(node.target) for node in program.graph.nodes) == 1
    torch.export.save(program, file)
    up = layers.SparseInverseConv3d(2, 1, 2, "down")
    found, expected = up(torch.export.load(file).module()(other)), up(model(other))
    assert type(found) is type(expected)
    assert_close((found.features, found.indices), (expected.features, expected.indices))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_submanifold_layer_takes_another_number_of_sites(layers):
    layer = layers.SubMConv3d(3, 2, 3).requires_grad_(False)

    def run(features, indices):
        return layer(layers.SparseConvTensor(features, indices, GRID, BATCH)).features

    other = voxels(30)
    assert_close(torch.jit.trace(run, voxels(20))(*other), run(*other))


def test_a_subclass_may_be_a_dataclass_and_a_pytree_keeps_other_attributes():
    @dataclasses.dataclass(init=False)
    class Labelled(sparse_nn.SparseConvTensor):
        stride: int = 1

    x = Labelled(torch.ones(1, 1), torch.tensor([[0, 0]]), [2], 1)
    x.stride, x.loss = 2, torch.ones(())
    doubled = tree_map(lambda leaf: leaf * 2 if isinstance(leaf, torch.Tensor) else leaf, x)
    assert (type(doubled), doubled.stride, doubled.loss.item()) == (Labelled, 2, 2)
