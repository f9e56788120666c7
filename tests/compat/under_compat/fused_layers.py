"""Run by pytest under `phikernels.compat`: PyG's layers give the same results with fusion as without it."""

import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex, nn, utils

import phikernels as phi
from phikernels.torch.reductions import messages
from phikernels_pyg import exposure, fusion

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.", "ignore::torch.jit.TracerWarning")

NODES, WIDTH = 9, 4
EDGES = torch.randint(NODES - 1, (2, 40), generator=torch.Generator().manual_seed(0))
THRESHOLDS = "LEAST_VALUES", "EDGES_PER_NODE", "LEAST_WIDTH", "LEAST_SCORES"


@pytest.fixture(autouse=True)
def on_reference():
    torch.manual_seed(0)
    with phi.options(backends=["reference"]):
        yield


def features(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def compare(run, is_fused=True):
    """Run with fusion forced on, and off."""
    results = []
    for threshold in (0, torch.inf):
        with pytest.MonkeyPatch.context() as patch, phi.trace() as records:
            for name in THRESHOLDS:
                patch.setattr(fusion, name, threshold)
            results.append(run())
        assert any("graph_send" in str(record) for record in records) == (is_fused and not threshold)
    assert_close(*results)


def with_two_derivatives(out, *leaves):
    plain = torch.autograd.grad(out.sin().sum(), leaves, retain_graph=True, materialize_grads=True)
    first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True, materialize_grads=True)
    loss = sum(each.square().sum() for each in first)
    return out, (*first, *plain), torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)


class Layer(nn.MessagePassing):
    def __init__(self, compute, aggr="sum"):
        super().__init__(aggr, node_dim=0)
        self.compute = compute

    def forward(self, x, w=None, edges=EDGES):
        self.inputs = x, edges
        return self.propagate(edges, x=x, w=w)

    def message(self, x_j, w):
        return self.compute(self, x_j, w)


@pytest.fixture(autouse=True)
def layer_gets_lazy_messages(monkeypatch):
    """These tests do with `Messages` what only code that `exposure` has not read could do."""
    read, own = exposure._passes_on, Layer.message.__code__
    monkeypatch.setattr(exposure, "_passes_on", lambda code, names: code is not own and read(code, names))


@pytest.mark.parametrize(
    ("make", "is_fused"),
    [
        (lambda: nn.GCNConv(WIDTH, 3), True),
        (lambda: nn.GCNConv(WIDTH, 3, flow="target_to_source"), True),
        (lambda: nn.SAGEConv(WIDTH, 3, aggr=["mean", "max", "min"]), True),
        (lambda: nn.GATConv(WIDTH, 3, heads=2), True),
        (lambda: nn.TransformerConv(WIDTH, 3, heads=2), True),
        (lambda: nn.ResGatedGraphConv(WIDTH, 3), True),
        (lambda: nn.EdgeConv(torch.nn.Linear(2 * WIDTH, 3)), False),
    ],
)
def test_values_and_two_derivatives(make, is_fused):
    layer, x = make().double(), features(NODES, WIDTH)
    compare(lambda: with_two_derivatives(layer(x, EDGES), x, *layer.parameters()), is_fused)


def test_an_edge_index_between_two_sets_of_nodes():
    layer, x = nn.SAGEConv(WIDTH, 3).double(), (features(NODES, WIDTH), features(12, WIDTH))
    compare(lambda: with_two_derivatives(layer(x, EdgeIndex(EDGES, sparse_size=(NODES, 12))), *x))


@pytest.mark.parametrize("aggr", ["max", "min"])
def test_ties_share_the_gradient_and_so_does_the_zero_that_torch_starts_from(aggr):
    x = (torch.randint(3, (NODES, 16)) - torch.arange(16) % 3).double().requires_grad_()
    compare(lambda: with_two_derivatives(Layer(lambda _, x_j, w: x_j, aggr)(x), x))


def test_an_extreme_that_is_nan_has_a_gradient_of_nan():
    x = features(NODES, WIDTH).detach().index_fill(0, torch.tensor(0), torch.nan).requires_grad_()
    compare(lambda: torch.autograd.grad(Layer(lambda _, x_j, w: x_j, "max")(x).sum(), x)[0].isnan(), is_fused=False)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (3, WIDTH), (1, WIDTH)])
