import copy
import inspect
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from bridge.support import BATCH, GRID, random_sites, sparse_tensor, strided_network, voxels, with_gradients
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch as pt
import phikernels.torch.nn as sparse_nn

HERE = Path(__file__).parent


def dense_conv(layer, dense):
    return torch.conv3d(
        dense, layer.weight.movedim(4, 1), layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
    )


def at_sites(dense, x):
    batch, z, y, column = x.indices.long().T
    return dense[batch, :, z, y, column]


@pytest.mark.parametrize(
    "make",
    [
        lambda: sparse_nn.SubMConv3d(4, 6, (3, 1, 5), dilation=(2, 1, 1)),
        lambda: sparse_nn.SubMConv3d(4, 4, 3, groups=4),
        lambda: sparse_nn.SubMConv3d(4, 6, 1, groups=2),
        lambda: sparse_nn.SparseConv3d(4, 6, np.array([3, 2, 3]), [2, 1, 3], (1, 0, 2), groups=2),
        lambda: sparse_nn.SparseConv3d(4, 6, 1, stride=2),
    ],
)
def test_a_convolution_equals_the_dense_one_at_its_sites(make):
    layer, (features, indices) = make().double(), voxels(channels=4, dtype=torch.float64)
    x, leaves = sparse_tensor(features.requires_grad_(), indices), (features, layer.weight, layer.bias)
    with phi.options(backends=["reference"]):
        out = layer(x)
    expected = at_sites(dense_conv(layer, x.dense()), out)
    assert_close(with_gradients(out.features, *leaves), with_gradients(expected, *leaves))


def test_an_inverse_convolution_equals_the_transposed_one_at_the_earlier_sites():
    down, up = sparse_nn.SparseConv3d(3, 4, 3, 2, 1, indice_key="key"), sparse_nn.SparseInverseConv3d(4, 2, 3, "key")
    # On a GPU torch's dense convolutions round float32 to TF32.
    x, down, up = sparse_tensor(*voxels(dtype=torch.float64)), down.double(), up.double()
    out = up(down(x))
    dense = torch.conv_transpose3d(down(x).dense(), up.weight.permute(4, 0, 1, 2, 3), up.bias, 2, 1, (0, 1, 0))
    assert torch.equal(out.indices, x.indices)
    assert out.spatial_shape == GRID
    leaves = down.weight, up.weight
    assert_close(with_gradients(out.features, *leaves), with_gradients(at_sites(dense, x), *leaves))


@pytest.mark.parametrize("stride", [1, 2])
def test_an_inverse_convolution_of_kernel_size_1_restores_the_sites(stride):
    down, up = sparse_nn.SparseConv3d(3, 4, 1, stride, indice_key="key"), sparse_nn.SparseInverseConv3d(4, 2, 1, "key")
    x, down, up = sparse_tensor(*voxels(200, dtype=torch.float64)), down.double(), up.double()
    out, kernel = up(down(x)), up.weight.view(4, 2, 1, 1, 1)
    dense = torch.conv_transpose3d(down(x).dense(), kernel, up.bias, stride, 0, (0, stride - 1, 0))
    assert torch.equal(out.indices, x.indices) and out.spatial_shape == GRID
    assert_close(out.features, at_sites(dense, x))


def test_a_network_with_no_sites_gives_none_and_zero_gradients():
    model = strided_network()
    out = model(sparse_tensor(*voxels(sites=0)))
    out.dense().sum().backward()
    assert (out.features.shape, out.indices.shape) == ((0, 2), (0, 4))
    assert not any(parameter.grad.any() for parameter in model.parameters())
    assert model[3].running_mean.tolist() == [0] * 5


def test_a_network_trains_under_autocast(device):
    model, x = strided_network().eval(), sparse_tensor(*voxels())
    with torch.autocast(device, torch.bfloat16), phi.options(backends=["reference"]):
        out = model(x).features
    assert out.dtype == torch.bfloat16
    found, expected = (with_gradients(each.float(), model[-1].weight) for each in (out, model(x).features))
    assert_close(found, expected, rtol=0.02, atol=0.02)


def test_a_tensor_goes_to_dense_and_back():
    x = sparse_tensor(*voxels())
    dense = x.dense(channels_first=False)
    assert torch.equal(x.dense(), dense.movedim(4, 1))
    assert torch.equal(at_sites(x.dense(), x), x.features)
    assert torch.equal(sparse_nn.SparseConvTensor.from_dense(dense).dense(), x.dense())


def test_sizes_and_indices_come_in_any_integer_type():
    model, (features, indices) = strided_network(), voxels()
    x = sparse_nn.SparseConvTensor(features, indices.long(), np.array(GRID), torch.tensor(BATCH))
    assert torch.equal(model(x).features, model(sparse_tensor(features, indices)).features)


def test_a_residual_is_added_by_operator_or_by_argument():
    layer, x = sparse_nn.SubMConv3d(3, 3, 3), sparse_tensor(*voxels())
    expected = layer(x).features + x.features
    assert_close([(layer(x) + x).features, layer(x, x).features, (x.features + layer(x)).features], [expected] * 3)


def test_a_sequential_names_its_modules():
    model = sparse_nn.SparseSequential(OrderedDict(first=torch.nn.ReLU()), second=torch.nn.Tanh())
    model.add(torch.nn.Identity())
    assert [name for name, _ in model.named_children()] == ["first", "second", "2"]
    assert (len(model), model[-2]) == (3, model.second)


