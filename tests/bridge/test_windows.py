"""Layers in 1 to 4 dimensions, against a definition that loops over sites and taps."""

import itertools

import pytest
import torch
from bridge.support import BATCH, on_a_line, random_sites, with_gradients
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import phikernels as phi
import phikernels.torch.nn as sparse_nn
from phikernels.torch.nn.pooling import SparseAvgPool, SparseMaxPool

SHAPES = {1: [17], 2: [6, 7], 3: [5, 4, 6], 4: [4, 5, 4, 5]}


@pytest.fixture(autouse=True)
def on_reference():
    with phi.options(backends=["reference"]):
        yield


def random_tensor(ndim, count=14, dtype=torch.float64):
    features = torch.randn(count, 2, dtype=dtype, requires_grad=True)
    return sparse_nn.SparseConvTensor(features, random_sites(count, SHAPES[ndim]), SHAPES[ndim], BATCH)


def pairs_by_definition(layer, x, out_shape):
    """(tap, input row, output site) for each pair."""
    own = set(map(tuple, x.indices.tolist()))
    for (row, (batch, *site)), tap in itertools.product(enumerate(x.indices.tolist()), taps_of(layer)):
        axes = zip(site, tap, layer.stride, layer.padding, layer.dilation, strict=True)
        is_transposed = getattr(layer, "transposed", False)
        out = [i * s - p + t * d if is_transposed else (i + p - t * d) / s for i, t, s, p, d in axes]
        if all(each in range(extent) for each, extent in zip(out, out_shape, strict=True)):
            out_site = (batch, *map(int, out))
            if out_site in own or not layer.subm:
                yield tap, row, out_site


def taps_of(layer):
    return itertools.product(*map(range, layer.kernel_size))


def by_definition(layer, x, out_shape):
    """The output's sites and features."""
    terms = {}
    for tap, row, site in pairs_by_definition(layer, x, out_shape):
        is_convolution = isinstance(layer, sparse_nn.SparseConvolution)
        terms.setdefault(site, []).append(
            layer.weight[:, *tap] @ x.features[row] if is_convolution else x.features[row]
        )
    sites = list(map(tuple, x.indices.tolist())) if layer.subm else sorted(terms)
    reduce = {SparseMaxPool: torch.amax, SparseAvgPool: torch.mean}.get(type(layer), torch.sum)
    return torch.tensor(sites).int(), torch.stack([reduce(torch.stack(terms[site]), 0) for site in sites])


def convolution(ndim, *window, **kind):
    return sparse_nn.SparseConvolution(ndim, 2, 3, *window, bias=False, indice_key="key", dtype=torch.float64, **kind)


LAYERS = {
    "regular": lambda ndim: convolution(ndim, (3, 2, 1, 2)[:ndim], (2, 1, 3, 1)[:ndim], 1, (1, 2, 1, 2)[:ndim]),
    "submanifold": lambda ndim: convolution(ndim, (3, 5, 1, 3)[:ndim], dilation=(2, 1, 1, 1)[:ndim], subm=True),
    "transposed": lambda ndim: convolution(ndim, (3, 2, 2, 1)[:ndim], 2, (1, 0, 2, 0)[:ndim], 2, transposed=True),
    "padded": lambda ndim: convolution(ndim, 2, (3, 2, 1, 2)[:ndim], 0, transposed=True, output_padding=1),
    "cropped": lambda ndim: convolution(ndim, 2, 3, (2, 0, 1, 0)[:ndim], transposed=True),
    "maximum": lambda ndim: SparseMaxPool(ndim, 3, 2, 1, indice_key="key"),
    "mean": lambda ndim: SparseAvgPool(ndim, (2, 3, 2, 1)[:ndim], 2, 1, indice_key="key"),
    "local maximum": lambda ndim: SparseMaxPool(ndim, 3, subm=True),
}
every_layer = pytest.mark.parametrize(("kind", "ndim"), list(itertools.product(LAYERS, SHAPES)))
with_new_sites = [kind for kind in LAYERS if kind not in ("submanifold", "local maximum")]


