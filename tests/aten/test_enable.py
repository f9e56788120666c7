"""`enable`: torch cannot tell a backend's kernel from its own."""

import contextlib
import sys
import threading

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import phikernels as phi
import phikernels.torch as pt
from phikernels.torch.aten import interception


@pytest.fixture(autouse=True)
def kernels(acme):
    def add(ctx, self, other, *, alpha):
        assert self.dtype == other.dtype
        return self.data + alpha * other.data

    acme("tanh", lambda ctx, self: np.tanh(self.data))
    acme("tanh_backward", lambda ctx, grad_output, output: grad_output.data * (1 - output.data**2))
    acme("add.Tensor", add)
    acme("mul.Tensor", lambda ctx, self, other: self.data * other.data, ["float16"])


def served(run, *, backend="acme", **choice):
    """Return the ops that the backend serves, after checking that the results are torch's, strides and all."""
    torch.manual_seed(0)
    expected = run()
    torch.manual_seed(0)
    with pt.enable(backend, **choice), phi.trace() as calls:
        found = run()
    torch.testing.assert_close(found, expected, check_stride=True)
    return [call.key.op.removeprefix("aten.") for call in calls]


def gradient():
    x = torch.randn(3, requires_grad=True)
    return torch.autograd.grad(x.tanh().sum(), x)


def test_kernels_serve_the_forward_and_the_backward_pass():
    assert served(gradient) == ["tanh", "tanh_backward"]
    assert served(gradient, ops=["aten.*_backward"]) == ["tanh_backward"]
    assert served(gradient, skip="aten.*_backward") == ["tanh"]


def test_an_op_that_the_backend_lacks_never_enters_python_and_outside_none_does():
    def entries(block, run):
        frames, x = [], torch.ones(2)
        with block:
            sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
            run(x)
            sys.setprofile(None)
        return frames.count(interception._kernel.__code__)

    assert entries(pt.enable("acme"), torch.tanh) == 1
    assert entries(pt.enable("acme"), torch.erfinv) == 0
    assert entries(contextlib.nullcontext(), torch.tanh) == 0


def test_another_thread_is_not_affected():
    with pt.enable("acme"), phi.trace() as calls:
        thread = threading.Thread(target=gradient)
        thread.start()
        thread.join()
    assert not calls


@pytest.mark.parametrize(
    ("run", "ops"),
    [
        (lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).tanh(), ["tanh"]),
        (lambda: torch.randn(3, 4).t()[::2].tanh(), ["tanh"]),
        (lambda: torch.randn(3).tanh().resize_(6)[:3], ["tanh"]),
        (lambda: torch.randn(3) + 2, ["add.Tensor"]),
        (lambda: torch.arange(3) + 0.5, ["add.Tensor"]),
        (lambda: torch.randn(3) + torch.arange(3), ["add.Tensor"]),
        (lambda: torch.randn(3) + torch.tensor(2.0, dtype=torch.float64), ["add.Tensor"]),
        (lambda: torch.randn(3) + torch.randn(3, dtype=torch.float64), []),
        (lambda: torch.full((3,), 1e-3).half() * 2, ["mul.Tensor"]),
        (lambda: torch.full((3,), 1e-3).half() * 1e5, []),
        (lambda: torch.full((3,), 1e-3).half() * torch.tensor(1e5), []),
        (lambda: ((x := torch.randn(4, 4))[1:, ::2].tanh_(), x), ["tanh"]),
        (lambda: (x := torch.randn(4)).add_(x), ["add.Tensor"]),
        (lambda: torch.tanh(torch.randn(3, 2).t(), out=torch.empty(0)), ["tanh"]),
        (lambda: torch.tanh(torch.randn(3), out=torch.empty(3, dtype=torch.float64)), []),
        (lambda: torch.inference_mode()(torch.tanh)(torch.randn(3)), ["tanh"]),
        (lambda: torch.vmap(torch.tanh)(torch.randn(3, 2)), ["tanh"]),
        (lambda: torch.eye(2).to_sparse().add(torch.eye(2).to_sparse()).to_dense(), None),
        (lambda: torch.empty(3, device="meta").tanh().shape, []),
    ],
)
def test_results_are_torchs(run, ops):
    assert served(run) == ops or ops is None


def test_a_result_never_shares_an_arguments_memory(acme):
    acme("abs", lambda ctx, self: self)
    x = torch.ones(2)
    with pt.enable("acme"):
        x.abs().zero_()
    assert x.tolist() == [1, 1]