def test_models_and_their_outputs_survive_copying_and_pickling():
    model, x = strided_network(), sparse_tensor(*voxels())
    head, tail = (sparse_nn.SparseSequential(*layers) for layers in (model[:4], model[4:]))
    with torch.no_grad():
        halfway = pickle.loads(pickle.dumps(copy.deepcopy(head)(x)))
        assert torch.equal(pickle.loads(pickle.dumps(tail))(halfway).features, model(x).features)


def test_the_voxel_count_is_recorded_and_need_not_be_in_a_checkpoint():
    layer = sparse_nn.SparseMaxPool3d(1, record_voxel_count=True)
    layer.load_state_dict({})
    for sites in (30, 10):
        layer(sparse_tensor(*voxels(sites)))
    assert layer.state_dict()["max_num_voxels_during_training"].tolist() == [30]


def test_a_stored_state_dict_still_gives_its_outputs(device):
    sample, model = torch.load(HERE / "layers-0.1.pt", map_location=device), strided_network().eval()
    model.load_state_dict(sample["state_dict"])
    assert_close(model(sparse_tensor(sample["features"], sample["indices"])).features, sample["out"])


def public_interface():
    def signature(function):
        parameters = inspect.signature(function).parameters.values()
        return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])

    for module in (pt, sparse_nn):
        for name in module.__all__:
            value = getattr(module, name)
            # Neither is called: `freeze` makes the one, and the other is an enumeration.
            yield f"{module.__name__}.{name}{'' if name in ('FrozenIndex', 'ConvAlgo') else signature(value)}"
            ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("phikernels")]
            for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
                found = getattr(value, member)
                yield f"    .{member}{signature(found) if inspect.isroutine(found) else ''}"


@pytest.mark.usefixtures("host_only")
def test_public_names_and_signatures_do_not_change():
    assert list(public_interface()) == (HERE / "interface.txt").read_text().splitlines()


def with_parameter(name, *shape, size=3):
    layer = sparse_nn.SubMConv3d(3, 2, size)
    setattr(layer, name, torch.nn.Parameter(torch.ones(shape)))
    return layer


def keyed(x, *window):
    return sparse_nn.SubMConv3d(3, 3, *window, indice_key="key")(x)


def pooled(x):
    return sparse_nn.SparseMaxPool3d(2, indice_key="pool")(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sparse_nn.SubMConv3d(3, 3, 3, stride=2), "stride must be 1"),
        (lambda x: sparse_nn.SubMConv3d(3, 3, 2), "odd kernel_size"),
        (lambda x: sparse_nn.SparseConv3d(3, 4, 3, groups=2), "groups=2 must divide"),
        (lambda x: sparse_nn.SparseConv3d(3, 4, (3, 3)), "kernel_size must be one number or three"),
        (lambda x: sparse_nn.SubMConv3d(4, 3, 1)(x), "input has 3 channels, but in_channels is 4"),
        (lambda x: sparse_nn.SubMConv3d(3, 3, 3)(x.features), "must be a SparseConvTensor"),
        (lambda x: sparse_nn.SparseInverseConv3d(3, 3, 2, "other")(pooled(x)), r"'other' is not .* \['pool'\]"),
        (lambda x: sparse_nn.SparseInverseConv3d(3, 3, 3, "pool")(pooled(x)), r"has \[2, 2, 2\]"),
        (lambda x: keyed(keyed(x, (1, 3, 3)), (3, 1, 3)), r"indice_key 'key' is shared .*\[1, 3, 3\].*\[3, 1, 3\]"),
        (lambda x: keyed(keyed(x, 3), 3, 1, 0, 2), "indice_key 'key' is shared"),
        (lambda x: with_parameter("weight", 2, 1, 3, 3, 3)(x), r"weight has shape .* need \(2, 3, 3, 3, 3\)"),
        (lambda x: with_parameter("weight", 2, 3, size=1)(x), r"weight has shape \(2, 3\)"),
        (lambda x: with_parameter("bias", 1)(x), r"bias has shape \(1,\), but out_channels is 2"),
        (lambda x: sparse_tensor(x.features, x.indices[:, 1:]), "indices must be integer rows"),
        (lambda x: pooled(sparse_tensor(x.features, x.indices * 0)), "duplicates"),
        (lambda x: pooled(sparse_tensor(x.features, x.indices - 1)), "outside the grid"),
        (lambda x: sparse_tensor(x.features, x.indices - 1).dense(), "outside the grid"),
        (lambda x: pooled(x.replace_feature(x.features[1:])), "values must have shape"),
        (lambda x: setattr(x, "features", x.features[0]), "features must be a torch tensor of"),
    ],
)
def test_bad_input_is_a_clear_error(call, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        call(sparse_tensor(*voxels()))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_large_weight_gets_the_gradient_of_the_op(create_graph):
    layer, indices = sparse_nn.SubMConv3d(48, 56, 3, bias=False), random_sites(20, [3, 3, 3])
    features = torch.randn(20, 48)
    out = layer(sparse_nn.SparseConvTensor(features, indices, [3, 3, 3], BATCH)).features
    (found,) = torch.autograd.grad(out.square().sum(), layer.weight, create_graph=create_graph)
    kernel = layer.weight.detach().movedim(0, -1).contiguous().requires_grad_()
    plain, _ = pt.sparse_conv3d(pt.Sparse(indices.T, features, (BATCH, 3, 3, 3, 48)), kernel, subm=True)
    assert torch.equal(found, torch.autograd.grad(plain.values.square().sum(), kernel)[0].movedim(-1, 0))
    assert found.is_contiguous() == (found.is_cpu and not create_graph)
