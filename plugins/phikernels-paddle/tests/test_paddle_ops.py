import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

import phikernels as phi
from phikernels import testing

if "paddle" not in metadata.entry_points(group="phikernels").names:
    pytest.skip("phikernels-paddle is not installed", allow_module_level=True)
torch = pytest.importorskip("torch")
bridge = pytest.importorskip("phikernels.torch")

paddle = phi.ops.paddle
CHECKS = [check for name in ("numpy", "torch", "composite") for check in testing.checks(name, op="paddle.*")]


@pytest.fixture(params=["numpy", "torch"])
def backend(request):
    with phi.options(backends=[request.param]):
        yield


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_kernel_conforms(check, tmp_path):
    result = check.run(tmp_path, effort=0.03)
    assert (result.status, result.declined) == ("passed", 0), result.reason


def test_torch_is_imported_only_when_one_of_its_kernels_runs():
    script = (
        "import sys, phikernels as phi; phi.ops.paddle.eye(num_rows=1, num_columns=1); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


def test_prefer_chooses_the_backend_of_the_ops_that_it_names():
    with phi.options(prefer={"paddle.unbind": "torch"}), phi.trace() as calls:
        paddle.unbind(paddle.eye(num_rows=2, num_columns=-1))
    assert [call.key.backend for call in calls] == ["numpy", "torch"]


def test_a_write_through_a_view_reaches_the_callers_memory(backend):
    whole = np.ones((2, 4), np.float32)
    paddle.scale_(paddle.transpose(whole[:, ::2], perm=[1, 0]), scale=3, bias=1)
    assert whole.tolist() == [[4, 1, 4, 1]] * 2


def test_a_reversed_or_read_only_argument_is_read_as_it_is(backend):
    x = np.arange(3.0)
    for view in (x[::-1], np.broadcast_to(x[::-1].copy(), 3)):
        assert paddle.transpose(view, perm=[0]).numpy().tolist() == [2, 1, 0]
        assert paddle.stack([view]).numpy().tolist() == [[2, 1, 0]]


def test_a_seed_repeats_the_numbers_unless_it_is_zero(backend):
    def draw(seed):
        return paddle.uniform(shape=[20], dtype="float64", min=2, max=3, seed=seed).numpy().tolist()

    assert draw(7) == draw(7) != draw(8)
    assert draw(0) != draw(0)
    assert 2 <= min(draw(0)) < max(draw(0)) <= 3


def training_step(call, x, scale):
    rows = call("unbind", call("layer_norm", x, scale, None)[0])
    top, _ = call("topk", call("transpose", call("stack", rows[::-1]), perm=[1, 0]), k=2, axis=0)
    return (top * call("eye", num_rows=2, num_columns=3, dtype=x.dtype)).sum()


IN_TORCH = {
    "layer_norm": lambda x, scale, bias: [torch.nn.functional.layer_norm(x, x.shape[1:], scale, bias)],
    "unbind": torch.unbind,
    "stack": torch.stack,
    "transpose": lambda x, perm: x.permute(perm),
    "topk": lambda x, k, axis: x.topk(k, axis),
    "eye": lambda num_rows, num_columns, dtype: torch.eye(num_rows, num_columns, dtype=dtype),
}


@pytest.mark.parametrize("compiled", [False, True])
def test_the_ops_train_in_pytorch(compiled):
    def ours(x, scale):
        return training_step(lambda op, *tensors, **attrs: bridge.dispatch(f"paddle.{op}", *tensors, **attrs), x, scale)

    generator = torch.Generator().manual_seed(0)
    leaves = [torch.randn(shape, generator=generator, requires_grad=True) for shape in ((3, 5), (5,))]
    loss = (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours)(*leaves)
    expected = training_step(lambda op, *tensors, **attrs: IN_TORCH[op](*tensors, **attrs), *leaves)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), torch.autograd.grad(expected, leaves))


def test_a_compiled_graph_keeps_its_optimiser_step():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(param, grad):
        bridge.dispatch("paddle.check_finite_and_unscale_", [grad], torch.tensor([2.0]))
        bridge.dispatch("paddle.sgd_", param, torch.tensor([0.5]), grad)

    param, grad = torch.ones(2), torch.tensor([2.0, 8.0])
    step(param, grad)
    assert (param.tolist(), grad.tolist()) == ([0.5, -1], [1, 4])