def with_two_derivatives(out, *leaves):
    first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
    return out, first, torch.autograd.grad(sum((each**2).sum() for each in first), leaves, retain_graph=True)


@every_layer
def test_a_layer_and_two_of_its_derivatives_follow_the_definition(kind, ndim):
    layer, x = LAYERS[kind](ndim), random_tensor(ndim)
    out, leaves = layer(x), (x.features, *layer.parameters())
    sites, features = by_definition(layer, x, out.spatial_shape)
    assert torch.equal(out.indices, sites)
    assert_close(with_two_derivatives(out.features, *leaves), with_two_derivatives(features, *leaves))


@pytest.mark.parametrize("kind", ["transposed", "padded", "cropped"])
def test_a_transposed_layer_equals_the_dense_one(kind):
    layer, x = LAYERS[kind](2), random_tensor(2)
    window = layer.stride, layer.padding, layer.output_padding, 1, layer.dilation
    assert_close(layer(x).dense(), torch.conv_transpose2d(x.dense(), layer.weight.movedim(-1, 0), None, *window))


@pytest.mark.parametrize(("kind", "ndim"), list(itertools.product(with_new_sites, SHAPES)))
@pytest.mark.parametrize("change", ["none", "reversed", "thinned"])
def test_an_inverse_layer_goes_back_along_the_pairs_whatever_became_of_the_rows(kind, ndim, change):
    down, x = LAYERS[kind](ndim), random_tensor(ndim, 8)
    coarse = down(x).detach()
    coarse.features.requires_grad_()
    rows = torch.arange(len(coarse.features))
    kept = (
        coarse if change == "none" else coarse.select_by_index(rows.flip(0) if change == "reversed" else rows % 2 == 0)
    )
    up = getattr(sparse_nn, f"SparseInverseConv{ndim}d")(
        kept.features.shape[1], 2, down.kernel_size, "key", False
    ).double()
    at, expected = dict(zip(map(tuple, kept.indices.tolist()), kept.features, strict=True)), torch.zeros(8, 2).double()
    for tap, row, site in pairs_by_definition(down, x, coarse.spatial_shape):
        if site in at:
            expected[row] += up.weight[:, *tap] @ at[site]
    out, leaves = up(kept), (coarse.features, up.weight)
    assert torch.equal(out.indices, x.indices) and out.spatial_shape == x.spatial_shape
    assert_close(with_two_derivatives(out.features, *leaves), with_two_derivatives(expected, *leaves))


@every_layer
def test_no_sites_give_no_sites_and_zero_gradients(kind, ndim):
    layer, x = LAYERS[kind](ndim), random_tensor(ndim, 0)
    out = layer(x)
    assert out.indices.shape == (0, ndim + 1)
    assert not any(each.any() for each in with_gradients(out.dense(), x.features, *layer.parameters()))


@pytest.mark.parametrize(("kind", "ndim"), list(itertools.product(["regular", "submanifold", "transposed"], [2, 3, 4])))
def test_flop_counter_mode_counts_the_pairs(kind, ndim):
    layer, x = LAYERS[kind](ndim), random_tensor(ndim)
    with FlopCounterMode(display=False) as counter:
        out = layer(x)
        forward = counter.get_total_flops()
        out.features.sum().backward()
    pairs = len(list(pairs_by_definition(layer, x, out.spatial_shape)))
    assert (forward, counter.get_total_flops()) == (2 * 2 * 3 * pairs, 3 * forward)


def network(ndim):
    """A function that uses every way of changing the sites."""

    def named(name, *arguments, **keywords):
        return getattr(sparse_nn, f"{name}{ndim}d")(*arguments, **keywords)

    same, down = named("SubMConv", 2, 2, 3), named("SparseConv", 2, 3, 2, 2, indice_key="key")
    up, spread = named("SparseInverseConv", 3, 2, 2, "key"), named("SparseConvTranspose", 2, 2, 2, 2)

    def run(features, indices):
        x = sparse_nn.SparseConvTensor(features, indices, SHAPES[ndim], BATCH)
        coarse = down(same(x) + x)
        thinned = up(coarse.select_by_index(coarse.indices[:, -1] != 1))
        return sparse_nn.SparseGlobalAvgPool()(SparseAvgPool(ndim, 2)(spread(thinned + x.select_by_index([0, 3]))))

    return run