def test_autograd_knows_of_a_kernels_write(acme):
    def scale(ctx, self, *, scalar):
        for each in self:
            each.data[...] *= scalar

    acme("_foreach_mul_.Scalar", scale)
    for write in (torch.Tensor.tanh_, lambda x: torch._foreach_mul_([x], 2)):
        x = torch.ones(2)
        loss = (torch.ones(2, requires_grad=True) * x).sum()
        with pt.enable("acme"), phi.trace() as calls:
            write(x)
        assert len(calls) == 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_composite_kernel_serves_only_where_no_gradient_is_needed(acme):
    def linear(ctx, input, weight, bias):
        return (input.data.astype("float32") @ weight.data.T.astype("float32")).astype(input.dtype)

    acme("linear", linear, ["float32", "bfloat16"])

    def run(needs_gradient):
        y = F.linear(torch.ones(2, 3), weight := torch.ones(4, 3, requires_grad=needs_gradient))
        return torch.autograd.grad(y.sum(), weight) if needs_gradient else y

    assert served(lambda: run(False)) == ["linear"]
    assert served(lambda: run(True)) == []
    assert served(torch.autocast("cpu")(lambda: run(False))) == ["linear"]


def test_what_a_kernel_declines_or_cannot_be_given_runs_in_torch(acme):
    acme("sin", lambda ctx, self: np.sin(self.data), supports=lambda self: "too long" if self.shape[0] > 2 else None)
    acme("gelu", lambda ctx, self: pytest.fail("it cannot honour `approximate`"))
    acme("bernoulli", lambda ctx, self: pytest.fail("it cannot draw from the generator"))
    assert served(lambda: (torch.ones(2).sin(), torch.ones(3).sin())) == ["sin"]
    assert served(lambda: F.gelu(torch.ones(2), approximate="tanh")) == []
    assert served(lambda: torch.bernoulli(torch.rand(9), generator=torch.Generator().manual_seed(1))) == []
    with pt.enable("acme"), pytest.raises(RuntimeError, match="must match the size"):
        torch.ones(2) + torch.ones(3)


def test_a_kernel_may_call_torch(acme):
    acme("sin", lambda ctx, self: torch.sin(torch.from_dlpack(self)).numpy())
    assert served(lambda: torch.ones(2).sin()) == ["sin"]


def test_torchs_default_dtype_is_followed(acme):
    acme("sin", lambda ctx, self: np.sin(self.data).astype(ctx.outputs[0].dtype), ["int64"])
    assert served(lambda: torch.arange(2).sin()) == ["sin"]
    torch.set_default_dtype(torch.float64)
    try:
        served(lambda: torch.arange(2).sin())
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_dispatch_mode_and_a_compiled_graph_still_work(acme):
    acme("mm", lambda ctx, self, mat2: self.data @ mat2.data)
    with pt.enable("acme"), FlopCounterMode(display=False) as counter:
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 16
    compiled = torch.compile(lambda x: x.tanh() + 1, backend="aot_eager", fullgraph=True)
    assert served(lambda: compiled(torch.ones(2))) == ["tanh", "add.Tensor"]


def test_a_function_can_be_compiled_within_the_block():
    compiled = torch.compile(lambda x: (x + 2).tanh(), backend="aot_eager", fullgraph=True)
    with pt.enable("acme"):
        # torch 2.11 runs a new graph under a dispatch mode once.
        compiled(torch.ones(2))
        with phi.trace() as calls:
            compiled(torch.ones(2))
    assert [call.key.op for call in calls] == ["aten.add.Tensor", "aten.tanh"]


def test_the_inner_of_two_blocks_goes_first():
    phi.register_backend(phi.Backend("inner", place="cpu"))
    phi.register_kernel("aten.tanh", backend="inner", dtypes="float32")(lambda ctx, self: np.tanh(self.data))
    with pt.enable("acme"), pt.enable("inner"), phi.trace() as calls:
        gradient()
    assert [call.key.backend for call in calls] == ["inner", "acme"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "acne"}, "did you mean acme"),
        ({"backend": "acme", "ops": ["aten.tahn"]}, "did you mean .*aten.tanh"),
        ({"backend": "acme", "skip": ["tanh"]}, "names start with 'aten.'"),
        ({"backend": "acme", "ops": 3}, "ops must be names or globs"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(phi.PhiError, match=message), pt.enable(**arguments):
        pass
