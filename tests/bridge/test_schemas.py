"""Each op is an ordinary `torch.ops.phikernels.<op>`, for graphs, profiles, exports and TorchScript."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from bridge import acme
from bridge.support import attention, graph, voxels, with_gradients
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch as pt
from phikernels.dispatcher import settings
from phikernels.registry.tables import registry
from phikernels.torch.operators import library, options

ops = torch.ops.phikernels


def test_the_schemas_do_not_change():
    """An exported program names them. New ops may be added."""
    built_in = [getattr(ops, library.define(op).name) for op in registry.ops.values() if op.is_built_in]
    found = {str(packet.default._schema) for packet in built_in} | {
        str(each._schema) for each in (ops.sparse_maxpool.general, ops.sparse_maxpool.listed)
    }
    assert set((Path(__file__).parent / "schemas.txt").read_text().splitlines()) <= found


def test_an_op_takes_and_returns_ordinary_tensors_and_has_a_gradient():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    assert_close(with_gradients(ops.relu(x), x), with_gradients(x.relu(), x))
    with torch.inference_mode():
        assert_close(ops.mode(x, keepdim=True), pt.mode(x, keepdim=True))


def test_an_in_place_op_declares_its_write(acme_ops):
    x, _ = torch.full((1,), 3.0, requires_grad=True), pt.acme.square_
    assert str(ops.acme__square_.default._schema) == "phikernels::acme__square_(Tensor(a0!) x) -> ()"
    y = x.clone()
    ops.acme__square_(y)
    assert_close(with_gradients(y, x), with_gradients(x.square(), x))


def test_a_sparse_result_is_refused_with_advice():
    with pytest.raises(phi.InvalidArgumentError, match=r"call phikernels\.torch\.voxelize"):
        ops.voxelize(torch.rand(5, 3), voxel_size=0.5, grid=[2])


@pytest.mark.parametrize("default", [1e-5, -2, float("inf"), 2**70, 1j, "a'\"\\b", "", (), (1.5, 2), [True], {}, len])
def test_any_default_gives_a_valid_schema(scratch_registry, default):
    seen = []
    defined = acme.op("defaults")(lambda self, *, out=default: self)
    defined.kernel(lambda ctx, self, *, out: seen.append(out) or self)
    _ = pt.acme.defaults
    ops.acme__defaults(torch.ones(1, device="cpu"))
    assert repr(seen) == repr([default])


@pytest.mark.filterwarnings("ignore:.*torch.jit.")
def test_torchscript_calls_an_op():
    def mean(x: torch.Tensor, src: torch.Tensor, dst: torch.Tensor, size: int):
        return torch.ops.phikernels.graph_send_recv(x, src, dst, pool_type="MEAN", out_size=size)[0]

    (x, edges), file = graph(), io.BytesIO()
    torch.jit.save(torch.jit.script(mean), file)
    found = torch.jit.load(io.BytesIO(file.getvalue()))(x, *edges, 9)
    expected, _ = pt.graph_send_recv(x, *edges, pool_type="MEAN", out_size=9)
    assert_close(with_gradients(found, x), with_gradients(expected, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.")
def test_a_jit_trace_takes_other_inputs():
    def function(x, edges):
        return pt.graph_send_recv(x, edges[0], edges[1], pool_type="MAX")[0]

    other = graph(5, 11)
    assert_close(torch.jit.trace(function, graph())(*other), function(*other))


def test_a_compiled_graph_and_its_profile_name_the_op_and_its_attributes():
    graphs, (x, edges) = [], graph()

    def keep(module, inputs):
        graphs.append(module.code)
        return module

    function = torch.compile(lambda x: pt.graph_send_recv(x, *edges, pool_type="MAX"), backend=keep, dynamic=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        function(x)
    assert "torch.ops.phikernels.graph_send_recv.default(l_x_, " in graphs[0] and "pool_type = 'MAX')" in graphs[0]
    assert "phikernels::graph_send_recv" in {event.name for event in profile.events()}


class Network(torch.nn.Module):
    def forward(self, x, edges, features, indices):
        pooled, _ = pt.sparse_maxpool(pt.Sparse(indices.T, features, (2, 7, 8, 9, 3)), kernel_sizes=2)
        return attention(x, edges), pooled.values.sum(0)


LOADER = """
import torch, phikernels.torch
inputs, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("network.pt2").module()(*inputs), expected)
"""


def test_an_exported_program_reads_well_and_runs_in_another_process(tmp_path):
    program = torch.export.export(Network(), (*graph(), *voxels())).run_decompositions()
    assert "phikernels.segment_softmax.default(" in str(program) and "kernel_sizes = [2]" in str(program)
    assert "sparse_maxpool.listed(" in program.graph_module.code
    torch.export.save(program, tmp_path / "network.pt2")
    other = (*graph(), *voxels())
    torch.save((other, Network()(*other)), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", LOADER], cwd=tmp_path, check=True, timeout=300)


def test_the_numbered_options_are_bounded(monkeypatch):
    monkeypatch.setattr(options, "MAX_NUMBERED", 2)
    first, *others = (settings.changed(settings.current(), threads=count) for count in (91, 92, 93))
    number = options.as_tensor(first, 7)
    assert options.from_tensor(number) == (first, 7)
    for each in others:
        options.as_tensor(each, 7)
    with pytest.raises(phi.InvalidArgumentError, match="options of this backward pass are gone"):
        options.from_tensor(number)
