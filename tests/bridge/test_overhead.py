"""What a small call costs, counted in Python calls so that no clock is needed."""

import itertools
import sys

import pytest
import torch
from bridge import acme
from bridge.support import graph, sparse_tensor, voxels, with_gradients
from torch.testing import assert_close

import phikernels.torch as pt
from phikernels.torch.memory import indexes
from phikernels.torch.nn import SubMConv3d

pytestmark = pytest.mark.usefixtures("host_only")


def python_calls(function):
    """Count the calls of the project's own functions, in the third run of `function`."""
    modules = []
    function(), function()
    outer = sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and modules.append(frame.f_globals.get("__name__", "")))
    function()
    sys.setprofile(outer)
    return sum(name.startswith("phikernels") for name in modules)


def test_a_scatter_of_a_new_size_makes_few_python_calls():
    sizes = itertools.count(7001)

    def step():
        rows = next(sizes)
        x = torch.ones(rows, 16, requires_grad=True)
        out = pt.scatter(x, torch.arange(rows) // 3, dim=0, dim_size=rows - 4000)
        out.backward(torch.ones_like(out))

    assert python_calls(step) <= 200


def test_a_layers_step_on_known_sites_makes_few_python_calls():
    layer, (features, indices) = SubMConv3d(3, 3, 3, indice_key="a"), voxels()

    def step():
        out = layer(sparse_tensor(features.requires_grad_(), indices)).features
        out.backward(torch.ones_like(out))

    assert python_calls(step) <= 300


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
