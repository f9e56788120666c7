"""Lets batch normalisation be traced on a number of rows that depends on the data, as after a strided layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_true

from phikernels.torch import internals


def promise_rows(count: Any) -> None:
    """In training, batch normalisation asks whether it has two rows. The graph then checks that when it runs."""
    # Under torch.jit.trace a size is a tensor.
    if not isinstance(count, torch.Tensor) and guard_or_true(count > 1):
        torch._check(count > 1)


def _batch_norm(usual: Callable[..., torch.Tensor], x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """In evaluation, torch asks whether there are any rows, and stops if it cannot tell. The answer does not matter."""
    weight, bias, mean, variance, is_training, momentum, eps, _ = arguments
    if is_training or not free_unbacked_symbols(x.shape):
        return usual(x, *arguments)
    normalised: torch.Tensor = internals.batch_norm_in_evaluation(x, weight, bias, mean, variance, momentum, eps)[0]
    return normalised


internals.trace_batch_norm_as(_batch_norm)
