"""Runs the graph ops in place of a gather and a scatter in torch, with torch's gradients, to every order.

The ops have two orders. So a backward pass that builds a graph does not use their gradients, but formulas that can
be differentiated again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from phikernels.errors import OutOfRangeError
from phikernels.registry.discovery import find_op
from phikernels.registry.schema import UNNEEDED
from phikernels.torch.functions import function_for
from phikernels.torch.memory.indexes import Index, unwrap
from phikernels.torch.modes import TRACKED, mode_of
from phikernels.torch.reductions.messages import Messages, held, is_plain

_send = function_for(find_op("graph_send_recv"))
_send_weighted = function_for(find_op("graph_send_ue_recv"))
_send_weighted_grad = function_for(find_op("graph_send_ue_recv_grad"))
_gather = function_for(find_op("segment_reduce_grad"))
_reduce = function_for(find_op("segment_reduce"))

Edges = tuple[Index, Index]
Pullback = Callable[..., Sequence[Tensor | None]]


class _EveryOrder(torch.autograd.Function):
    """Passes on an op's result. The gradient goes back to the op, or under `create_graph` through `pullback`."""

    @staticmethod
    def forward(ctx: Any, pullback: Pullback, reads: slice, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.pullback, ctx.count, out = pullback, len(inputs), out.detach()
        ctx.save_for_backward(*(*inputs, out)[reads])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, None, None, *ctx.pullback(grad, *ctx.saved_tensors)
        return None, None, grad, *[None] * ctx.count


def _to_every_order(pullback: Pullback, reads: slice, out: Tensor, *inputs: Tensor) -> Tensor:
    """`pullback` gets the gradient of `out`, and then the part of `(*inputs, out)` that it `reads`."""
    if mode_of([out]) != TRACKED:
        return out
    passed: Tensor = _EveryOrder.apply(pullback, reads, out, *inputs)  # type: ignore[no-untyped-call]
    return passed


def reduce(messages: Messages, targets: Tensor, size: int, pool_type: str) -> Tensor | None:
    """Reduce into `size` rows as `scatter_reduce` into zeros does, or return None if the messages must be computed."""
    recipe, unweighted = messages.recipe, messages.unweighted
    # Messages that were put to another use may have been edited, or have a hook on their gradient.
    if recipe is None or (unweighted is not None and unweighted.recipe is None):
        return None
    x, weight, is_extreme = recipe.x, recipe.weight, pool_type in ("MIN", "MAX")
    if not is_plain(x, targets) or targets.shape != recipe.sources.shape or (is_extreme and weight is not None):
        return None
    # torch gives NaN as the gradient of a NaN extreme, where the op gives 0.
    if is_extreme and x.requires_grad and x.isnan().any():
        return None
    edges = recipe.sources, held(targets)
    try:
        with torch.autocast(x.device.type, enabled=False):
            if is_extreme:
                return _extreme(x, edges, size, pool_type)
            return _total(x, weight, edges, size, pool_type)
    except OutOfRangeError:
        return None


def _total(x: Tensor, weight: Tensor | None, edges: Edges, size: int, pool_type: str) -> Tensor:
    if weight is None:
        out, counts = _send(x, *edges, pool_type=pool_type, out_size=size)
    else:
        out, counts = _send_weighted(x, weight, *edges, pool_type=pool_type, out_size=size)
    pullback = functools.partial(_total_pullback, edges, len(x), counts if pool_type == "MEAN" else None)
    if weight is None:
        return _to_every_order(pullback, slice(0), out, x)
    return _to_every_order(pullback, slice(2), out, x, weight)


def _total_pullback(edges: Edges, nodes: int, counts: Tensor | None, grad: Tensor, *inputs: Tensor) -> list[Any]:
    grad = grad if counts is None else grad / counts.clamp(min=1).view(-1, *[1] * (grad.ndim - 1))
    if not inputs:
        return [_total(grad, None, edges[::-1], nodes, "SUM")]
    x, weight = inputs
    return [
        _total(grad, weight, edges[::-1], nodes, "SUM") if x.requires_grad else None,
        _products(grad, x, weight, edges) if weight.requires_grad else None,
    ]


def _products(grad: Tensor, x: Tensor, weight: Tensor, edges: Edges) -> Tensor:
    """Multiply the rows at each edge's two ends, and sum the product to the shape of `weight`, which is not read."""
    if mode_of([grad]) > TRACKED:
        return (_rows(grad, edges[1]) * _rows(x, edges[0])).sum_to_size(weight.shape)
    products: Tensor = _Products.apply(grad, x, weight.detach(), edges)  # type: ignore[no-untyped-call]
    return products


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor, edges: Edges) -> Any:
        ctx.edges = edges
        ctx.save_for_backward(grad, x)
        return _send_weighted_grad(grad, x, weight, None, *edges, None, pool_type="SUM", **{UNNEEDED: ("x_grad",)})[1]

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        (grad, x), edges, (for_grad, for_x, *_) = ctx.saved_tensors, ctx.edges, ctx.needs_input_grad
        of_grad = _total(x, weight, edges, len(grad), "SUM") if for_grad else None
        return of_grad, _total(grad, weight, edges[::-1], len(x), "SUM") if for_x else None, None, None


def rows(x: Tensor, index: Tensor) -> Tensor | None:
    """Take rows as `index_select` does, or return None if an index is out of range."""
    try:
        with torch.autocast(x.device.type, enabled=False):
            taken: Tensor = _gather(x, index, num_segments=len(x), pool_type="SUM")
    except OutOfRangeError:
        return None
    return taken


def _rows(x: Tensor, index: Index) -> Tensor:
    return x.index_select(0, unwrap(index))


def _sums(rows: Tensor, index: Index, size: int) -> Tensor:
    return rows.new_zeros(size, *rows.shape[1:]).index_add(0, unwrap(index), rows)


def _extreme(x: Tensor, edges: Edges, size: int, pool_type: str) -> Tensor:
    out = _send(x, *edges, pool_type=pool_type, out_size=size)[0]
    out = _to_every_order(functools.partial(_extreme_pullback, edges), slice(None), out, x)
    if not out.requires_grad or not (is_zero := x == 0).any():
        return out
    # Where an extreme is 0, torch counts the 0 that it started from as one more tie. Scaling a 0 changes no value.
    ties = _send(is_zero.to(torch.promote_types(x.dtype, torch.float32)), *edges, out_size=size)[0]
    return out * torch.where(out == 0, ties / (ties + 1), 1).to(x.dtype)


def _extreme_pullback(edges: Edges, grad: Tensor, x: Tensor, out: Tensor) -> list[Tensor]:
    wins = _rows(x, edges[0]) == _rows(out, edges[1])
    shares = grad / _sums(wins.int(), edges[1], len(out)).clamp(min=1)
    return [_sums(wins * _rows(shares, edges[1]), edges[0], len(x))]


def softmax(scores: Tensor, ids: Tensor, size: int) -> Tensor | None:
    """Take the softmax over the rows that share an id, or return None if an id is not below `size`.

    `segment_softmax` would round its exponentials differently from torch.
    """
    kept = held(ids)

    def for_each_row(values: Tensor, pool_type: str) -> Tensor:
        reduced = _reduce(values, kept, num_segments=size, pool_type=pool_type)[0]
        spread: Tensor = _gather(reduced, kept, num_segments=size, pool_type="SUM")
        return spread

    try:
        with torch.autocast(scores.device.type, enabled=False):
            weights = (scores - for_each_row(scores.detach(), "MAX")).exp_()
            return weights / for_each_row(weights, "SUM")
    except OutOfRangeError:
        return None
