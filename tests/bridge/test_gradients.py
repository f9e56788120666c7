"""The rules of an op's gradient, as autograd and torch.func follow them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from bridge import acme
from bridge.support import graph, voxels, with_gradients
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch as pt

# Forward mode makes torch script some of its own functions.
pytestmark = [pytest.mark.usefixtures("acme_ops"), pytest.mark.filterwarnings("ignore:.*torch.jit.script")]


def ours(x):
    sin, cos = pt.acme.sincos(x)
    return pt.acme.product(sin, x) + 2 * cos


def theirs(x):
    return x.sin() * x + 2 * x.cos()


def test_every_output_has_its_gradient(prepare):
    x = torch.ones(1, requires_grad=True)
    prepare(lambda x: sum(pt.acme.sincos(x)))(x).backward()
    assert x.grad.item() == pytest.approx(-0.301, abs=1e-3)


def test_an_unused_output_counts_as_zeros(prepare):
    x = torch.randn(3, requires_grad=True)
    assert_close(with_gradients(prepare(lambda x: pt.acme.sincos(x)[1])(x), x), with_gradients(x.cos(), x))


def test_second_derivatives_and_forward_mode_agree_with_differences():
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(ours, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, x, check_fwd_over_rev=True)


def summed(function):
    return lambda x: function(x).sum()


def gradient_of_batched_gradients(function, x):
    x = x.clone().requires_grad_()
    jacobian = torch.autograd.functional.jacobian(lambda x: function(x * x), x, create_graph=True, vectorize=True)
    return torch.autograd.grad(jacobian.square().sum(), x)


TRANSFORMS = {
    "grad": lambda f, x: func.grad(summed(f))(x),
    "grad of grad": lambda f, x: func.grad(summed(func.grad(summed(f))))(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "vmap": lambda f, x: func.vmap(f, in_dims=1)(x),
    "vmap of grad": lambda f, x: func.vmap(func.grad(summed(f)))(x),
    "grad of vmap": lambda f, x: func.grad(summed(func.vmap(f)))(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "vjp with no graph": lambda f, x: torch.no_grad()(func.vjp(f, x)[1])(x),
    "batched gradients": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "gradient of batched gradients": gradient_of_batched_gradients,
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sin().sum())(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_transforms_of_torch_func(transform):
    x = torch.randn(2, 3)
    assert_close(TRANSFORMS[transform](ours, x), TRANSFORMS[transform](theirs, x))


def grouped(x, ids):
    return pt.segment_reduce(x * x * x, ids, num_segments=2)[0].square()


def grouped_by_torch(x, ids):
    return x.new_zeros(2).index_add(0, ids, x * x * x).square()


@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
def test_the_modes_nest_in_any_order(outer, inner):
    x, ids = torch.randn(3), torch.tensor([1, 0, 1])
    assert_close(outer(inner(grouped))(x, ids), outer(inner(grouped_by_torch))(x, ids))


def test_an_outer_forward_mode_sees_the_tangent_of_a_gradient():
    x = torch.randn(3)

    def jacobian(sine):
        def pulled(x, out_grad):
            return func.vjp(sine, x)[1](out_grad)[0]

        return func.jacfwd(lambda tangent: func.jvp(pulled, (x, x), (x, tangent))[1])(x)

    assert_close(jacobian(lambda x: pt.acme.sincos(x)[0]), jacobian(torch.sin))


def test_a_transform_can_be_compiled_or_call_torch_ops():
    x = torch.randn(3)
    compiled = torch.compile(func.grad(summed(ours)), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), func.grad(summed(theirs))(x))
    assert_close(func.vmap(func.grad(summed(torch.ops.phikernels.relu)))(x[:, None]), (x[:, None] > 0).float())


def test_vmap_takes_a_batch_of_indexes_and_of_sparse_values():
    (x, _), batch = graph(), torch.randint(8, (3, 2, 20))
    found = func.vmap(lambda edges: pt.graph_send_recv(x, edges[0], edges[1]))(batch)
    assert_close(found, tuple(map(torch.stack, zip(*(pt.graph_send_recv(x, *edges) for edges in batch), strict=True))))

    (_, indices), features = voxels(), torch.randn(2, 60, 3)

    def pooled(values):
        return pt.sparse_maxpool(pt.Sparse(indices.T, values, (2, 7, 8, 9, 3)), kernel_sizes=2)[0].values

    for function in (pooled, func.grad(summed(pooled))):
        assert_close(func.vmap(function)(features), torch.stack([function(each) for each in features]))


def test_a_third_derivative_is_not_called_a_double_backward():
    x = torch.ones(1, 1, requires_grad=True)
    y = pt.sparse_conv3d(pt.Sparse(torch.zeros(4, 1, dtype=torch.int64), x, (1, 1, 1, 1, 1)), x[None, None, None])[0]
    (first,) = torch.autograd.grad(y.values.square().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="sparse_conv3d: a derivative of this order is not supported"):
        second.sum().backward()


def test_an_order_that_the_ops_do_not_have_is_refused():
    x = torch.ones(2, requires_grad=True)
    (gradient,) = torch.autograd.grad(pt.acme.stack([x, x]).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"acme\.stack: double backward is not supported; acme\.stack_grad has no"):
        gradient.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"acme\.stack: forward mode"):
        pt.acme.stack([forward_ad.make_dual(x, x)])


def test_meta_tensors_have_gradients_of_the_right_shape():
    with torch.device("meta"):
        x, edges = graph()
        assert torch.autograd.grad(weighted(x, torch.ones(20), *edges).sum(), x)[0].shape == x.shape


def test_a_gradient_of_zeros_that_owns_no_memory_is_read_as_zeros():
    x = torch.randn(1000, requires_grad=True)
    pt.acme.product(x, x).sgn().sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize(("pool_type", "keeps_source"), [("SUM", False), ("MEAN", False), ("MAX", True)])
def test_an_input_that_is_needed_for_its_shape_is_not_saved(prepare, pool_type, keeps_source):
    (x, edges), saved = graph(nodes=9), []
    function = prepare(lambda x, src, dst: pt.graph_send_recv(x, src, dst, pool_type=pool_type, out_size=10)[0])
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        out = function(x, *edges)
    assert (x.shape in saved) == keeps_source
    expected = torch.zeros(10, 4).scatter_reduce(
        0,
        edges[1, :, None].expand(-1, 4),
        x[edges[0]],
        {"MAX": "amax"}.get(pool_type, pool_type.lower()),
        include_self=False,
    )
    assert_close(out, expected)
    if not keeps_source:
        assert_close(with_gradients(out, x), with_gradients(expected, x))


def weighted(x, weight, src, dst):
    return pt.graph_send_ue_recv(x, weight, src, dst, out_size=11)[0]


@pytest.mark.parametrize("needs", [(True, False), (False, True), (True, True)])
def test_a_gradient_kernel_is_told_which_gradients_are_needed(prepare, needs):
    (x, edges), asked = graph(), []
    leaves = x.detach().requires_grad_(needs[0]), torch.rand(20).requires_grad_(needs[1])
    phi.register_backend(phi.Backend("sevens", place="cpu", priority=-100))

    @phi.register_kernel("graph_send_ue_recv_grad", backend="sevens", dtypes=acme.FLOATS)
    def sevens(ctx, out_grad, x, weight, out, src_index, dst_index, dst_count, **attrs):
        asked.append((ctx.needs("x_grad"), ctx.needs("weight_grad")))
        return tuple(
            np.full_like(each.data, 7) if need else None for each, need in zip((x, weight), needs, strict=True)
        )

    with phi.options(prefer={"graph_send_ue_recv_grad": "sevens"}):
        out = prepare(weighted)(*leaves, *edges)
    out.sum().backward()
    assert asked == [needs]
    assert tuple(leaf.grad is not None and bool((leaf.grad == 7).all()) for leaf in leaves) == needs


def test_batched_gradients_pass_an_input_that_needs_none():
    x, fixed = torch.ones(2), torch.tensor([5.0, 7.0])
    assert_close(
        torch.autograd.functional.jacobian(lambda x: pt.acme.product(x, fixed), x, vectorize=True), fixed.diag()
    )


def test_a_second_derivative_passes_through_a_gradient_that_was_not_needed():
    x, fixed = torch.tensor([3.0], requires_grad=True), torch.tensor([5.0])
    (slope,) = torch.autograd.grad(pt.acme.product(x, fixed).square(), x, create_graph=True)
    assert torch.autograd.grad(slope, x)[0] == 50


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "mul"])
@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 2)])
def test_vmap_of_a_scatter_over_one_index_is_one_call_each_way(reduce, shape):
    batch, index = torch.randn(shape), torch.tensor([0, 2, 2, 0, 2, 3])
    gradient = func.grad_and_value(lambda x: pt.scatter(x, index, 0, reduce=reduce).sin().sum())
    with phi.trace() as calls:
        found = func.vmap(gradient)(batch)
    assert len(calls) == 2
    assert_close(found, tuple(map(torch.stack, zip(*map(gradient, batch), strict=True))))


def test_vmap_spreads_an_input_that_has_columns_and_no_batch():
    defined = acme.op("sum_of_two", outputs=("out", "rows"), columnwise=("x", "y", "out"))
    defined(lambda x, y: (x, phi.Meta((), "int64"))).kernel(lambda ctx, x, y: (x.data + y.data, np.int64(x.shape[0])))
    x, y = torch.randn(3, 4, 2), torch.randn(3, 2)
    with phi.trace() as calls:
        out, rows = func.vmap(pt.acme.sum_of_two, in_dims=(1, None))(x, y)
    assert (len(calls), rows.tolist()) == (1, [3] * 4)
    assert_close(out, x.movedim(1, 0) + y)


def test_a_trace_records_a_backward_pass_that_runs_on_another_thread(prepare):
    """Autograd runs a device's backward pass on a thread of its own."""
    loss = prepare(lambda x: pt.relu(x).sum())(torch.ones(2, requires_grad=True))
    with phi.trace() as calls, ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    assert [call.key.op for call in calls] == ["relu_grad"]
