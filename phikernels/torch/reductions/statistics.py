"""The scatter functions that are built from several reductions. They compute half types in float32."""

import torch
from torch import Tensor

from phikernels.errors import InvalidArgumentError
from phikernels.torch.modes import DUAL, mode_of
from phikernels.torch.reductions.arguments import describe
from phikernels.torch.reductions.by_index import grouping_for
from phikernels.torch.reductions.grouping import Grouping
from phikernels.torch.reductions.scripting import Index, scriptable

# torch_scatter adds this to the divisor of a variance.
DIVISOR_SHIFT = 1e-6


def _widened(groups: Grouping, tensor: Tensor) -> Tensor:
    return groups.to_rows(tensor).to(torch.promote_types(tensor.dtype, torch.float32))


def _scores(groups: Grouping, src: Tensor) -> Tensor:
    if not src.is_floating_point():
        raise InvalidArgumentError(f"{groups.caller}: src must be floating point, got {describe(src)}")
    return _widened(groups, src)


def _sum(groups: Grouping, rows: Tensor) -> Tensor:
    return groups.reduce(rows, "SUM")[0]


def _centred_scores(groups: Grouping, src: Tensor) -> Tensor:
    """Subtract each segment's maximum, so that no exponential overflows. A softmax does not depend on that shift."""
    scores = _scores(groups, src)
    return scores - groups.gather(groups.reduce(scores.detach(), "MAX", skip_masked=True)[0])


@scriptable
def softmax(caller: str, src: Tensor, index: Index, dim: int, dim_size: int | None) -> Tensor:
    groups = grouping_for(caller, src, index, dim, None, dim_size)
    if mode_of([src]) & DUAL:
        # Forward mode over reverse mode takes one more order of gradient than the op has. These ops have every order.
        groups.prepare_for_many_calls(needs_results=False)
        weights = _centred_scores(groups, src).exp_()
        weights = weights / groups.gather(_sum(groups, weights))
    else:
        weights = groups.softmax(_scores(groups, src))
        # The op's gradient reads its output, and the caller may edit the result.
        weights = weights.clone() if weights.requires_grad and weights.dtype == src.dtype else weights
    return groups.from_rows(weights.to(src.dtype), groups.length)


@scriptable
def log_softmax(caller: str, src: Tensor, index: Index, dim: int, eps: float, dim_size: int | None) -> Tensor:
    groups = grouping_for(caller, src, index, dim, None, dim_size)
    groups.prepare_for_many_calls(needs_results=False)
    centred = _centred_scores(groups, src)
    totals = groups.gather(_sum(groups, centred.exp()))
    return groups.from_rows((centred - (totals + eps).log()).to(src.dtype), groups.length)


@scriptable
def logsumexp(
    caller: str, src: Tensor, index: Index, dim: int, out: Tensor | None, dim_size: int | None, eps: float
) -> Tensor:
    groups = grouping_for(caller, src, index, dim, out, dim_size)
    groups.prepare_for_many_calls(needs_results=True)
    scores, held = _scores(groups, src), None if out is None else _widened(groups, out)
    largest, winners = groups.reduce(scores.detach(), "MAX")
    largest = largest.masked_fill(winners == scores.shape[0], -torch.inf)
    largest = largest if held is None else largest.maximum(held.detach())
    shift = largest.nan_to_num(0, 0, 0)
    totals = _sum(groups, (scores - groups.gather(shift)).exp_())
    totals = totals if held is None else totals + (held - shift).exp()
    has_terms = largest != -torch.inf
    # The logarithm of 0 is kept out of the branch that is not taken too, or its gradient would be NaN.
    result = torch.where(has_terms, totals + eps, 1).log() + shift
    if out is None or held is None:
        return groups.from_rows(result.to(src.dtype), groups.size)
    return out.copy_(groups.from_rows(torch.where(has_terms, result, held), groups.size))


@scriptable
def std(
    caller: str, src: Tensor, index: Index, dim: int, out: Tensor | None, dim_size: int | None, unbiased: bool
) -> Tensor:
    groups = grouping_for(caller, src, index, dim, out, dim_size)
    groups.prepare_for_many_calls(needs_results=True)
    if src.is_complex():
        raise InvalidArgumentError(f"{caller}: src must be real, got {describe(src)}")
    rows = _widened(groups, src)
    squares = _sum(groups, (rows - groups.gather(groups.reduce(rows, "MEAN")[0])).square())
    if out is not None:
        squares = squares + groups.to_rows(out)
        out.copy_(groups.from_rows(squares, groups.size))
    variance = squares / ((groups.counts(rows) - int(unbiased)).clamp(min=1).to(rows.dtype) + DIVISOR_SHIFT)
    # The square root has no finite slope at 0. There the gradient is 0, as it is for `torch.std`.
    is_constant = variance == 0
    result = torch.where(is_constant, 0, variance.masked_fill(is_constant, 1).sqrt())
    return groups.from_rows(result.to(src.dtype) if src.is_floating_point() else result, groups.size)
