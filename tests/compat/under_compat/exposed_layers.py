"""Run by pytest under `phikernels.compat`: a layer that hands its messages to other code gets ordinary tensors."""

import pytest
import torch
from compat.under_compat.fused_layers import EDGES, NODES, WIDTH, compare, features, on_reference  # noqa: F401
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn, utils


class Base(nn.MessagePassing):
    def forward(self, x, w):
        return self.propagate(EDGES, x=x, w=w)


def ordinary(tensor):
    """Stands for code that reads a tensor's memory directly."""
    assert type(tensor) is torch.Tensor
    return tensor


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, w: x * w.sign())
    backward = staticmethod(lambda ctx, grad: (grad, grad.sum(1, keepdim=True)))


class InAFunction(Base):
    def message(self, x_j, w):
        return StraightThrough.apply(x_j, w)


class Checkpointed(Base):
    def message(self, x_j, w):
        return checkpoint(lambda rows, gate: rows * gate + rows.tanh(), x_j, w, use_reentrant=False)


class InAClosure(Base):
    def message(self, x_j, w):
        return torch.func.grad(lambda gate: (x_j * gate).sin().sum())(w) * x_j


class ThroughNames(Base):
    def message(self, x_j, w):
        out = x_j if w is None else torch.mul(x_j, w)
        again = 1
        again *= out
        return ordinary(again)


class Stored(Base):
    def message(self, x_j, w):
        self.latest = x_j.mul(w)
        return ordinary(self.latest)


class Decorated(Base):
    @torch.compile(backend="eager", fullgraph=True)
    def message(self, x_j, w):
        return x_j * w


class OwnAggregate(Base):
    def aggregate(self, inputs, index):
        return utils.scatter(ordinary(inputs), index, dim_size=NODES)


class OwnSum(nn.SumAggregation):
    def forward(self, x, *others, **keywords):
        return super().forward(ordinary(x), *others, **keywords)


class OwnUpdate(Base):
    def update(self, inputs, x_i):
        return inputs + ordinary(x_i).sum()


class OwnPropagate(Base):
    def propagate(self, edges, **inputs):
        return ordinary(self._collect(self._user_args, edges, [None, None], inputs)["x_j"])


def check(layer, is_fused):
    x, w = features(NODES, WIDTH), features(40, 1)

    def run():
        out = layer(x, w)
        return out, torch.autograd.grad(out.sin().sum(), (x, w), materialize_grads=True)

    compare(run, is_fused)


@pytest.mark.parametrize(
    "make",
    [
        *(InAFunction, Checkpointed, InAClosure, ThroughNames, Stored, Decorated),
        *(OwnAggregate, OwnUpdate, OwnPropagate, lambda: Base(OwnSum())),
    ],
)
def test_a_layer_that_hands_its_messages_on_runs_as_before(make):
    check(make(), is_fused=False)


class Weighted(Base):
    def message(self, x_j, w, size_i):
        out = x_j if w is None else utils.softmax(w, EDGES[1], num_nodes=size_i).view(x_j.size(0), 1) * x_j
        return out

    def update(self, inputs, x):
        return inputs + ordinary(x)


class ByName(Base):
    def message(self, x_j, w):
        return torch.mul(x_j, w)


@pytest.mark.parametrize("kind", [Base, Weighted, ByName])
def test_a_users_layer_that_only_weights_its_messages_is_fused(kind):
    check(kind(), is_fused=True)


def test_a_hook_on_the_aggregation_sees_ordinary_messages():
    layer = Base()
    layer.register_aggregate_forward_hook(lambda layer, given, out: None)
    check(layer, is_fused=False)
