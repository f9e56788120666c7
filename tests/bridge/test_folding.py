import copy
import pickle

import pytest
import torch
from compat.spconv_trees import our_tree
from torch import nn
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch.nn as sparse
from phikernels.torch.nn import fold

WIDTH = 4


@pytest.fixture(params=["nn", "compat"])
def layers(request):
    return sparse if request.param == "nn" else our_tree()["spconv.pytorch"]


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


def assert_same(model, folded, x, **tolerances):
    """Return how often the folded model ran the fused op, and how often a BatchNorm."""
    norms, batch_norm = [], nn.functional.batch_norm
    own, other = (x.replace_feature(x.features.clone()) for _ in range(2))
    with torch.no_grad():
        wanted = model(own)
    with pytest.MonkeyPatch.context() as patch, phi.trace() as traced:
        patch.setattr(nn.functional, "batch_norm", lambda *given: norms.append(type(given[0])) or batch_norm(*given))
        found = folded(other)
    assert (type(found), found.spatial_shape) == (type(wanted), wanted.spatial_shape)
    assert_close(found.indices, wanted.indices)
    assert_close((found.features, other.features), (wanted.features, own.features), **tolerances)
    return sum(record.key.op == "sparse_conv3d_fused" for record in traced), norms.count(torch.Tensor)


def replace_feature(x, features):
    """As OpenPCDet does, to support spconv 1."""
    if "replace_feature" in x.__dir__():
        return x.replace_feature(features)
    x.features = features
    return x


class Block(sparse.SparseModule):
    def __init__(self, layers=sparse, skip=None):
        super().__init__()
        self.conv1, self.conv2 = (layers.SubMConv3d(WIDTH, WIDTH, 3, bias=bias) for bias in (False, True))
        self.bn1, self.bn2, self.relu = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)
        self.skip, self.seen, self.calls = skip, [], 0

    def forward(self, x):
        assert x.features.dim() == 2 and isinstance(x, sparse.SparseConvTensor)
        out = self.conv1(x)
        out = replace_feature(out, self.relu(self.bn1(out.features)))
        out = self.conv2(out)
        return self.finish(x, replace_feature(out, self.bn2(out.features)))

    def finish(self, x, out):
        identity = x if self.skip is None else self.skip(x)
        return out.replace_feature(self.relu(out.features + identity.features))


def test_a_backbone_runs_one_op_for_each_convolution_and_the_original_is_unchanged(layers):
    skip = layers.SparseSequential(layers.SubMConv3d(WIDTH, WIDTH, 1), layers.SparseBatchNorm(WIDTH))
    down = layers.SparseConv3d(WIDTH, WIDTH, 3, 2, 1, groups=2, indice_key="down")
    up = layers.SparseInverseConv3d(WIDTH, WIDTH, 3, "down")
    members = Block(layers), down, nn.BatchNorm1d(WIDTH, affine=False), nn.ReLU(), Block(layers, skip), up
    model = trained(layers.SparseSequential(*members, nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.LeakyReLU(0.2)))
    before, x = copy.deepcopy(model.state_dict()), voxels(layers)
    folded = fold(model)
    assert assert_same(model, folded, x) == (5, 0)
    assert assert_same(model[0], folded[0], x) == (2, 0)
    assert assert_same(model, model, x) == (0, 7)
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
    model, x = trained(Block(layers)), voxels(layers, repeats=5)
    assert assert_same(model, fold(model), x) == (0, 0)
    assert_same(model, fold(model), x.select_by_index([]))


class SkipFirst(Block):
    def finish(self, x, out):
        return x.replace_feature(torch.relu(x.features + out.features))


class InPlace(Block):
    def finish(self, x, out):
        features = out.features
        features += x.features
        self.relu(features)
        return out


class UsesAValueTwice(Block):
    def finish(self, x, out):
        return out.replace_feature(out.features.relu() + out.features) + x


class OverwritesAValue(Block):
    def finish(self, x, out):
        return out.replace_feature(self.relu(out.features) + out.features)


class WritesItsInput(Block):
    def finish(self, x, out):
        return out.replace_feature(out.features + self.relu(x.features))


class Branches(Block):
    def finish(self, x, out):
        return out if hasattr(x, "indices") and x.features.sum() < 1e9 else x


class ScalesTheSkip(Block):
    def finish(self, x, out):
        return out.replace_feature(torch.add(out.features, x.features, alpha=2))


class Stores(Block):
    def finish(self, x, out):
        self.seen.append(out)
        return out


class Counts(Block):
    def finish(self, x, out):
        self.calls += 1
        return out


@pytest.mark.parametrize("kind", [SkipFirst, InPlace, UsesAValueTwice, OverwritesAValue])
def test_other_ways_to_write_a_block_are_folded(kind):
    model = trained(kind())
    assert assert_same(model, fold(model), voxels()) == (2, 0)


@pytest.mark.parametrize("kind", [WritesItsInput, Branches, ScalesTheSkip, Stores, Counts])
def test_a_forward_that_does_anything_else_runs_as_written(kind):
    model = trained(kind())
    folded = fold(model)
    assert assert_same(model, folded, voxels()) == (2, 2)
    assert (len(folded.seen), folded.calls) == (len(model.seen), model.calls)


def test_a_norm_without_running_statistics_is_not_folded():
    model = trained(Block())
    model.bn2 = nn.BatchNorm1d(WIDTH, track_running_stats=False).eval()
    assert assert_same(model, fold(model), voxels())[1] == 2


def test_the_folded_model_has_its_own_weights_and_follows_what_is_done_to_it():
    model, other, x = trained(Block()), trained(Block()), voxels()
    folded, kept = fold(model), copy.deepcopy(model)
    model.conv1.weight.data.zero_()
    with torch.inference_mode():
        assert_same(kept, folded, x)
    folded.load_state_dict(other.state_dict())
    for each in (folded, pickle.loads(pickle.dumps(folded)), copy.deepcopy(folded), fold(folded)):
        assert assert_same(other, each, x) == (2, 0)
    assert assert_same(other.double(), folded.double(), x.to(torch.float64)) == (2, 0)
    seen = []
    with folded.bn1.register_forward_hook(lambda *call: seen.append(call)):
        assert_same(other, folded, x.to(torch.float64))
    assert len(seen) == 1
    assert assert_same(other.train(), folded.train(), x.to(torch.float64))[1] == 2


def test_gradients_and_torch_compile_still_work(prepare):
    members = sparse.SubMConv3d(WIDTH, WIDTH, 3), nn.BatchNorm1d(WIDTH), nn.ReLU()
    model, x = trained(sparse.SparseSequential(*members)), voxels()
    folded, leaf = fold(model), x.features.clone().requires_grad_()
    outputs = [prepare(each)(x.replace_feature(leaf)).features for each in (model, folded)]
    assert_close(*[torch.autograd.grad(each.sum(), leaf) for each in outputs])


@pytest.mark.parametrize(("dtype", "fused"), [(torch.float32, 1), (torch.bfloat16, 2)])
def test_autocast_gives_the_same_dtype(device, dtype, fused):
    model = trained(Block())
    with torch.autocast(device, torch.bfloat16):
        assert assert_same(model, fold(model), voxels().to(dtype), rtol=0.05, atol=0.05) == (fused, 0)


def test_a_model_in_training_mode_is_refused():
    model = Block().eval()
    model.bn2.train()
    with pytest.raises(phi.InvalidArgumentError, match=r"bn2 is in training mode; call model.eval\(\)"):
        fold(model)
    with pytest.raises(phi.InvalidArgumentError, match=r"model must be a torch.nn.Module, got dict"):
        fold({})
