import copy
import pickle

import pytest
import torch
from compat.spconv_trees import our_tree
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch.nn as sparse
from phikernels.torch.nn import fold

WIDTH = 4


@pytest.fixture(params=["nn", "spconv.pytorch", "spconv"])
def layers(request):
    return sparse if request.param == "nn" else our_tree()[request.param]


def voxels(layers=sparse, ndim=3, repeats=0):
    cells = (torch.rand(2, *[6] * ndim) < 0.4).nonzero().int()
    cells = cells[torch.randperm(len(cells))]
    cells = torch.cat([cells, cells[:repeats]])
    return layers.SparseConvTensor(torch.randn(len(cells), WIDTH), cells, [6] * ndim, 2)


def trained(model):
    for each in model.modules():
        if isinstance(each, nn.BatchNorm1d) and each.track_running_stats:
            each.running_mean.normal_()
            each.running_var.uniform_(0.5, 2)
            for parameter in each.parameters():
                nn.init.normal_(parameter)
    return model.eval()


def unit(layers=sparse):
    return trained(layers.SparseSequential(layers.SubMConv3d(WIDTH, WIDTH, 3), nn.BatchNorm1d(WIDTH), nn.ReLU()))


def assert_same(model, folded, x, **tolerances):
    """Return how often the folded model ran the fused op, and how often a BatchNorm."""
    norms, forward = [], nn.BatchNorm1d.forward
    with torch.no_grad():
        wanted = model(x)
    with pytest.MonkeyPatch.context() as patch, phi.trace() as traced:
        patch.setattr(nn.BatchNorm1d, "forward", lambda *given: norms.append(given) or forward(*given))
        found = folded(x)
    assert (type(found), found.spatial_shape) == (type(wanted), wanted.spatial_shape)
    assert_close(found.indices, wanted.indices)
    assert_close(found.features, wanted.features, **tolerances)
    return sum(record.key.op == "sparse_conv3d_fused" for record in traced), len(norms)


class Block(sparse.SparseModule):
    def __init__(self, layers=sparse):
        super().__init__()
        self.body, self.norm, self.is_residual, self.calls = unit(layers), nn.BatchNorm1d(WIDTH), True, 0

    def forward(self, x):
        self.calls += 1
        with torch.autocast(x.features.device.type, enabled=False):
            out = self.body(x)
        out = out.replace_feature(self.norm(out.features))
        return out + x if self.is_residual else out


def test_each_convolution_takes_its_norm_and_the_original_is_unchanged(layers):
    down = layers.SparseConv3d(WIDTH, WIDTH, 3, 2, 1, groups=2, bias=False, indice_key="down")
    members = Block(layers), down, nn.BatchNorm1d(WIDTH, affine=False), nn.ReLU(), layers.SubMConv3d(WIDTH, 5, 1)
    members += sparse.SparseBatchNorm(5), layers.SparseInverseConv3d(5, 3, 3, "down"), nn.BatchNorm1d(3), nn.Tanh()
    model = trained(layers.SparseSequential(*members))
    before, x = copy.deepcopy(model.state_dict()), voxels(layers)
    folded = fold(model)
    assert assert_same(model, folded, x) == (2, 1)
    assert assert_same(model, model, x) == (0, 5)
    assert_close((model.state_dict(), folded.state_dict()), (before, before), rtol=0, atol=0)
    assert all(each.requires_grad for each in model.parameters())


@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ["SubMConv", "SparseConv", "SparseConvTranspose"])
def test_every_kind_of_convolution_takes_its_norm_even_beside_other_layers(kind, ndim):
    conv, pool = getattr(sparse, f"{kind}{ndim}d")(WIDTH, 5, 3), getattr(sparse, f"SparseMaxPool{ndim}d")(2)
    model = trained(sparse.SparseSequential(conv, nn.BatchNorm1d(5), nn.ReLU(), pool, nn.LayerNorm(5)))
    assert assert_same(model, fold(model), voxels(ndim=ndim), rtol=1e-3, atol=1e-3)[1] == 0


def test_repeated_sites_and_no_sites_under_compat():
    layers = our_tree()["spconv.pytorch"]
    model, x = unit(layers), voxels(layers, repeats=5)
    assert assert_same(model, fold(model), x) == (0, 0)
    assert_same(model, fold(model), x.select_by_index([]))


