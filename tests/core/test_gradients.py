import inspect

import numpy as np
import pytest
from core.mocks import X, register

import phikernels as phi
from phikernels.gradients import backward_plan, save_tensor, zero_tensor
from phikernels.registry.discovery import find_op

pytestmark = pytest.mark.usefixtures("scale")


def define_power(grad_body=lambda out_grad, out, x, *, exponent: x, grad_outputs=("x_grad",)):
    phi.define_op("power", grad="power_grad")(lambda unused, x, *, exponent=2, label="": x)
    phi.define_op("power_grad", outputs=grad_outputs)(grad_body)
    register(lambda ctx, unused, x, *, exponent: x.data**exponent, op="power")


def test_a_gradient_op_binds_by_name_to_inputs_outputs_and_attributes():
    define_power()
    register(lambda ctx, out_grad, out, x, *, exponent: out_grad.data * exponent * out.data / x.data, op="power_grad")
    out, pullback = phi.vjp("power", X, X * 3)
    assert out.numpy().tolist() == [9, 36]
    for upstream in (1, 10):
        unused_grad, x_grad = pullback(np.full(2, upstream, np.float32))
        assert (unused_grad, x_grad.numpy().tolist()) == (None, [6 * upstream, 12 * upstream])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"grad_body": lambda out_grad, y: y}, "y is not an input, output or attribute of power"),
        ({"grad_body": lambda out_grad, *, power: out_grad}, "power is not an input, output or attribute"),
        ({"grad_outputs": ("out",)}, "must be named from"),
    ],
)
def test_a_gradient_op_that_cannot_be_bound_is_refused_before_the_forward_runs(keywords, message):
    define_power(**keywords)
    with phi.trace() as calls, pytest.raises(phi.InvalidArgumentError, match=message):
        phi.vjp("power", X, X)
    assert calls == []


def test_an_op_without_a_gradient_says_so():
    with pytest.raises(phi.InvalidArgumentError, match="scale has no gradient"):
        phi.vjp("scale", X)


def test_the_pullback_keeps_the_forwards_options_and_is_traced():
    with phi.options(backends=["reference"]):
        _, pullback = phi.vjp("mode", X)
    with phi.options(backends=["acme"]), phi.trace() as calls:
        (x_grad,) = pullback(np.float32(5))
    assert x_grad.numpy().tolist() == [5, 0]
    assert [call.key[:2] for call in calls] == [("mode_grad", "reference")]


def test_gradients_of_a_ragged_tensor_are_dense_in_and_out():
    with phi.options(backends=["reference"]):
        out, pullback = phi.vjp("relu", phi.ragged(X, lengths=[2]))
    assert pullback(out.values)[0].layout is phi.Layout.DENSE
    for wrong, message in [(out, "must be dense"), (X[:1], "must have shape"), ([1.0, 2.0], "is float64")]:
        with pytest.raises(phi.InvalidArgumentError, match=f"out_grad {message}"):
            pullback(wrong)


@pytest.fixture
def sincos(scale):
    phi.define_op("sincos", outputs=("sin", "count", "cos"), grad="sincos_grad")(lambda x: (x, x, x))
    phi.define_op("sincos_grad", outputs=("x_grad",))(lambda x, cos_grad, sin_grad: x)
    register(lambda ctx, x: (np.sin(x.data), x.data * 0, np.cos(x.data)), op="sincos")
    register(
        lambda ctx, x, cos_grad, sin_grad: np.cos(x.data) * sin_grad.data - np.sin(x.data) * cos_grad.data,
        op="sincos_grad",
    )
    return phi.vjp("sincos", X[:1])[1]


def test_a_pullback_takes_a_gradient_for_each_differentiable_output_in_their_order(sincos):
    one = X[:1]
    for found, expected in [
        (sincos(one, one), -0.30117),
        (sincos(one, None), 0.54030),
        (sincos(None, one), -0.84147),
    ]:
        assert found[0].numpy()[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("count", [0, 1, 3, 4])
def test_a_pullback_refuses_other_gradients(sincos, count):
    with pytest.raises(phi.InvalidArgumentError, match=r"one gradient for each of \(sin, cos\)"):
        sincos(*[X[:1]] * count)


def test_a_gradient_op_may_have_a_gradient(scale):
    phi.define_op("cube_grad", outputs=("x_grad",), grad="cube_grad_grad")(lambda x, out_grad: x)
    phi.define_op("cube_grad_grad", outputs=("x_grad", "out_grad_grad"))(lambda x, out_grad, x_grad_grad: (x, x))
    register(lambda ctx, x, out_grad: 3 * x.data**2 * out_grad.data, op="cube_grad")

    def second(ctx, x, out_grad, x_grad_grad):
        return 6 * x.data * out_grad.data * x_grad_grad.data, 3 * x.data**2 * x_grad_grad.data

    register(second, op="cube_grad_grad")
    gradients = phi.vjp("cube_grad", X, X * 10)[1](np.ones(2, np.float32))
    assert [each.numpy().tolist() for each in gradients] == [[60, 240], [3, 12]]


@pytest.mark.parametrize(("pool_type", "kept_rows"), [("SUM", 0), ("MAX", 2 * 1000)])
def test_an_input_that_is_needed_only_for_its_shape_is_not_kept(pool_type, kept_rows):
    with phi.options(backends=["reference"]):
        _, pullback = phi.vjp("graph_send_recv", np.ones((1000, 2)), [0, 2], [0, 1], pool_type=pool_type)
    kept = [each for each in inspect.getclosurevars(pullback).nonlocals["kept"] if isinstance(each, phi.Tensor)]
    assert sum(each.shape[0] for each in kept if each.dtype == np.float64) == kept_rows
    assert pullback(np.ones((1000, 2)))[0].numpy()[:3].tolist() == [[1, 1], [0, 0], [1, 1]]


def test_a_pullback_sees_the_inputs_and_outputs_as_they_were(backend):
    x, src = np.array([2.0, 1.0]), np.array([0, 1])
    (out, _), pullback = phi.vjp("graph_send_recv", x, src, np.array([0, 0]), pool_type="MIN")
    x[:], src[:], out.data[:] = 5, 0, 7
    assert pullback([1.0, 0.0])[0].numpy().tolist() == [0, 1]


def define_product(**rules):
    """Return the list in which the gradient kernel notes what it was asked, and the `x` that it got."""
    seen = []
    phi.define_op("product", grad="product_grad")(lambda x, y: x)
    phi.define_op("product_grad", outputs=("x_grad", "y_grad"), **rules)(lambda x, y, out_grad: (x, y))

    def gradient(ctx, x, y, out_grad):
        seen.append((ctx.needs("x_grad"), ctx.needs("y_grad"), x.data.tolist()))
        return y.data * out_grad.data, x.data * out_grad.data if ctx.needs("y_grad") else None

    register(gradient, op="product_grad")
    return seen


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
def test_a_gradient_kernel_is_told_what_is_needed_and_gets_only_what_it_reads(needs):
    seen, x = define_product(shape_only={"x": ["y_grad"]}), phi.tensor(X)
    plan = backward_plan(find_op("product"), {}, needs)
    arguments = plan.arguments(plan.kept([x, x], [x], save_tensor), [X], zero_tensor)
    found = phi.dispatch(plan.op.name, *arguments, **plan.attrs({}))
    assert tuple(each is not None for each in found) == needs
    assert seen == [(*needs, [1, 2] if needs[1] else [0, 0])]
