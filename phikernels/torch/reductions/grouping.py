"""Turns a tensor and a broadcast index into rows with one id each, and runs the segment ops on those rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from phikernels.core.limits import MAX_ROWS
from phikernels.dispatcher.bounds import check_range
from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.registry.discovery import find_op
from phikernels.torch import internals
from phikernels.torch.functions import function_for
from phikernels.torch.memory.crossing import to_phi
from phikernels.torch.memory.devices import torch_stream
from phikernels.torch.memory.indexes import FrozenIndex, Index, freeze, is_worth_caching, per_index, snapshot, unwrap
from phikernels.torch.memory.operands import Ragged
from phikernels.torch.modes import guard_or_false, guard_or_true, is_traced, uncompiled

_segment_reduce = function_for(find_op("segment_reduce"))
_segment_gather = function_for(find_op("segment_reduce_grad"))
_segment_softmax = function_for(find_op("segment_softmax"))
_segment_prod = function_for(find_op("segment_prod"))

# With more segments than both of these, renumbering the ids costs less than filling the empty segments.
SEGMENTS_PER_ROW, FEW_SEGMENTS = 8, 4096


class Grouping:
    """Says which of `size` results each element of a tensor of `shape` belongs to, along `dim`.

    The other axes on which the index varies are batch axes. They are flattened with `dim` into rows, and each batch
    gets `size` segments of its own. The remaining axes stay within a row, so an index is never expanded along them.
    A Ragged is passed to the ops as it is.
    """

    def __init__(self, caller: str, shape: Sequence[int], index: Index | Ragged, dim: int, size: int) -> None:
        self.caller, self.index, self.dim, self.size, self.length = caller, index, dim, size, shape[dim]
        self.batch_axes: tuple[int, ...] = ()
        self.batch_shape: tuple[int, ...] = ()
        self.segments, self.ids = size, index
        if not isinstance(index, Ragged):
            extents = index.shape
            is_along_dim = len(extents) == 1 and extents[0] == self.length
            if not guard_or_true(is_along_dim):
                self._broadcast(shape)
        # Whether a tensor is arranged in rows as it is.
        self.is_rows = not dim and not self.batch_axes

    def _broadcast(self, shape: Sequence[int]) -> None:
        given = unwrap(self.index)
        # As in torch_scatter, an index with one axis lies along `dim`, and any other is aligned with the first axes.
        before = self.dim if given.ndim == 1 else 0
        aligned = _aligned(given, before, len(shape))
        for axis, (found, wanted) in enumerate(zip(aligned.shape, shape, strict=True)):
            if guard_or_false(found != wanted) and found != 1:
                raise InvalidArgumentError(
                    f"{self.caller}: index has {found} entries along axis {axis}, but src has {wanted}; "
                    f"the shape {tuple(given.shape)} cannot be broadcast to {tuple(shape)}"
                )
        self.batch_axes = tuple(axis for axis in range(len(shape)) if axis != self.dim and _varies(aligned, axis))
        self.batch_shape = tuple(shape[axis] for axis in self.batch_axes)
        self.segments = math.prod(self.batch_shape) * self.size
        if not isinstance(self.segments, torch.Tensor) and statically_known_true(self.segments > MAX_ROWS):
            raise InvalidArgumentError(
                f"{self.caller}: an index of shape {tuple(given.shape)} and a size of {self.size} along dim make "
                f"{self.segments} results, and the limit is {MAX_ROWS}"
            )
        kept = (*self.batch_axes, self.dim)
        if self.batch_axes and not is_traced([given]):
            self._check_index()
        number: Callable[..., Any] = _kept_ids if isinstance(self.index, FrozenIndex) else _ids
        self.ids = number(self.index, before, len(shape), kept, (*self.batch_shape, self.length), self.size)

    def prepare_for_many_calls(self, *, needs_results: bool) -> None:
        """Look the ids up in the cache once. If only rows are returned, also make memory follow them, not `size`."""
        ids = unwrap(self.ids)
        if is_traced([ids]):
            return
        if not needs_results and self.segments > max(SEGMENTS_PER_ROW * len(ids), FEW_SEGMENTS):
            self._check_index()
            used, self.ids = torch.unique(ids.long(), return_inverse=True)
            self.segments = len(used)
        if isinstance(self.ids, torch.Tensor) and is_worth_caching(self.ids):
            self.ids = snapshot(self.ids)

    def to_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Arrange a tensor that is shaped like the source, or like the result."""
        if self.is_rows:
            return tensor
        kept = (*self.batch_axes, self.dim)
        return tensor.movedim(kept, tuple(range(len(kept)))).flatten(0, len(self.batch_axes))

    def from_rows(self, rows: torch.Tensor, length: int) -> torch.Tensor:
        """Undo `to_rows`, for a tensor that has `length` slices along `dim`."""
        if self.is_rows:
            return rows
        kept = (*self.batch_axes, self.dim)
        batches: torch.Tensor = rows.unflatten(0, (*self.batch_shape, length))
        return batches.movedim(tuple(range(len(kept))), kept).contiguous()

    def positions(self, winners: torch.Tensor) -> torch.Tensor:
        """Turn rows into positions along `dim`. A winner past the last row becomes one past the last position."""
        if not self.batch_axes:
            return self.from_rows(winners.long(), self.size)
        starts = _starts(self.batch_shape, self.length, winners.device).expand(*self.batch_shape, self.size)
        starts = starts.reshape(self.segments, *[1] * (winners.ndim - 1))
        return self.from_rows((winners - starts).clamp(max=self.length), self.size)

    def reduce(self, rows: torch.Tensor, reduction: str, skip_masked: bool = False) -> tuple[torch.Tensor, Any]:
        """Return one row for each segment, and for MIN and MAX the winning rows."""
        if rows.dtype.is_complex and reduction not in ("SUM", "MEAN"):
            raise InvalidArgumentError(f"{self.caller}: a {rows.dtype} src can only be summed or averaged")
        if rows.dtype == torch.uint64 and reduction not in ("SUM", "MUL"):
            raise InvalidArgumentError(f"{self.caller}: a {rows.dtype} src can only be summed or multiplied")
        if reduction == "MUL":
            return self._run(_segment_prod, rows)[0], None
        out, _, winners = self._run(_segment_reduce, rows, pool_type=reduction, skip_masked=skip_masked)
        return out, winners

    def gather(self, reduced: torch.Tensor) -> torch.Tensor:
        """Return, for each row, the row of `reduced` that belongs to its segment."""
        gathered: torch.Tensor = self._run(_segment_gather, reduced, pool_type="SUM")[0]
        return gathered

    def softmax(self, rows: torch.Tensor) -> torch.Tensor:
        weights: torch.Tensor = self._run(_segment_softmax, rows)[0]
        return weights

    def counts(self, rows: torch.Tensor) -> torch.Tensor:
        """Count each segment's rows, in a shape that broadcasts against the reduction of `rows`."""
        counts, _ = self.reduce(torch.ones(rows.shape[0], dtype=torch.int32, device=rows.device), "SUM")
        return counts.view(self.segments, *[1] * (rows.ndim - 1))

    def _run(self, op: Callable[..., Any], values: torch.Tensor, **attrs: Any) -> Any:
        """Return the op's outputs, of which the first has the dtype of `values`, whether or not the op takes it."""
        dtype = values.dtype
        is_taken = dtype.is_floating_point or dtype in (torch.int32, torch.int64)
        if not is_taken:
            values = torch.view_as_real(values.resolve_conj()) if dtype.is_complex else values.long()
        try:
            outputs = op(values, self.ids, num_segments=self.segments, **attrs)
        except OutOfRangeError:
            self._check_index()
            raise
        out, *others = outputs if type(outputs) is tuple else (outputs,)
        if not is_taken:
            out = torch.view_as_complex(out) if dtype.is_complex else out.to(dtype)
        return out, *others

    @uncompiled
    def _check_index(self) -> None:
        """Check the range as the ops do, but speak of the index as the user gave it."""
        index = unwrap(self.index)
        if not internals.is_transformed(index):
            try:
                with torch_stream(index.device):
                    # A frozen index is read only once.
                    read = self.index._frozen if isinstance(self.index, FrozenIndex) else None
                    read = to_phi(index, "index") if read is None else read
                    check_range(f"{self.caller}: index", read, range(self.size))
            except OutOfRangeError as error:
                raise error from None


