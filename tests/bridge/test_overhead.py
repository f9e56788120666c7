"""What a small call costs, counted in Python's bytecode instructions so that no clock is needed."""

import sys

import pytest
import torch
from bridge import acme
from bridge.support import graph, with_gradients
from torch.testing import assert_close

import phikernels.torch as pt
from phikernels.torch import direct
from phikernels.torch.memory import indexes

pytestmark = pytest.mark.usefixtures("host_only")


def bytecodes(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        frame.f_trace_opcodes, count = True, count + (event == "opcode")
        return trace

    function()
    outer = sys.gettrace()
    sys.settrace(trace)
    function()
    sys.settrace(outer)
    return count


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_dense_call_on_the_host_takes_the_short_route(acme_ops, monkeypatch, requires_grad):
    x = torch.ones(3, requires_grad=requires_grad)

    def step():
        out = pt.acme.product(x, x)
        return with_gradients(out, x) if requires_grad else out

    short, expected = bytecodes(step), step()
    monkeypatch.setattr(direct, "call", lambda *arguments: direct.NOT_DIRECT)
    assert short < 0.8 * bytecodes(step)
    assert_close(step(), expected)


def test_a_small_new_index_is_neither_frozen_nor_cached(monkeypatch):
    monkeypatch.delattr(indexes, "look_up")
    x, edges = graph()
    expected = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])
    expected, (out, _) = with_gradients(expected, x), pt.graph_send_recv(x, *edges)
    edges.zero_()
    assert_close(with_gradients(out, x), expected)


def test_editing_a_list_attribute_changes_no_later_gradient(scratch_registry):
    acme.op("scaled", grad="acme.scaled_grad")(lambda x, *, by: x).kernel(lambda ctx, x, *, by: x.data * by[0])
    gradient = acme.op("scaled_grad", outputs=("x_grad",))(lambda out_grad, *, by: out_grad)
    gradient.kernel(lambda ctx, out_grad, *, by: out_grad.data * by[0])
    x, factors = torch.ones(1, requires_grad=True), [2]
    pt.acme.scaled(x, by=factors)
    factors[0] = 5
    assert torch.autograd.grad(pt.acme.scaled(x, by=[2]), x)[0] == 2


def test_the_short_routes_schemes_are_bounded(acme_ops, monkeypatch):
    monkeypatch.setattr(direct, "MAX_SCHEMES", 4)
    for size in range(1, 12):
        x = torch.ones(size, requires_grad=True)
        pt.acme.product(x, x)
    assert len(direct.registry.derived[direct.Scheme]) <= 4
