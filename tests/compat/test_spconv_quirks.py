"""What the stand-in does where spconv's result is not fixed, and under the things that models do to spconv."""

import copy
import importlib
import pickle

import pytest
import torch
from bridge.support import BATCH, GRID, on_a_line, strided_network, voxels, with_gradients
from compat.spconv_trees import our_tree, standing_in
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import phikernels as phi


def test_a_repeated_row_reads_itself_at_the_centre_and_the_first_row_of_each_neighbour(ours):
    layer = ours.SubMConv3d(1, 1, (1, 1, 3), bias=False)
    layer.weight.data = torch.tensor([100.0, 1.0, 10.0]).reshape(1, 1, 1, 3, 1)
    x = on_a_line([1, 0, 1, 4, 4], [1, 2, 3, 4, 5], ours)
    out = layer(x)
    assert out.features.flatten().tolist() == [201, 12, 203, 4, 5] and torch.equal(out.indices, x.indices)
    assert layer(out).features.flatten().tolist() == [1401, 2022, 1403, 4, 5]


def test_a_layer_has_one_line_of_base_classes(ours):
    names = [base.__name__ for base in ours.SubMConv3d.__mro__[:-2]]
    assert names == ["SubMConv3d", "SparseConvolution", "SparseConvolution", "Windowed", "SparseModule"]