def _aligned(index: torch.Tensor, before: int, ndim: int) -> torch.Tensor:
    return index[(None,) * before + (...,) + (None,) * (ndim - before - index.ndim)]


def _ids(
    index: torch.Tensor, before: int, ndim: int, kept: tuple[int, ...], shape: tuple[int, ...], size: int
) -> torch.Tensor:
    """Return one id for each row. `kept` has the batch axes and then `dim`, and `shape` has their extents."""
    picked = tuple(slice(None) if axis in kept else 0 for axis in range(ndim))
    by_batch = _aligned(index, before, ndim)[picked].movedim(sorted(kept).index(kept[-1]), -1).expand(shape)
    if len(kept) == 1:
        return by_batch
    by_batch = by_batch.long()
    ids = by_batch + _starts(shape[:-1], size, index.device)
    # An index out of range must not reach into another batch. Where it cannot be read first, the op refuses it.
    return (torch.where((by_batch >= 0) & (by_batch < size), ids, -1) if is_traced([index]) else ids).flatten()


_kept_ids = per_index(lambda index, *arguments: freeze(_ids(index, *arguments)))


def _starts(batch_shape: tuple[int, ...], step: int, device: torch.device) -> torch.Tensor:
    """Return the first of each batch's `step` rows, shaped as `[*batch_shape, 1]`."""
    return (torch.arange(math.prod(batch_shape), device=device) * step).view(*batch_shape, 1)


def _varies(index: torch.Tensor, axis: int) -> bool:
    """Tell whether an index may hold different values along an axis. One that was expanded along it does not."""
    extent = index.shape[axis]
    # An exported program does not check the strides of its later inputs.
    is_expanded = not internals.is_exporting() and guard_or_false(index.stride(axis) == 0) and extent > 0
    return not guard_or_false(extent == 1) and not is_expanded
