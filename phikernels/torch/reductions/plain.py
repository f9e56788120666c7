"""torch_scatter's functions in torch's own operators, for programs that must load without phikernels.

TorchScript compiles all of this. The results are those of the stand-in, but for rounding, and torch checks the
arguments.
"""

import torch
from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expand `src` to the shape of `other`. One axis lies along `dim`, and more are aligned with the first axes."""
    if src.dim() == 1:
        for _ in range(dim % other.dim()):
            src = src.unsqueeze(0)
    for _ in range(other.dim() - src.dim()):
        src = src.unsqueeze(-1)
    return src.expand_as(other)


def _filled(src: Tensor, index: Tensor, dim: int, dim_size: int | None, value: int) -> Tensor:
    """Make a tensor of the result's shape."""
    shape = list(src.shape)
    if dim_size is not None:
        shape[dim] = dim_size
    else:
        # The added 0 serves an empty index without a branch on its length.
        size = torch.cat([index.reshape(-1).long() + 1, index.new_zeros([1], dtype=torch.int64)]).max()
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            shape[dim] = int(size)
        else:
            # A trace follows a size only while it is a tensor. TorchScript cannot parse a list of mypy's error codes.
            shape[dim] = size if torch.jit.is_tracing() else size.item()  # type: ignore
    return src.new_full(shape, value)


def _widened(src: Tensor) -> Tensor:
    return src.float() if src.dtype == torch.float16 or src.dtype == torch.bfloat16 else src


def _add(totals: Tensor, src: Tensor, index: Tensor, dim: int) -> Tensor:
    return _widened(totals).scatter_add(dim, broadcast(index.long(), src, dim), _widened(src))


def _gather(reduced: Tensor, src: Tensor, index: Tensor, dim: int) -> Tensor:
    return reduced.gather(dim, broadcast(index.long(), src, dim))


def _counts(like: Tensor, src: Tensor, index: Tensor, dim: int) -> Tensor:
    """Count the elements of each result, in a shape that broadcasts against `like`."""
    if index.dim() == 1:
        index = index.long().expand(src.size(dim))
        return broadcast(index.new_zeros([like.size(dim)]).scatter_add(0, index, torch.ones_like(index)), like, dim)
    return _add(torch.zeros_like(like, dtype=torch.int64), torch.ones_like(src, dtype=torch.int64), index, dim)


def _delivered(result: Tensor, src: Tensor, out: Tensor | None) -> Tensor:
    return result.to(src.dtype) if out is None else out.copy_(result)


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    held = _filled(src, index, dim, dim_size, 0) if out is None else out
    return _delivered(_add(held, src, index, dim), src, out)


def _mean(src: Tensor, index: Tensor, dim: int, held: Tensor, rounding: str) -> Tensor:
    counts = _counts(held, src, index, dim).clamp(min=1)
    if src.is_floating_point() or src.is_complex():
        return _add(held, src, index, dim) / counts
    return torch.div(_add(held.long(), src.long(), index, dim), counts, rounding_mode=rounding)


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    held = _filled(src, index, dim, dim_size, 0) if out is None else out
    return _delivered(_mean(src, index, dim, held, "floor"), src, out)