def test_the_tables_and_add_input_go_by_site(ours):
    x, other = on_a_line([0, 1], [1, 2], ours), on_a_line([1, 5], [10, 20], ours)
    layer = ours.SubMConv3d(1, 1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    assert layer(x, other).dense().flatten().tolist() == [1, 12, 0, 0, 0, 20]
    with pytest.raises(phi.InvalidArgumentError, match="same sites"):
        ours.JoinTable()([x, other])


def test_narrow_ids_find_their_voxels():
    gather = our_tree()["spconv.pytorch.utils"].gather_features_by_pc_voxel_id
    features = torch.arange(200.0, requires_grad=True)[:, None]
    assert gather(features, torch.tensor([5, -1], dtype=torch.int8), -7).tolist() == [[5], [-7]]
    assert gather(features.detach(), torch.tensor([199], dtype=torch.uint8)).tolist() == [[199]]


def test_repeated_sites_are_pooled_made_dense_and_removed_by_their_rules(ours):
    x = on_a_line([1, 0, 1], [7, 2, 3], ours)
    assert ours.SparseMaxPool3d((1, 1, 2))(x).features.tolist() == [[7]]
    assert ours.SparseAvgPool3d((1, 1, 2))(x).features.tolist() == [[3.5]]
    assert x.dense().flatten().tolist() == [2, 3, 0, 0, 0, 0]
    assert our_tree()["spconv.pytorch.spatial"].RemoveDuplicate()(x).features.tolist() == [[7], [2]]


def test_repeated_sites_have_the_right_gradients_with_groups_too(ours):
    layer, (features, indices) = ours.SubMConv3d(4, 2, 3, groups=2).double(), voxels(12, 4, torch.float64)

    def run(features, weight):
        x = ours.SparseConvTensor(features, indices // 4, GRID, BATCH)
        return torch.func.functional_call(layer, {"weight": weight}, x).features

    with phi.options(backends=["reference"]):
        assert torch.autograd.gradcheck(run, (features.requires_grad_(), layer.weight), fast_mode=True)
        unrepeated = ours.SparseConvTensor(features[[0, 0]], indices[[0, 0]], GRID, BATCH)
        assert_close(layer(unrepeated).features[:1], layer(unrepeated.select_by_index([0])).features)


def test_a_compiled_model_takes_repeated_sites_too():
    features, indices = voxels()
    # The compiler looks the modules up by name.
    with standing_in():
        spconv = importlib.import_module("spconv.pytorch")
        down, up = spconv.SparseConv3d(3, 2, 2, 2, indice_key="down"), spconv.SparseInverseConv3d(2, 2, 2, "down")
        model = spconv.SparseSequential(spconv.SubMConv3d(3, 3, 3, indice_key="fine"), torch.nn.ReLU(), down, up)

        def run(features, indices):
            return model(spconv.SparseConvTensor(features, indices, GRID, BATCH)).features

        compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
        for sites in (indices, indices // 3):
            assert_close(
                *(with_gradients(each(features.requires_grad_(), sites), features) for each in (compiled, run))
            )


def test_flops_are_those_of_the_pairs(ours):
    layer = ours.SubMConv3d(1, 2, 3, indice_key="key")
    with FlopCounterMode(display=False) as counter:
        layer(on_a_line([0, 1, 4], [1, 2, 3], ours))
    assert counter.get_total_flops() == 2 * 2 * 5


def test_a_programs_own_loader_gets_the_checkpoint_as_it_is(ours, monkeypatch):
    seen = {}

    def load(self, state_dict, prefix, *others):
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *others)
        seen.update({name: tuple(value.shape) for name, value in state_dict.items()})

    monkeypatch.setattr(ours.SparseModule, "_load_from_state_dict", load)
    ours.SparseConv2d(2, 5, 3, record_voxel_count=True).load_state_dict({"weight": torch.zeros(3, 3, 2, 5)})
    assert seen == {"weight": (3, 3, 2, 5), "max_num_voxels_during_training": (1,)}


def test_spconvs_setting_names_the_layout_of_a_checkpoint(ours, monkeypatch):
    monkeypatch.setattr(our_tree()["spconv.constants"], "SAVED_WEIGHT_LAYOUT", "RSCK")
    layer, saved = ours.SubMConv3d(3, 3, 3, bias=False), torch.randn(3, 3, 3, 3, 3)
    layer.load_state_dict({"weight": saved})
    assert torch.equal(layer.weight, saved.permute(4, 0, 1, 2, 3))


def test_an_inverse_layer_follows_an_entry_that_the_program_made(ours):
    x, up = ours.SparseConvTensor(*voxels(), GRID, BATCH), ours.SparseInverseConv3d(3, 2, 2, "key")
    coarse = ours.SparseMaxPool3d(2, indice_key="key")(x)
    data, own = coarse.indice_dict["key"], coarse.select_by_index(torch.arange(len(coarse.features)).flip(0))
    geometry = data.spatial_shape, data.out_spatial_shape, False, data.algo, data.ksize, data.stride, [1] * 3, [0] * 3
    own.indice_dict["key"] = ours.core.IndiceData(own.indices, x.indices, None, None, *geometry)
    assert torch.equal(up(own).features, up(coarse).features)


def test_a_subclass_can_call_the_convolution_with_other_weights_and_an_activation(ours):
    layer, x = ours.SubMConv3d(3, 3, 3, bias=False), ours.SparseConvTensor(*voxels(), GRID, BATCH)
    relu = our_tree()["cumm.tensorview"].gemm.Activation.ReLU
    out = layer._conv_forward(False, x, -layer.weight, None, x, act_type=relu)
    assert_close(out.features, (x.features - layer(x).features).relu())


def test_dense_modules_are_skipped_when_there_are_no_sites(ours):
    x = ours.SparseConvTensor(*voxels(0), GRID, BATCH)
    assert ours.SparseSequential(torch.nn.Linear(3, 5))(x).features.shape == (0, 3)


def test_models_and_tensors_survive_copying_and_pickling():
    with standing_in(), torch.no_grad():
        spconv = importlib.import_module("spconv.pytorch")
        model, x = strided_network(spconv), spconv.SparseConvTensor(*voxels(), GRID, BATCH)
        head, tail = spconv.SparseSequential(*model[:4]), spconv.SparseSequential(*model[4:])
        tail, halfway = pickle.loads(pickle.dumps((copy.deepcopy(tail), copy.deepcopy(head(x)))))
        tail.load_state_dict(tail.state_dict())
        assert torch.equal(tail(halfway).features, model(x).features)


def test_the_hash_table_keeps_a_keys_first_value():
    table = our_tree()["spconv.pytorch.hash"].HashTable(torch.device("cpu"), torch.int64, torch.int64)
    table.insert(torch.tensor([5, 3, 9, 3]), torch.tensor([50, 30, 90, 31]))
    assert table.insert_exist_keys(torch.tensor([9, 4]), torch.tensor([91, 40])).tolist() == [0, 1]
    values, is_absent = table.query(torch.tensor([3, 4, 9, 5, 10]))
    assert (values[~is_absent].tolist(), is_absent.tolist()) == ([30, 91, 50], [False, True, False, False, True])
    assert table.assign_arange_().item() == 3 and table.query(torch.tensor([9, 3]))[0].tolist() == [2, 0]


def test_each_samples_rows_are_listed(ours):
    rows, counts = ours.ops.global_pool_rearrange(torch.tensor([[1, 0], [0, 0], [1, 1]]), 3)
    assert (counts.tolist(), rows[0, :1].tolist(), rows[1, :2].tolist()) == ([1, 2, 0], [1], [0, 2])


def test_kernel_size_1_takes_a_grid_of_other_axes(ours):
    layer, x = ours.SubMConv2d(1, 2, 1, bias=False), on_a_line([0, 3], [1, 2], ours)
    assert_close(layer(x).features, x.features @ layer.weight.view(1, 2))


def test_a_tensor_prints_with_features_of_more_axes(ours):
    x = on_a_line([0, 3], [1, 2], ours)
    x._features = torch.zeros(2, 3, 4)
    assert "2 sites of 3 x 4 channels" in repr(x)


def test_torch_fx_is_refused_with_advice_that_works(ours):
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, ours.SparseModule)

    model, x = torch.nn.Sequential(ours.SubMConv3d(1, 2, 1)), on_a_line([0, 3], [1, 2], ours)
    for traced in (model, lambda features: ours.SparseConvTensor(features, x.indices, x.spatial_shape, 1)):
        with pytest.raises(phi.InvalidArgumentError, match=r"torch\.fx.*on purpose.*is_leaf_module"):
            torch.fx.symbolic_trace(traced)
    assert_close(torch.fx.GraphModule(model, Tracer().trace(model))(x).features, model(x).features)
