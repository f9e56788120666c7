"""Built-in ops in PyTorch, against torch's own functions."""

import pytest

torch = pytest.importorskip("torch")
flop_counter = pytest.importorskip("torch.utils.flop_counter")
pt = pytest.importorskip("phikernels.torch")

SITES = torch.tensor([[2, 0, 2, 1], [2, 1, 0, 1]])


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True) for shape in shapes]


def with_ours(values, y):
    left, right = pt.split(pt.sparse_matmul(pt.Sparse(SITES, values, (3, 3)), y), sections=[1, -1], axis=1)
    total = pt.full(shape=y.shape, value=0.5, dtype=y.dtype, place=y.device)
    pt.add_(total, pt.concat([right.sin(), left], axis=1))
    return total * total


def with_torchs(values, y):
    product = values.new_zeros(3, 3).index_put(tuple(SITES), values) @ y
    return (0.5 + torch.cat([product[:, 1:].sin(), product[:, :1]], 1)) ** 2


def with_gradients(function, inputs, order):
    results = [function(*inputs)]
    for _ in range(order):
        results = torch.autograd.grad(sum(each.sin().sum() for each in results), inputs, create_graph=order > 1)
    return results


@pytest.mark.parametrize("order", [0, 1, 2])
def test_values_and_two_orders_of_gradient_are_torchs(order):
    inputs = leaves(4, (3, 5))
    torch.testing.assert_close(with_gradients(with_ours, inputs, order), with_gradients(with_torchs, inputs, order))


def test_one_compiled_graph_serves_every_width():
    compiled = torch.compile(with_ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for width, stance in ((5, "default"), (8, "fail_on_recompile")):
        inputs = leaves(4, (3, width))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(compiled, inputs, 1), with_gradients(with_torchs, inputs, 1))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("order", [1, 2])
def test_a_fixed_sparse_matrix_of_torchs_acts_as_the_dense_one(layout, order):
    dense, inputs = torch.tensor([[0.0, 2, 0], [3, 0, 4]], dtype=torch.float64), leaves((3, 5))
    found = with_gradients(lambda y: pt.sparse_matmul(dense.to_sparse(layout=layout), y), inputs, order)
    torch.testing.assert_close(found, with_gradients(dense.matmul, inputs, order))


@pytest.mark.parametrize(("is_trained", "products"), [(True, 3), (False, 2)])
def test_only_a_matrix_that_is_trained_has_its_gradient_computed(is_trained, products):
    values, y = leaves(4, (3, 5))
    with flop_counter.FlopCounterMode(display=False) as counter:
        pt.sparse_matmul(pt.Sparse(SITES, values.requires_grad_(is_trained), (3, 3)), y).sum().backward()
    assert counter.get_total_flops() == products * 2 * 4 * 5


SRC, DST = torch.tensor([0, 1, 2, 3, 1, 2]), torch.tensor([1, 1, 0, 0, 1, 1])


@pytest.mark.parametrize("message_op", ["mul", "add"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 5), (2, 5)])
@pytest.mark.parametrize(("pool_type", "reduce"), [("SUM", "sum"), ("MEAN", "mean"), ("MAX", "amax")])
def test_weighted_messages_have_torchs_first_and_second_derivatives_at_ties(pool_type, reduce, shape, message_op):
    def ours(x, weight):
        return pt.graph_send_ue_recv(x, weight, SRC, DST, pool_type=pool_type, message_op=message_op)[0]

    def torchs(x, weight):
        messages = getattr(torch, message_op)(x[SRC], weight)
        ends = DST[:, None, None].expand_as(messages)
        return torch.zeros_like(x).scatter_reduce(0, ends, messages, reduce, include_self=False)

    # No message is 0, where torch would count the zero that it started from as one of the ties.
    inputs = [(1.0 + (each > 0).double()).requires_grad_() for each in leaves((4, 2, 5), (6, *shape))]
    for order in (1, 2):
        torch.testing.assert_close(with_gradients(ours, inputs, order), with_gradients(torchs, inputs, order))


def test_a_segments_softmax_has_torchs_second_derivative_beside_masked_scores():
    mask, inputs = torch.tensor([[0], [-torch.inf], [0], [0], [0], [0]]), leaves((6, 2))
    found = with_gradients(lambda x: pt.segment_softmax(x + mask, torch.arange(6) // 3, num_segments=2), inputs, 2)
    torch.testing.assert_close(
        found, with_gradients(lambda x: (x + mask).view(2, 3, 2).softmax(1).view(6, 2), inputs, 2)
    )


def test_fixed_edge_weights_get_no_gradient_and_keep_no_features(monkeypatch):
    (x, weight), saved = leaves((4, 5), 6), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        out, _ = pt.graph_send_ue_recv(x, weight.detach(), SRC, DST)
    with monkeypatch.context() as patch:
        patch.delattr("phikernels_cpu.graph.weight_gradient")
        out.sum().backward()
    assert x.shape not in saved
    torch.testing.assert_close(x.grad[:, 0], torch.bincount(SRC, weight.detach()))
    for order in (1, 2):
        found = with_gradients(lambda x: pt.graph_send_ue_recv(x, weight.detach(), SRC, DST)[0], [x], order)
        expected = with_gradients(
            lambda x: torch.zeros_like(x).index_add(0, DST, x[SRC] * weight.detach()[:, None]), [x], order
        )
        torch.testing.assert_close(found, expected)