@pytest.mark.parametrize("combine", [torch.mul, lambda x_j, w: w * x_j])
@pytest.mark.parametrize("is_fused", [True, False])
def test_weights(shape, combine, is_fused):
    x, w = features(NODES, 3, WIDTH), features(40, *shape)
    layer = Layer(lambda _, x_j, w: combine(x_j, w) if is_fused else combine(x_j, w).tanh(), "mean")
    compare(lambda: with_two_derivatives(layer(x, w), x, w), is_fused)


def test_a_weight_of_a_wider_type_widens_the_result():
    x, w = torch.randn(NODES, WIDTH, requires_grad=True), features(40, 1)
    compare(lambda: with_two_derivatives(Layer(lambda _, x_j, w: x_j * w)(x, w), x, w)[:2])


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


def doubled_in_place(x):
    return x.mul_(2)


def _read_without_gradient(x_j):
    with torch.inference_mode():
        assert len(x_j.numpy()) == len(x_j.tolist()) == 40
    return x_j.mul_(2)


USES = {
    "in place": lambda x_j, w: (x_j.mul_(w), x_j)[1],
    "through a view": lambda x_j, w: (x_j[:, 0].zero_(), x_j)[1],
    "by assignment": lambda x_j, w: (x_j.__setitem__(slice(5), 1), x_j * w)[1],
    "of the product": lambda x_j, w: (x_j * w).relu_(),
    "of the shape": lambda x_j, w: x_j.unsqueeze_(1),
    "in a Function": lambda x_j, w: Doubled.apply(x_j) + Doubled.apply(x_j * w),
    "in a script": lambda x_j, w: (torch.jit.script(doubled_in_place)(x_j), x_j)[1],
    "compiled": lambda x_j, w: torch.compile(torch.sin, backend="aot_eager")(x_j),
    "read": lambda x_j, w: _read_without_gradient(x_j),
    "with a hook": lambda x_j, w: (x_j * w, x_j.register_hook(lambda grad: 3 * grad))[0],
    "in a list": lambda x_j, w: torch.cat(tensors=[x_j, x_j * w], dim=1),
}