def _extreme(src: Tensor, index: Tensor, dim: int, held: Tensor, reduce: str, competes: bool) -> Tensor:
    """Pick the first minimum or maximum that is not masked. `held` fills the rest, and if it `competes` it may win."""
    index, length, values = broadcast(index.long(), src, dim), src.size(dim), src.detach()
    masked = -torch.inf if reduce == "max" else torch.inf
    if src.is_floating_point():
        values = values.masked_fill(values.isnan(), masked)
    best = held.detach().scatter_reduce(dim, index, values, "a" + reduce, include_self=False)
    positions = broadcast(torch.arange(length, device=src.device), src, dim)
    candidates = positions.masked_fill((values != best.gather(dim, index)) | (values == masked), length)
    winners = torch.full_like(held, length, dtype=torch.int64).scatter_reduce(dim, index, candidates, "amin")
    wins = winners < length
    if competes:
        wins = wins & (best > held if reduce == "max" else best < held)
    # One more slice gives the segments that have no winner something to read.
    return torch.where(wins, torch.cat([src, _filled(src, index, dim, 1, 0)], dim).gather(dim, winners), held)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    if reduce == "sum" or reduce == "add":
        return scatter_sum(src, index, dim, out, dim_size)
    if reduce == "mean":
        return scatter_mean(src, index, dim, out, dim_size)
    # Autograd saves what `out` holds, which is about to be overwritten.
    held = _filled(src, index, dim, dim_size, int(reduce == "mul")) if out is None else out.clone()
    if reduce == "mul":
        return _delivered(held.scatter_reduce(dim, broadcast(index.long(), src, dim), src, "prod"), src, out)
    if reduce == "min" or reduce == "max":
        return _delivered(_extreme(src, index, dim, held, reduce, out is not None), src, out)
    raise ValueError(f"scatter: reduce must be one of sum, add, mean, min, max, mul, got '{reduce}'")


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    dim = indptr.dim() - 1
    # The slices before the first pointer and after the last get a segment each. Every pointer starts a new segment.
    indptr = indptr.long()
    starts = _filled(indptr, indptr, dim, src.size(dim) + 1, 0).scatter_add(dim, indptr, torch.ones_like(indptr))
    index = starts.cumsum(dim).narrow(dim, 0, src.size(dim))
    size = indptr.size(dim) + 1
    if reduce == "mean":
        padded = _mean(src, index, dim, _filled(src, index, dim, size, 0), "trunc")
    elif reduce != "mul":
        padded = scatter(src, index, dim, None, size, reduce)
    else:
        raise ValueError("segment_csr: reduce must be one of sum, add, mean, min, max, got 'mul'")
    return _delivered(padded.narrow(dim, 1, size - 2).contiguous(), src, out)


def _largest(scores: Tensor, index: Tensor, dim: int, like: Tensor) -> Tensor:
    lowest = torch.full_like(like, -torch.inf, dtype=scores.dtype)
    return lowest.scatter_reduce(dim, broadcast(index.long(), scores, dim), scores.detach(), "amax")


def _finite(shift: Tensor) -> Tensor:
    return shift.masked_fill(~shift.isfinite(), 0)


def _centred(src: Tensor, index: Tensor, dim: int, dim_size: int | None) -> tuple[Tensor, Tensor]:
    """Return the scores less their segment's maximum, and for each score the segment's sum of exponentials."""
    scores, zeros = _widened(src), _filled(src, index, dim, dim_size, 0)
    centred = scores - _gather(_finite(_largest(scores, index, dim, zeros)), src, index, dim)
    return centred, _gather(_add(zeros, centred.exp(), index, dim), src, index, dim)


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    centred, totals = _centred(src, index, dim, dim_size)
    return (centred.exp() / totals).to(src.dtype)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    centred, totals = _centred(src, index, dim, dim_size)
    return (centred - (totals + eps).log()).to(src.dtype)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    scores, held = _widened(src), _widened(_filled(src, index, dim, dim_size, 0) if out is None else out)
    term = torch.full_like(held, -torch.inf) if out is None else held
    largest = _largest(scores, index, dim, held).maximum(term.detach())
    shift, has_terms = _finite(largest), largest != -torch.inf
    totals = _add((term - shift).exp(), (scores - _gather(shift, src, index, dim)).exp(), index, dim)
    return _delivered(torch.where(has_terms, (totals + eps).masked_fill(~has_terms, 1).log() + shift, held), src, out)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    values = _widened(src) if src.is_floating_point() else src.float()
    held = (_filled(src, index, dim, dim_size, 0) if out is None else out).to(values.dtype)
    means = _mean(values, index, dim, torch.zeros_like(held), "floor")
    squares = _add(held, (values - _gather(means, src, index, dim)).square(), index, dim)
    if out is not None:
        out.copy_(squares)
    # torch_scatter adds 1e-6 to the divisor.
    variance = squares / ((_counts(held, src, index, dim) - int(unbiased)).clamp(min=1).to(values.dtype) + 1e-6)
    result = variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)
    return result.to(src.dtype) if src.is_floating_point() else result