def test_a_network_compiles_whole():
    run, x = network(2), random_tensor(2, dtype=torch.float32)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_close(*(with_gradients(each(x.features, x.indices), x.features) for each in (compiled, run)))


@pytest.mark.parametrize("ndim", [2, 4])
def test_a_network_runs_under_autocast(ndim, device):
    run, x = network(ndim), random_tensor(ndim, dtype=torch.float32)
    expected = with_gradients(run(x.features, x.indices), x.features)
    with torch.autocast(device, torch.bfloat16):
        out = run(x.features, x.indices)
    assert out.dtype == torch.bfloat16
    assert_close(with_gradients(out.float(), x.features), expected, rtol=0.03, atol=0.01)


def test_global_pooling_reduces_each_sample_and_gives_an_empty_one_zeros():
    features, indices = torch.tensor([[-1.0, 4], [-3, 2], [5, 6]]), torch.tensor([[2, 0], [2, 1], [0, 1]])
    x = sparse_nn.SparseConvTensor(features, indices, [2], 3)
    assert sparse_nn.SparseGlobalMaxPool()(x).tolist() == [[5, 6], [0, 0], [-1, 4]]
    assert sparse_nn.SparseGlobalAvgPool()(x).tolist() == [[5, 6], [0, 0], [-2, 3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sparse_nn.SubMConv2d(1, 1, 3)(x), r"SubMConv2d needs a spatial_shape of 2 axes, got \[1, 1, 6\]"),
        (lambda x: sparse_nn.SparseConv2d(1, 1, (3, 3, 3)), "kernel_size must be one number or two"),
        (lambda x: sparse_nn.SparseConvolution(5, 1, 1), "ndim"),
        (lambda x: sparse_nn.SparseConvolution(2, 1, 1, subm=True, inverse=True), "at most one of"),
        (lambda x: sparse_nn.SparseConvTranspose3d(1, 1, 2, padding=1)(x), "leaves no output"),
        (lambda x: sparse_nn.SparseConv4d(2, 1, 5)(random_tensor(4)), "leaves no output"),
        (lambda x: SparseMaxPool(4, 15, 1, 7)(random_tensor(4)), "past the limit"),
        (lambda x: sparse_nn.SparseConvTranspose1d(2, 1, 2, 2**30)(random_tensor(1, dtype=torch.float32)), "limit"),
        (
            lambda x: sparse_nn.SparseConvTranspose3d(1, 1, 3, 1, (0, 0, 1))(on_a_line([6], [1])),
            r"\[0, 0, 0, 6\], outside",
        ),
    ],
)
def test_bad_input_is_a_clear_error(call, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        call(on_a_line([0, 1], [1, 2]))


@pytest.mark.parametrize("ndim", [2, 4])
def test_a_network_runs_under_torch_func(ndim):
    run, x = network(ndim), random_tensor(ndim, dtype=torch.float32)
    out = run(x.features, x.indices)
    expected = torch.autograd.grad(out.sum(), x.features)[0]
    assert_close(torch.func.grad(lambda features: run(features, x.indices).sum())(x.features), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("ndim", [2, 3])
def test_what_torch_jit_traced_serves_other_sites(ndim):
    model = sparse_nn.SparseSequential(LAYERS["maximum"](ndim), torch.nn.BatchNorm1d(2).double().eval())
    x, other = random_tensor(ndim), random_tensor(ndim)
    model.requires_grad_(False)

    def pool(features, indices):
        return model(sparse_nn.SparseConvTensor(features, indices, SHAPES[ndim], BATCH)).dense()

    traced = torch.jit.trace(pool, (x.features, x.indices))
    assert_close(traced(other.features, other.indices), pool(other.features, other.indices))
