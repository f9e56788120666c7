"""The route of an ordinary call. It passes by torch's dispatcher, and autograd holds on to the plans themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from phikernels.dispatcher import settings
from phikernels.errors import KernelNotFoundError
from phikernels.registry.schema import Attrs, Op
from phikernels.torch import kernel_calls, pullbacks
from phikernels.torch.crossing import torch_threads, uncompiled
from phikernels.torch.operands import Operand


@uncompiled
def call(op: Op, operands: Sequence[Operand], attrs: Attrs) -> list[Operand]:
    if torch._C._are_functorch_transforms_active():
        raise KernelNotFoundError(f"{op.name}: the transforms of torch.func are not supported; use torch.autograd")
    inputs = kernel_calls.freeze_indexes(op, operands)
    values = [operand.values for operand in inputs]
    with torch_threads():
        if not any(_is_tracked(each) for each in values if isinstance(each, torch.Tensor)):
            return kernel_calls.run(op, inputs, attrs)
        outputs: list[Operand] = []
        tracked = _Differentiable.apply(op, inputs, attrs, outputs, *values)  # type: ignore[no-untyped-call]
    return [output.with_values(each) for output, each in zip(outputs, tracked, strict=True)]


def _is_tracked(values: torch.Tensor) -> bool:
    """A forward-mode tangent counts too, so that autograd refuses it where it would otherwise be dropped."""
    return (values.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(values).tangent is not None


class _Differentiable(torch.autograd.Function):
    """Autograd sees only the values. The whole outputs are left in the list that the caller passes."""

    @staticmethod
    def forward(
        ctx: Any, op: Op, inputs: list[Operand], attrs: Attrs, outputs: list[Operand], *values: Any
    ) -> tuple[Any, ...]:
        outputs += kernel_calls.run(op, inputs, attrs)
        pullbacks.save(ctx, op, inputs, outputs, attrs)
        ctx.settings = settings.current()
        return tuple(output.values for output in outputs)

    @staticmethod
    def backward(ctx: Any, *out_grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        with settings.using(ctx.settings):
            gradients = pullbacks.pull(ctx, out_grads[0], kernel_calls.run)
        wanted = zip(gradients, ctx.needs_input_grad[4:], strict=True)
        return None, None, None, None, *(gradient if is_needed else None for gradient, is_needed in wanted)
