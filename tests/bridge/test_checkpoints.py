"""Checkpoints whose weights have their axes in the order of spconv 1 or 2.1."""

import gc
import itertools
import weakref

import pytest
import torch
from bridge.support import sparse_tensor, voxels
from torch.testing import assert_close

import phikernels.torch.nn as sparse_nn

AXES = {"KRSC": 0, "RSCK": -1, "RSKC": -2}
# The channels of layers whose weights fit one layout, both of the older ones, and all three.
PLAIN, SQUARE, CUBE = (2, 5), (4, 4), (3, 3)


def network(*channels):
    return torch.nn.ModuleList(sparse_nn.SubMConv3d(*each, 3, bias=False) for each in channels)


def saved_as(model, *layouts):
    pairs = zip(model.state_dict().items(), itertools.cycle(layouts))
    return {key: weight.movedim(0, AXES[layout]).clone() for (key, weight), layout in pairs}


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("channels", list(itertools.permutations([PLAIN, SQUARE, CUBE])))
@pytest.mark.parametrize("assign", [False, True])
def test_one_weight_tells_the_layout_of_the_whole_checkpoint(layout, channels, assign):
    source = network(*channels)
    model, saved = network(*channels).to("meta") if assign else network(*channels), saved_as(source, layout)
    model.load_state_dict(saved, assign=assign)
    assert_close((model.state_dict(), saved), (source.state_dict(), saved_as(source, layout)), rtol=0, atol=0)


@pytest.mark.parametrize("layout", AXES)
def test_a_weight_that_is_shared_is_converted_once(layout):
    source, model = (network(CUBE, CUBE, CUBE, PLAIN) for _ in range(2))
    for layers in (source, model):
        layers[1], layers[2].weight = layers[0], layers[0].weight
    model.load_state_dict(saved_as(source, layout))
    assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_of_spconv_2_1_may_have_two_layouts():
    source, model = (network(SQUARE, PLAIN, PLAIN) for _ in range(2))
    model.load_state_dict(saved_as(source, "RSKC", "KRSC", "RSKC"))
    assert_close(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("layout", ["RSCK", "RSKC"])
def test_a_layout_that_nothing_tells_is_refused_with_advice_that_works(layout):
    network(PLAIN).load_state_dict(saved_as(network(PLAIN), "RSCK"))
    source, model = network(SQUARE), network(SQUARE)
    before = model[0].weight.clone()
    with pytest.raises(RuntimeError, match=r"0.weight .* RSCK and RSKC.*convert_checkpoint.*SAVED_WEIGHT_LAYOUT"):
        model.load_state_dict(saved_as(source, layout))
    assert torch.equal(model[0].weight, before)
    model.load_state_dict(sparse_nn.convert_checkpoint(model, saved_as(source, layout), layout.lower()))
    assert torch.equal(model[0].weight, source[0].weight)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_weight_that_fits_two_layouts_of_its_checkpoint_is_refused_in_any_order(order):
    channels, layouts = ([each[at] for at in order] for each in ([SQUARE, PLAIN, PLAIN], ["RSCK", "RSCK", "RSKC"]))
    with pytest.raises(RuntimeError, match="fits the layouts RSCK and RSKC"):
        network(*channels).load_state_dict(saved_as(network(*channels), *layouts))


def test_an_assigned_weight_has_the_checkpoints_dtype_and_no_layer_outlives_its_load():
    model = network(SQUARE, PLAIN).to("meta")
    model.load_state_dict(saved_as(network(SQUARE, PLAIN).half(), "RSCK"), assign=True)
    assert [layer.weight.dtype for layer in model] == [torch.float16] * 2
    model = network(CUBE)
    model.load_state_dict(model.state_dict())
    alive = weakref.ref(model[0])
    del model
    gc.collect()
    assert alive() is None


def test_a_shape_that_fits_every_layout_is_ours_unless_it_is_converted():
    source, model = network(CUBE), network(CUBE)
    for saved in (source.state_dict(), sparse_nn.convert_checkpoint(model, saved_as(source, "RSCK"))):
        model[0].reset_parameters()
        model.load_state_dict(saved)
        assert torch.equal(model[0].weight, source[0].weight)


@pytest.mark.parametrize(("size", "outputs"), [(1, 5), (1, 2), (3, 5), (3, 1)])
def test_a_checkpoint_of_spconv_1_means_the_same(size, outputs):
    layer, x = sparse_nn.SubMConv3d(2, outputs, size, bias=False), sparse_tensor(*voxels(channels=2))
    saved = torch.randn(size, size, size, 2, outputs)
    layer.load_state_dict({"weight": saved})
    dense = torch.conv3d(x.dense().double(), saved.permute(4, 3, 0, 1, 2).double(), padding=size // 2)
    assert_close(layer(x).features, dense.movedim(1, -1)[tuple(x.indices.T)].float())


def test_a_programs_own_hook_converts_a_checkpoint_only_once():
    layer, saved = sparse_nn.SubMConv3d(2, 5, 3, bias=False), torch.randn(3, 3, 3, 2, 5)
    layer.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(weight=state["weight"].movedim(4, 0)))
    layer.load_state_dict({"weight": saved})
    assert torch.equal(layer.weight, saved.movedim(4, 0))
