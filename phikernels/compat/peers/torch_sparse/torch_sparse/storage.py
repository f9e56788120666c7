"""The entries of a sparse matrix, in the order of their rows and then their columns."""

import copy
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from phikernels.compat.absent import missing_names


class Partial:
    """A class that has only some of its peer's members. Python lets only a base other than `object` be replaced."""


def refuse_member(self: Any, name: str) -> NoReturn:
    missing_names(f"torch_sparse.{type(self).__name__}")(name)


def pointers(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def _checked(name: str, index: Any) -> Tensor:
    if not isinstance(index, Tensor) or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        found = f"{index.dtype} of shape {tuple(index.shape)}" if isinstance(index, Tensor) else type(index).__name__
        raise ValueError(f"SparseTensor: {name} must be a vector of integers, got {found}")
    return index.long().contiguous()


def _extent(name: str, index: Tensor, size: int | None) -> int:
    low, high = map(int, index.aminmax()) if len(index) else (0, -1)
    if low < 0 or (size is not None and high >= size):
        raise ValueError(f"SparseTensor: {name} runs from {low} to {high}, which does not fit the size {size}")
    return high + 1 if size is None else int(size)


class SparseStorage(Partial):
    """Holds the entries. The arguments that only save work in torch_sparse are ignored."""

    # Files that torch_sparse wrote have these names, and PyG reads the caches.
    _row: Tensor | None
    _rowptr: Tensor | None = None
    _csr2csc: Tensor | None = None

    def __init__(
        self,
        row: Tensor | None = None,
        rowptr: Tensor | None = None,
        col: Tensor | None = None,
        value: Tensor | None = None,
        sparse_sizes: tuple[int | None, int | None] | None = None,
        rowcount: Tensor | None = None,
        colptr: Tensor | None = None,
        colcount: Tensor | None = None,
        csr2csc: Tensor | None = None,
        csc2csr: Tensor | None = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> None:
        rows, columns = sparse_sizes or (None, None)
        if row is None and rowptr is not None:
            row = torch.repeat_interleave(_checked("rowptr", rowptr).diff())
            rows = len(rowptr) - 1 if rows is None else rows
        row, col = _checked("row", row), _checked("col", col)
        for name, each in (("row", row), ("value", value)):
            if each is not None and each.shape[:1] != col.shape:
                raise ValueError(f"SparseTensor: col has {len(col)} entries, but {name} has shape {tuple(each.shape)}")
        self._sparse_sizes = _extent("row", row, rows), _extent("col", col, columns)
        if not is_sorted and ((keys := row * self._sparse_sizes[1] + col).diff() < 0).any():
            order = keys.argsort(stable=True)
            row, col, value = row[order], col[order], None if value is None else value[order]
        self._row, self._col, self._value = row, col, value

    __getattr__ = refuse_member

    def row(self) -> Tensor:
        if self._row is None:
            self._row = torch.repeat_interleave(self.rowcount())
        return self._row

    def col(self) -> Tensor:
        return self._col

    def value(self) -> Tensor | None:
        return self._value

    def has_value(self) -> bool:
        return self._value is not None

    def sparse_sizes(self) -> tuple[int, int]:
        return self._sparse_sizes

    def rowptr(self) -> Tensor:
        if self._rowptr is None:
            self._rowptr = pointers(self.row().bincount(minlength=self._sparse_sizes[0]))
        return self._rowptr

    def rowcount(self) -> Tensor:
        return self.rowptr().diff()

    def colcount(self) -> Tensor:
        return self._col.bincount(minlength=self._sparse_sizes[1])

    def colptr(self) -> Tensor:
        return pointers(self.colcount())

    def csr2csc(self) -> Tensor:
        if self._csr2csc is None:
            self._csr2csc = self._col.argsort(stable=True)
        return self._csr2csc

    def csc2csr(self) -> Tensor:
        return self.csr2csc().argsort()

    def in_row_order(self, values: Tensor, layout: str | None) -> Tensor:
        """Reorder a tensor that has a slice for each entry, in the order that `layout` names."""
        if layout not in (None, "coo", "csr", "csc"):
            raise ValueError(f"SparseTensor: layout must be 'coo', 'csr' or 'csc', got {layout!r}")
        if values.shape[:1] != self._col.shape:
            raise ValueError(f"SparseTensor: there are {len(self._col)} entries, got shape {tuple(values.shape)}")
        return values[self.csc2csr()] if layout == "csc" else values

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> Self:
        self._value = None if value is None else self.in_row_order(value, layout)
        return self

    def set_value(self, value: Tensor | None, layout: str | None = None) -> Self:
        return copy.copy(self).set_value_(value, layout)
