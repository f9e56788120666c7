"""The route of an ordinary call. It passes by torch's dispatcher, and autograd holds on to the plans themselves."""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels import settings
from phikernels.schema import Attrs, Op
from phikernels.torch import kernel_calls, pullbacks
from phikernels.torch.crossing import torch_threads, uncompiled
from phikernels.torch.operands import Operand


@uncompiled
def call(op: Op, operands: Sequence[Operand], attrs: Attrs) -> list[Operand]:
    inputs = kernel_calls.freeze_indexes(op, operands)
    values = [operand.values for operand in inputs]
    with torch_threads():
        if not torch.is_grad_enabled() or not any(getattr(each, "requires_grad", False) for each in values):
            return kernel_calls.run(op, inputs, attrs)
        outputs: list[Operand] = []
        tracked = _Differentiable.apply(op, inputs, attrs, outputs, *values)  # type: ignore[no-untyped-call]
    return [output.with_values(each) for output, each in zip(outputs, tracked, strict=True)]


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