@pytest.mark.parametrize("use", USES)
def test_messages_that_are_put_to_another_use(use):
    x, w = features(NODES, WIDTH), features(40, 1)

    def run():
        out = Layer(lambda _, x_j, w: USES[use](x_j, w))(x, w)
        return out, torch.autograd.grad(out.sin().sum(), (x, w), materialize_grads=True)

    compare(run, is_fused=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edits_messages", [False, True])
def test_edits_of_the_inputs_after_the_gather_change_nothing(mode, edits_messages):
    def compute(layer, x_j, w):
        product, (x, edges) = x_j * w, layer.inputs
        for each in (x, w, edges[0], *[x_j] * edits_messages):
            each.zero_()
        return product

    x, w = features(NODES, WIDTH), features(40, 1)
    with mode():
        compare(lambda: Layer(compute)(x.clone(), w.clone(), EDGES.clone()), not edits_messages)


def test_the_input_and_the_result_may_be_edited_before_the_backward_pass():
    x = features(NODES, WIDTH)

    def run():
        given = x.clone()
        out = Layer(lambda _, x_j, w: x_j * w)(given, x.detach()[EDGES[0]]).relu_()
        given.zero_()
        return with_two_derivatives(out, x)

    compare(run)


@pytest.mark.parametrize(("row", "error"), [(0, "larger than 8"), (1, "invalid 'dim_size'")])
def test_a_bad_edge_is_reported_by_pyg(row, error):
    edges = EDGES.clone()
    edges[row, 0] = NODES
    with pytest.MonkeyPatch.context() as patch, pytest.raises((IndexError, ValueError), match=error):
        for name in THRESHOLDS:
            patch.setattr(fusion, name, 0)
        nn.SAGEConv(WIDTH, 3)(torch.ones(NODES, WIDTH), edges)


def test_narrow_rows_are_gathered_by_our_op(monkeypatch):
    layer, x = Layer(lambda _, x_j, w: x_j.mul_(2).sin()), features(NODES, WIDTH)
    expected = with_two_derivatives(layer(x), x)
    monkeypatch.setattr(fusion, "LEAST_SCORES", 0)
    with phi.trace() as records, torch.autocast("cpu"):
        assert layer(x.half()).dtype == torch.half
    assert [record.key.op for record in records] == ["segment_reduce_grad"]
    assert_close(with_two_derivatives(layer(x), x), expected)
    with pytest.raises(IndexError, match="larger than 8"):
        layer(x, edges=EDGES + 2)


def test_a_hook_can_ask_for_the_gradient_of_the_messages():
    layer, x, kept = nn.GCNConv(WIDTH, 3).double(), features(NODES, WIDTH), []
    layer.register_message_forward_hook(lambda layer, inputs, out: kept.append(out))
    compare(lambda: torch.autograd.grad(layer(x, EDGES).sin().sum(), kept.pop()), is_fused=False)


TRANSFORMS = {
    "vmap": (lambda f, x: torch.vmap(f)(torch.stack([x, -x])), False),
    "jacfwd": (lambda f, x: torch.func.jacfwd(f)(x), False),
    "trace": (lambda f, x: torch.jit.trace(f, x, check_trace=False)(-x), False),
    "compile": (lambda f, x: torch.compile(f, backend="eager", fullgraph=True)(x), False),
    "export": (lambda f, x: torch.export.export(f, (x,)).module()(-x), False),
    "vectorize": (lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True), True),
    "hessian": (lambda f, x: torch.autograd.functional.hessian(lambda x: f(x).sin().sum(), x, vectorize=True), True),
    "checkpoint": (lambda f, x: torch.autograd.grad(checkpoint(f, x, use_reentrant=False).sin().sum(), x), True),
    "third order": (lambda f, x: with_two_derivatives(with_two_derivatives(f(x), x)[1][0], x), True),
}


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GATConv(WIDTH, 3, heads=2, add_self_loops=False).double()

    def forward(self, x):
        return self.layer(x, EDGES)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    (transform, is_fused), model, x = TRANSFORMS[name], Attention(), features(NODES, WIDTH)
    compare(lambda: transform(model, x), is_fused)


@pytest.mark.parametrize("kind", [nn.GCNConv, nn.FeaStConv])
def test_a_scripted_layer_holds_nothing_of_ours(kind):
    layer, x, saved = kind(WIDTH, 3), torch.randn(NODES, WIDTH), io.BytesIO()
    torch.jit.save(script := torch.jit.script(layer), saved)
    assert "phikernels" not in str(script.inlined_graph)
    assert_close(script(x, EDGES), layer(x, EDGES))


def test_small_graphs_are_not_fused_and_large_ones_are():
    for nodes, is_fused in ((100, False), (6000, True)):
        with phi.trace() as records:
            nn.SAGEConv(64, 1)(torch.ones(nodes, 64), torch.randint(nodes, (2, 8 * nodes)))
        assert bool(records) == is_fused


@pytest.mark.parametrize("kind", [nn.SumAggregation, nn.MeanAggregation, nn.MaxAggregation])
@pytest.mark.parametrize("derive", [torch.autograd.functional.jacobian, torch.autograd.functional.hessian])
def test_pointers_keep_vectorised_derivatives(kind, derive):
    def pooled(x):
        out = kind()(x, ptr=torch.tensor([0, 1, 1, 4])).sin()
        return out.sum() if derive is torch.autograd.functional.hessian else out

    x = features(4, 2)
    assert_close(derive(pooled, x, vectorize=True), derive(pooled, x))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which the cuda backend cannot run")
def test_a_gpu_that_no_backend_serves_is_left_to_torch(monkeypatch):
    monkeypatch.setattr("phikernels.torch.memory.devices._dlpack_code", lambda device: 2)
    assert not messages._can_run_on(torch.device("cuda", 0))


def test_replaced_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps(utils.scatter)) is copy.copy(utils.scatter)
