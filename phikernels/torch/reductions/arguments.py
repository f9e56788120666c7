"""Checks the arguments that the scatter functions share. `caller` is the function that the user called."""

from typing import Any

import torch

from phikernels.core import attributes
from phikernels.core.limits import MAX_ROWS
from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.torch import internals
from phikernels.torch.memory.crossing import is_integral
from phikernels.torch.memory.indexes import FrozenIndex, Index, per_index, unwrap
from phikernels.torch.memory.operands import as_part
from phikernels.torch.modes import is_traced

SEGMENT_REDUCTIONS = {"sum": "SUM", "add": "SUM", "mean": "MEAN", "min": "MIN", "max": "MAX"}
SCATTER_REDUCTIONS = SEGMENT_REDUCTIONS | {"mul": "MUL"}


def describe(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__


def reduction_named(caller: str, reduce: Any, known: dict[str, str]) -> str:
    if not isinstance(reduce, str) or reduce.lower() not in known:
        raise InvalidArgumentError(f"{caller}: reduce must be one of {', '.join(known)}, got {reduce!r}")
    return known[reduce.lower()]


def checked_index(caller: str, name: str, given: Any, src: Any) -> Index:
    """Return an index or an indptr as integers that have no more axes than `src`, which is checked too."""
    if not isinstance(src, torch.Tensor) or not src.ndim or src.layout != torch.strided:
        raise InvalidArgumentError(f"{caller}: src must be a dense tensor with at least one axis, got {describe(src)}")
    is_usual = type(given) is torch.Tensor and given.dtype is torch.int64 and given.layout is torch.strided
    index = given if is_usual else as_part(f"{caller}: {name}", given)
    tensor = given if is_usual else unwrap(index)
    if not (is_usual or is_integral(tensor)) or tensor.ndim > src.ndim:
        raise InvalidArgumentError(
            f"{caller}: {name} must be integers with no more axes than src, {describe(src)}; got {describe(tensor)}"
        )
    return index


def checked_dim(caller: str, dim: Any, src: torch.Tensor) -> int:
    """Return `dim` counted from the first axis."""
    axis = dim if type(dim) is int else attributes.integer(f"{caller}: dim", dim)
    if not -src.ndim <= axis < src.ndim:
        raise OutOfRangeError(f"{caller}: dim {axis} is out of range for src of shape {tuple(src.shape)}")
    return axis % src.ndim


def last_axis(caller: str, name: str, index: Index) -> int:
    if not index.shape:
        raise InvalidArgumentError(f"{caller}: {name} must have at least one axis, got a scalar")
    return len(index.shape) - 1


def size_of_out(caller: str, out: Any, src: torch.Tensor, dim: int, size: Any = None) -> Any:
    """Return the size of `out` along `dim`. On the other axes it must be like `src`."""
    is_like_src = isinstance(out, torch.Tensor) and (out.dtype, out.device, out.ndim) == (
        src.dtype,
        src.device,
        src.ndim,
    )
    if is_like_src and tuple(out.shape) == resized(src.shape, dim, out.shape[dim] if size is None else size):
        return out.shape[dim]
    along = "any size" if size is None else f"the size {size}"
    found = f"{describe(out)} on {out.device}" if isinstance(out, torch.Tensor) else describe(out)
    raise InvalidArgumentError(
        f"{caller}: out must be like src, {describe(src)} on {src.device}, but with {along} along dim {dim}; "
        f"got {found}"
    )


def resized(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def result_size(caller: str, src: torch.Tensor, index: Index, dim: int, out: Any, dim_size: Any) -> Any:
    """Return the result's size along `dim`: that of `out`, or else `dim_size`, or else the least that fits `index`."""
    if out is not None:
        return size_of_out(caller, out, src, dim)
    if dim_size is None:
        return _kept_least_size(index) if isinstance(index, FrozenIndex) else _least_size(index)
    # Under torch.compile a symbol passes for an int, and comparing it would tie the graph to the outcome.
    if type(dim_size) is int and (torch.compiler.is_dynamo_compiling() or 0 <= dim_size <= MAX_ROWS):
        return dim_size
    if not is_traced([src]):
        return attributes.integer(f"{caller}: dim_size", dim_size, 0, MAX_ROWS)
    return size_from(dim_size) if isinstance(dim_size, torch.Tensor) else dim_size


def _least_size(index: torch.Tensor) -> Any:
    if is_traced([index]):
        # The added 0 serves an empty index without a branch on its length, which may be a symbol.
        return size_from(torch.nn.functional.pad(index.long().flatten() + 1, (0, 1)).max())
    # An index that is too large for any result is then reported as out of range.
    return min(max(int(index.long().max()) + 1, 0), MAX_ROWS) if index.numel() else 0


_kept_least_size = per_index(_least_size)


def size_from(number: torch.Tensor) -> Any:
    """Read a size. Under `torch.jit.trace` it follows the inputs only while it stays a tensor."""
    return number if not torch.compiler.is_dynamo_compiling() and internals.is_jit_tracing() else number.item()
