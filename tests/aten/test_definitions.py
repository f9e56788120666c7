"""torch's operators as ops of the registry."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import phikernels as phi
import phikernels.torch as pt
from phikernels import testing
from phikernels.registry.discovery import find_op
from phikernels.torch.aten import schemas

pytestmark = pytest.mark.usefixtures("scratch_registry")

X = np.float32([[1, 2], [3, 5]])


def test_every_operator_can_be_defined():
    ops = [find_op(name) for name in schemas.overloads()]
    assert len(ops) > 3000
    assert all(len(set(op.outputs)) == len(op.outputs) for op in ops)


def test_tensors_are_inputs_and_the_rest_are_attributes():
    op = find_op("aten.native_layer_norm")
    assert (op.inputs, tuple(op.defaults)) == (("input", "weight", "bias"), ("normalized_shape", "eps"))
    assert find_op("aten.where.self").key == "self"
    assert find_op("aten.native_batch_norm").mutates == ("running_mean", "running_var")
    assert "from_" in find_op("aten.uniform_").defaults


def test_reference_is_the_cpu_kernel_and_shapes_are_the_meta_kernels():
    assert phi.dispatch("aten.add.Tensor", X, X[0], alpha=2).numpy().tolist() == [[3, 6], [5, 9]]
    assert phi.ops.aten.cat([X, X], dim=1).shape == (2, 4)
    assert phi.infer("aten.sum.dim_IntList", phi.Meta((9, 4), "int32"), dim=[0]) == phi.Meta((4,), "int64")
    assert phi.infer("aten.nonzero", X) == phi.Meta((None, None), "int64")
    assert phi.dispatch("aten.arange", end=3, dtype="int32").numpy().tolist() == [0, 1, 2]
    assert phi.dispatch("aten.equal", X, X).numpy().item() is True


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("norm", ["batch", "layer", "group"])
@pytest.mark.parametrize("suffix", ["", "_backward"])
def test_the_norms_infer_what_the_cpu_returns(norm, suffix, dtype):
    name = f"aten.native_{norm}_norm{suffix}"
    samples = list(find_op(name).sample_calls(np.dtype(dtype)))
    assert samples
    for tensors, attrs in samples:
        found = [each if each is None else each.meta for each in phi.dispatch(name, *tensors, **attrs)]
        assert found == list(phi.infer(name, *tensors, **attrs))


def test_what_torch_leaves_to_the_caller_is_checked():
    with pytest.raises(phi.InvalidArgumentError, match=r"weight must have the shape \(2,\)"):
        phi.dispatch("aten.native_batch_norm", X, X[0, :1], training=True, momentum=0.1, eps=0.1)
    with pytest.raises(phi.InvalidArgumentError, match="the shape of the forward result"):
        phi.dispatch("aten._adaptive_avg_pool2d_backward", np.stack([X, X]), X[None])
    with pytest.raises(phi.InvalidArgumentError, match="out takes a result of the shape"):
        phi.dispatch("aten.tanh.out", X, X[0].copy())


def test_an_in_place_op_writes_the_callers_array():
    x = X.copy()
    phi.dispatch("aten._foreach_add_.Scalar", [x], scalar=1)
    phi.dispatch("aten.mul_.Tensor", x.T, X[0])
    assert x.tolist() == [[2, 3], [8, 12]]


def test_bad_shapes_and_indices_are_refused_before_any_kernel(acme):
    acme("embedding", lambda ctx, weight, indices: pytest.fail("the kernel ran"))
    with pytest.raises(phi.InvalidArgumentError, match=r"aten\.mm: "):
        phi.dispatch("aten.mm", X, X[:1])
    with pt.enable("acme"), pytest.raises(IndexError, match=r"indices\[1\] is 2"):
        torch.nn.functional.embedding(torch.tensor([0, 2]), torch.ones(2, 3))


def test_a_kernel_that_does_not_fit_is_refused_with_the_schema(acme):
    with pytest.raises(phi.InvalidArgumentError, match=r"(?s)x should be self.*aten::tanh\(Tensor self\) -> Tensor"):
        acme("tanh", lambda ctx, x: x)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("tahn", "aten.tanh"), ("tanh.default", "aten.tanh?"), ("mul", "aten.mul.Tensor"), ("zzzz", "no such operator")],
)
def test_a_misspelled_op_suggests_the_right_one(acme, name, advice):
    with pytest.raises(phi.UnknownOpError) as raised:
        acme(name, lambda ctx, self: self)
    assert advice in str(raised.value)


def test_only_ops_with_a_plugins_kernel_are_listed(acme):
    find_op("aten.sin")
    acme("cos", lambda ctx, self: np.cos(self.data))
    assert {each.key.op for each in phi.kernels("aten.[sc][io][ns]")} == {"aten.cos"}
    assert {each.key.backend for each in phi.kernels("aten.sin")} == {"reference"}


def softmax_backward(ctx, grad_output, output, *, dim, input_dtype):
    products = grad_output.data * output.data
    return products - output.data * products.sum(dim if products.ndim else None, keepdims=True)


@pytest.mark.parametrize(
    ("op", "kernel", "status"),
    [
        ("add.Tensor", lambda ctx, self, other, *, alpha: self.data + np.float32(alpha) * other.data, "passed"),
        ("add.Tensor", lambda ctx, self, other, *, alpha: self.data + other.data, "failed"),
        ("mul.Scalar", lambda ctx, self, *, other: self.data * np.float32(other), "passed"),
        ("_softmax_backward_data", softmax_backward, "passed"),
        ("threshold_backward", lambda ctx, grad_output, self, *, threshold: grad_output.data.copy(), "failed"),
        ("relu_", lambda ctx, self: np.maximum(self.data, 0, out=self.data), "passed"),
        ("linear", lambda ctx, input, weight, bias: input.data @ weight.data.T, "failed"),
    ],
)
def test_check_needs_nothing_but_the_kernel(acme, op, kernel, status):
    acme(op, kernel)
    (check,) = testing.checks("acme")
    result = check.run(effort=0)
    assert result.status == status, result.reason
    assert result.passed > 2 or "expected" in result.reason


def test_without_torch_a_kernel_waits_and_the_error_says_why():
    code = """if 1:
        import sys; sys.modules["torch"] = None
        import phikernels as phi
        phi.register_kernel("aten.tanh", backend="cpu", dtypes="float32")(lambda ctx, self: self)
        print(phi.kernels("aten.*"), phi.ops.relu([-1.0]).numpy())
        phi.dispatch("aten.tanh", [1.0])
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[] [0.]\n"
    assert "aten.tanh cannot be defined here: import of torch halted" in done.stderr
