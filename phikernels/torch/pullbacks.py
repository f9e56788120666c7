"""What autograd saves from a call, and how it then calls the gradient op. Both routes share it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, KernelNotFoundError
from phikernels.gradients import gradient_call, gradient_op
from phikernels.registry.schema import REQUIRED, Attrs, Op
from phikernels.torch import symbolic
from phikernels.torch.operands import RULEBOOK, Operand

Route = Callable[[Op, Sequence[Operand], Attrs], list[Operand]]

MAX_REMEMBERED = 1024
_unneeded: dict[tuple[Op, str], frozenset[str]] = {}


class Recipe(NamedTuple):
    """The op to call, the forward's name for each of its arguments, and the name of each of its outputs."""

    op: Op
    arguments: Sequence[str | None]
    attrs: Attrs
    outputs: Sequence[str]


def save(ctx: Any, op: Op, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Attrs) -> None:
    """Leave on autograd's `ctx` all that `pull` needs, and no more."""
    ctx.op = op
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(out.values for out in outputs[1:] if isinstance(out.values, torch.Tensor)))
    if op.grad is None:
        return
    named = dict(zip(op.outputs, outputs, strict=True)) | dict(zip(op.inputs, inputs, strict=True))
    ctx.recipe = _recipe(op, named, attrs)
    kept = [named.get(name, Operand()) for name in ctx.recipe.arguments]
    # Tensors go through torch, which checks for edits, frees them after use and applies any saving hooks.
    ctx.save_for_backward(*(part for operand in kept for part in operand.parts if isinstance(part, torch.Tensor)))
    ctx.skeletons = [
        Operand(tuple(None if isinstance(part, torch.Tensor) else part for part in operand.parts), operand.grid)
        for operand in kept
    ]


def _recipe(op: Op, named: Mapping[str, Operand], given: Attrs) -> Recipe:
    metas = {name: symbolic.meta_of(operand) for name, operand in named.items()}
    attrs = symbolic.canonical(op, *(metas[name] for name in op.inputs), **given)
    if op.name == "graph_send_ue_recv" and attrs["pool_type"] == "SUM" and not named["weight"].values.requires_grad:
        # With fixed weights, as in a GCN, the op along the reversed edges is its own gradient, at half the work.
        reversed_edges = ("out_grad", "weight", "dst_index", "src_index")
        return Recipe(op, reversed_edges, {"out_size": named["x"].values.shape[0]}, ("x_grad", "src_count"))
    backward, first = gradient_op(op), metas[op.outputs[0]]
    grad_metas, grad_attrs = gradient_call(backward, metas | {"out_grad": first and first.values}, attrs)
    key = backward, repr(grad_attrs)
    if (unneeded := _unneeded.get(key)) is None:
        if len(_unneeded) >= MAX_REMEMBERED:
            _unneeded.clear()
        unneeded = _unneeded[key] = _unneeded_outputs(op, backward, grad_metas, grad_attrs)
    arguments = [None if name in unneeded else name for name in backward.inputs]
    return Recipe(backward, arguments, {k: symbolic.as_size(v) for k, v in grad_attrs.items()}, backward.outputs)


def _unneeded_outputs(op: Op, backward: Op, metas: Sequence[Meta | None], attrs: Attrs) -> frozenset[str]:
    """Outputs that the gradient op declares optional and does without. Left unsaved, they may be edited in place."""
    unneeded = {RULEBOOK} & set(op.outputs) & backward.optional_inputs
    for name in sorted(backward.optional_inputs & set(op.outputs) - set(op.inputs) - unneeded):
        parameter, absent = backward.signature.parameters[name], {name, *unneeded}
        if parameter.annotation is REQUIRED and parameter.default is REQUIRED:
            continue
        without = tuple(None if each in absent else meta for each, meta in zip(backward.inputs, metas, strict=True))
        try:
            backward.infer(without, backward.defaults | attrs)
        except InvalidArgumentError:
            continue
        unneeded.add(name)
    return frozenset(unneeded)


def pull(ctx: Any, out_grad: torch.Tensor | None, route: Route) -> list[torch.Tensor | None]:
    """The gradient of each input's values."""
    op: Op = ctx.op
    if out_grad is None:
        return [None] * len(op.inputs)
    if op.grad is None:
        raise KernelNotFoundError(f"{op.name} has no gradient; detach its inputs, or run it under torch.no_grad()")
    recipe, saved = ctx.recipe, ctx.saved_tensors
    unpacked = iter(saved)
    operands = [
        Operand((out_grad,))
        if name == "out_grad"
        else Operand(tuple(next(unpacked) if part is None else part for part in skeleton.parts), skeleton.grid)
        for name, skeleton in zip(recipe.arguments, ctx.skeletons, strict=True)
    ]
    with torch.no_grad():
        found = dict(zip(recipe.outputs, route(recipe.op, operands, recipe.attrs), strict=True))
    gradients = [found.get(f"{name}_grad", Operand()).values for name in op.inputs]
    if torch.is_grad_enabled():
        finalize: Any = _Final.apply
        return [None if grad is None else finalize(op.name, grad, out_grad, *saved) for grad in gradients]
    return gradients


class _Final(torch.autograd.Function):
    """Under `create_graph`, ties a gradient to its sources so that differentiating it fails, and is never just 0."""

    @staticmethod
    def forward(ctx: Any, name: str, gradient: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.op_name = name
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise KernelNotFoundError(f"{ctx.op_name}: double backward is not supported; its gradient has no gradient")
