"""Run by pytest under `phikernels.compat`: a recorded scatter has the same results, by torch's operators."""

import pickle

import pytest
import torch
import torch_scatter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from phikernels.torch.reductions import plain

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.", "ignore::torch.jit.TracerWarning")

NAMES = [
    "scatter",
    *(f"scatter_{name}" for name in ("sum", "add", "mean", "std", "softmax", "log_softmax", "logsumexp")),
]


def inputs(rows):
    torch.manual_seed(rows)
    return torch.randint(-2, 3, (2, rows, 3)).double().requires_grad_(), torch.arange(rows) // 3 * 2


def with_gradient(out, src):
    return out, torch.autograd.grad(out.sin().sum(), src)


class Network(torch.nn.Module):
    def forward(self, src, index):
        return (
            torch_scatter.scatter_sum(src, index, 1),
            torch_scatter.scatter_add(src, index, 1, dim_size=src.size(1)),
            torch_scatter.scatter_mean(src, index, dim=-2),
            torch_scatter.scatter(src, index, 1, reduce="max"),
            torch_scatter.scatter_std(src, index, 1),
            torch_scatter.scatter_softmax(src, index, 1),
            torch_scatter.scatter_log_softmax(src, index, 1),
            torch_scatter.scatter_logsumexp(src, index, 1),
            torch_scatter.segment_csr(src[0], index),
        )


class Pair(torch.nn.Module):
    """The symbolic tracers take a second for each function."""

    def forward(self, src, index):
        return torch_scatter.scatter_mean(src, index, 1), torch_scatter.scatter_softmax(src, index, 1, src.size(1))


def exported(network, example, strict):
    shapes = {1: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(network, example, dynamic_shapes=shapes, strict=strict).module()


RECORDERS = {
    "script": lambda network, example: torch.jit.script(network),
    "trace": torch.jit.trace,
    "export": lambda network, example: exported(network, example, False),
    "strict export": lambda network, example: exported(network, example, True),
    "make_fx": lambda network, example: make_fx(network, tracing_mode="symbolic")(*example),
}


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_program_holds_only_torchs_operators_and_follows_its_inputs(recorder):
    network = Network() if recorder in ("script", "trace") else Pair()
    program = RECORDERS[recorder](network, inputs(7))
    graph = str(getattr(program, "inlined_graph", program.graph))
    assert "scatter_add" in graph and not any(
        name in graph for name in ("phikernels::", "_scatter::", "ops.phikernels")
    )
    assert_close(program(*inputs(11)), network(*inputs(11)))


@pytest.mark.parametrize("dynamo", [False, True])
def test_sums_means_and_deviations_run_in_onnxruntime(dynamo, tmp_path):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")

    class Pool(torch.nn.Module):
        def forward(self, src, index):
            return [
                getattr(torch_scatter, f"scatter_{name}")(src, index, 0) for name in ("sum", "mean", "std", "softmax")
            ]

    example, later = ((src[0].detach().float(), index) for src, index in (inputs(7), inputs(11)))
    sizes = {"dynamic_axes": {"src": [0], "index": [0]}}
    sizes = {"dynamic_shapes": ({0: "rows"}, {0: "rows"})} if dynamo else sizes
    torch.onnx.export(
        Pool().eval(), example, tmp_path / "pool.onnx", input_names=["src", "index"], dynamo=dynamo, **sizes
    )
    found = runtime.InferenceSession(tmp_path / "pool.onnx").run(
        None, {"src": later[0].numpy(), "index": later[1].numpy()}
    )
    assert_close(list(map(torch.from_numpy, found)), Pool()(*later))


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize(
    ("name", "reduce"),
    [*(("scatter", each) for each in ("mean", "mul", "min", "max")), *((n, None) for n in NAMES[:2] + NAMES[4:])],
)
def test_values_and_gradients(name, reduce, is_wide, has_out):
    (src, index), results = inputs(7), []
    index = torch.stack([index, index.flip(0)]) if is_wide else index
    for module in (plain, torch_scatter):
        keywords = {"reduce": reduce} if reduce else {}
        keywords |= {"out": torch.ones(2, 6, 3).double()} if has_out and "softmax" not in name else {}
        results.append((with_gradient(getattr(module, name)(src, index, 1, **keywords), src), keywords.get("out")))
    assert_close(*results)


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("indptr", [[1, 3, 3, 6], [[0, 2, 7], [1, 1, 5]], [[0, 7]]])
def test_pointers_integers_and_masked_values(reduce, indptr):
    src, indptr = inputs(7)[0].detach(), torch.tensor(indptr)
    src = src if indptr.ndim > 1 else src[0]
    for values in (src.long(), src.half(), src.log(), -src.log()):
        found, wanted = (module.segment_csr(values, indptr, reduce=reduce) for module in (plain, torch_scatter))
        assert_close(found, wanted, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_function_can_be_pickled(name):
    assert pickle.loads(pickle.dumps(getattr(torch_scatter, name))) is getattr(torch_scatter, name)