def test_a_blocks_own_forward_runs_as_written_once_for_each_call(device):
    model, x = trained(Block()), voxels()
    folded = fold(model)
    assert assert_same(model, folded, x) == (1, 1)
    model.is_residual = folded.is_residual = False
    with torch.autocast(device, torch.bfloat16):
        assert assert_same(model, folded, x) == (1, 1)
    assert folded.calls == 2


class Doubling(sparse.SubMConv3d):
    def forward(self, x):
        return super().forward(x + x)


CHANGES = {
    "an edit through data": lambda model: model[0].weight.data.mul_(2),
    "a new bias": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(WIDTH), False)),
    "new statistics": lambda model: model[1].running_var.data.add_(1),
    "another eps": lambda model: setattr(model[1], "eps", 0.5),
    "a checkpoint": lambda model: model.load_state_dict({k: v.abs() for k, v in model.state_dict().items()}),
    "training mode": lambda model: model.train(),
    "a hook": lambda model: model[1].register_forward_hook(lambda module, inputs, out: -out),
    "a hook on the layer": lambda model: model[0].register_forward_hook(lambda module, inputs, out: out + 1),
    "a forward": lambda model: setattr(model[2], "forward", torch.sigmoid),
    "a subclass": lambda model: setattr(model[0], "__class__", Doubling),
    "a norm after the ReLU": lambda model: model.add(model[1]),
    "a second norm": lambda model: setattr(model, "2", model[1]),
    "no statistics": lambda model: setattr(model, "1", nn.BatchNorm1d(WIDTH, track_running_stats=False).eval()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_folded_model_follows_what_is_done_to_it_after_a_call(change):
    model, x = unit(), voxels()
    with torch.inference_mode():
        folded = copy.deepcopy(fold(model))
        assert assert_same(model, folded, x) == (1, 0)
        change(model), change(folded)
        assert_same(model, folded, x)


def test_a_convolution_with_a_call_of_its_own_is_called():
    class Negated(sparse.SubMConv3d):
        def __call__(self, x):
            out = super().__call__(x)
            return out.replace_feature(-out.features)

    x = voxels()
    model = sparse.SparseSequential(Negated(x.features.shape[1], 2, 3), nn.ReLU()).eval()
    assert_close(fold(model)(x).features, model(x).features)


def test_a_copy_of_a_folded_model_is_folded_and_has_its_own_weights():
    model, x = unit(), voxels()
    folded, kept = fold(model), copy.deepcopy(model)
    model[0].weight.data.zero_()
    for each in (folded, pickle.loads(pickle.dumps(folded)), copy.deepcopy(folded), fold(folded)):
        assert assert_same(kept, each, x) == (1, 0)


def test_gradients_and_torch_compile_still_work(prepare):
    model, x = unit(), voxels()
    folded, leaf = fold(model), x.features.clone().requires_grad_()
    outputs = [prepare(each)(x.replace_feature(leaf)).features for each in (model, folded)]
    assert_close(*[torch.autograd.grad(each.sum(), leaf) for each in outputs])


def test_a_model_may_be_pruned_and_hold_its_last_output():
    model, x = unit(), voxels()
    prune.l1_unstructured(model[0], "weight", 0.5)
    model.latest = {"output": model(x)}
    assert_same(model, fold(model), x)


def test_a_folded_model_exports():
    model, x = trained(Block()), voxels()
    assert_close(torch.export.export(fold(model), (x,)).module()(x).features, model(x).features)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_same_dtype(device, dtype):
    model = unit()
    with torch.autocast(device, torch.bfloat16):
        assert assert_same(model, fold(model), voxels().to(dtype), rtol=0.05, atol=0.05) == (1, 0)


def test_a_model_in_training_mode_is_refused():
    model = Block().eval()
    model.norm.train()
    with pytest.raises(phi.InvalidArgumentError, match=r"norm is in training mode; call model.eval\(\)"):
        fold(model)
    with pytest.raises(phi.InvalidArgumentError, match=r"model must be a torch.nn.Module, got dict"):
        fold({})
