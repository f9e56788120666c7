import numpy as np
import pytest
from core.mocks import X, register

import phikernels as phi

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
