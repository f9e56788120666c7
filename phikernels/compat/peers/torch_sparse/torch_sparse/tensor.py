"""A sparse matrix, whose entries may have no values, or values with axes of their own. No values count as ones."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import phikernels.torch as pt
from phikernels.torch.reductions.arguments import SEGMENT_REDUCTIONS, reduction_named

from .storage import Partial, SparseStorage, pointers, refuse_member

Sizes = tuple[int | None, int | None]


class SparseTensor(Partial):
    def __init__(
        self,
        row: Tensor | None = None,
        rowptr: Tensor | None = None,
        col: Tensor | None = None,
        value: Tensor | None = None,
        sparse_sizes: Sizes | None = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> None:
        self.storage = SparseStorage(row, rowptr, col, value, sparse_sizes, is_sorted=is_sorted)

    # This hides a property of PyG's class, which may become the base of this one.
    storage: SparseStorage = None  # type: ignore[assignment]
    __getattr__ = refuse_member

    @classmethod
    def from_storage(cls, storage: SparseStorage) -> "SparseTensor":
        matrix = object.__new__(cls)
        matrix.storage = storage
        return matrix

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        sparse_sizes: Sizes | None = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> "SparseTensor":
        return cls(edge_index[0], None, edge_index[1], edge_attr, sparse_sizes, is_sorted)

    @classmethod
    def from_dense(cls, mat: Tensor, has_value: bool = True) -> "SparseTensor":
        row, col = (mat != 0).unsqueeze(-1).flatten(2).any(2).nonzero(as_tuple=True)
        return cls(row, None, col, mat[row, col] if has_value else None, (mat.shape[0], mat.shape[1]), True)

    @classmethod
    def from_torch_sparse_coo_tensor(cls, mat: Tensor, has_value: bool = True) -> "SparseTensor":
        mat = mat.to_sparse_coo().coalesce()
        return cls.from_edge_index(mat.indices(), mat.values() if has_value else None, (mat.shape[0], mat.shape[1]))

    from_torch_sparse_csr_tensor = from_torch_sparse_coo_tensor

    @classmethod
    def from_scipy(cls, mat: Any, has_value: bool = True) -> "SparseTensor":
        mat = mat.tocsr().tocoo()
        value = torch.tensor(mat.data) if has_value else None
        return cls(torch.tensor(mat.row), None, torch.tensor(mat.col), value, mat.shape)

    @classmethod
    def eye(
        cls,
        M: int,
        N: int | None = None,
        has_value: bool = True,
        dtype: torch.dtype | None = None,
        device: Any = None,
        fill_cache: bool = False,
    ) -> "SparseTensor":
        sizes = M, M if N is None else N
        index = torch.arange(min(sizes), device=device)
        matrix = cls(index, None, index, None, sizes, True)
        return matrix.fill_value(1.0, dtype) if has_value else matrix

    def coo(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.storage.row(), self.storage.col(), self.storage.value()

    def csr(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.storage.rowptr(), self.storage.col(), self.storage.value()

    def csc(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.t().csr()

    def sparse_sizes(self) -> tuple[int, int]:
        return self.storage.sparse_sizes()

    def sparse_size(self, dim: int) -> int:
        return self.sparse_sizes()[dim]

    def sizes(self) -> list[int]:
        value = self.storage.value()
        return [*self.sparse_sizes(), *(() if value is None else value.shape[1:])]

    def size(self, dim: int) -> int:
        return self.sizes()[dim]

    def dim(self) -> int:
        return len(self.sizes())

    def nnz(self) -> int:
        return len(self.storage.col())

    def has_value(self) -> bool:
        return self.storage.has_value()

    def requires_grad(self) -> bool:
        return self.has_value() and self._values().requires_grad

    def device(self) -> torch.device:
        return self.storage.col().device

    def is_cuda(self) -> bool:
        return self.storage.col().is_cuda

    def dtype(self) -> torch.dtype:
        return self._values().dtype

    def __repr__(self) -> str:
        row, col, value = self.coo()
        return f"SparseTensor(row={row}, col={col}, val={value}, size={tuple(self.sizes())}, nnz={self.nnz()})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SparseTensor) or self.sizes() != other.sizes():
            return False
        return all(
            a is b if a is None or b is None else a.equal(b) for a, b in zip(self.coo(), other.coo(), strict=True)
        )

    def is_symmetric(self) -> bool:
        return self == self.t()

    def _values(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the values, or else ones of `dtype`."""
        value = self.storage.value()
        return torch.ones(self.nnz(), dtype=dtype, device=self.device()) if value is None else value

    def _entries(self, picked: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        row, col, value = self.coo()
        return row[picked], col[picked], None if value is None else value[picked]

    def _with(self, row: Tensor, col: Tensor, value: Tensor | None) -> "SparseTensor":
        return SparseTensor(row, None, col, value, self.sparse_sizes())

    def set_value(self, value: Tensor | None, layout: str | None = None) -> "SparseTensor":
        return self.from_storage(self.storage.set_value(value, layout))

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> "SparseTensor":
        self.storage.set_value_(value, layout)
        return self

    def fill_value(self, fill_value: float, dtype: torch.dtype | None = None) -> "SparseTensor":
        return self.set_value(torch.full((self.nnz(),), float(fill_value), dtype=dtype, device=self.device()))

    def sparse_resize(self, sparse_sizes: tuple[int, int]) -> "SparseTensor":
        row, col, value = self.coo()
        return SparseTensor(row, None, col, value, sparse_sizes, True)

    def to(self, *arguments: Any, **keywords: Any) -> "SparseTensor":
        (row, col, _), value = self.coo(), self._values().to(*arguments, **keywords)
        return self._with(row.to(value.device), col.to(value.device), value if self.has_value() else None)

    def cpu(self) -> "SparseTensor":
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> "SparseTensor":
        return self.to("cuda" if device is None else device)

    def clone(self) -> "SparseTensor":
        return self.masked_select_nnz(torch.ones_like(self.storage.col(), dtype=torch.bool))

    def detach(self) -> "SparseTensor":
        return self.set_value(self._values().detach() if self.has_value() else None)

    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:
        (row, col, _), values = self.coo(), self._values(dtype)
        return values.new_zeros(self.sizes()).index_put((row, col), values)

    def to_torch_sparse_coo_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        index = torch.stack(self.coo()[:2])
        return torch.sparse_coo_tensor(index, self._values(dtype), self.sizes(), check_invariants=False)

    def to_torch_sparse_csr_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.sparse_csr_tensor(*self.csr()[:2], self._values(dtype), self.sizes(), check_invariants=False)

    def to_scipy(self, layout: str | None = None, dtype: torch.dtype | None = None) -> Any:
        row, col, values = (each.numpy(force=True) for each in (*self.coo()[:2], self._values(dtype)))
        matrix = importlib.import_module("scipy.sparse").coo_matrix((values, (row, col)), self.sizes())
        return matrix.asformat(layout or "coo")

    def t(self) -> "SparseTensor":
        row, col, value = self._entries(self.storage.csr2csc())
        return SparseTensor(col, None, row, value, self.sparse_sizes()[::-1], True)

    def coalesce(self, reduce: str = "sum") -> "SparseTensor":
        row, col, value = self.coo()
        is_first = torch.ones_like(row, dtype=torch.bool)
        is_first[1:] = (row.diff() != 0) | (col.diff() != 0)
        merged = None if value is None else pt.segment_coo(value, is_first.cumsum(0) - 1, reduce=reduce)
        return self._with(row[is_first], col[is_first], merged)

    def to_symmetric(self, reduce: str = "sum") -> "SparseTensor":
        (row, col, value), size = self.coo(), max(self.sparse_sizes())
        values = None if value is None else torch.cat([value, value])
        return SparseTensor(torch.cat([row, col]), None, torch.cat([col, row]), values, (size, size)).coalesce(reduce)

    def masked_select_nnz(self, mask: Tensor, layout: str | None = None) -> "SparseTensor":
        return self._with(*self._entries(self.storage.in_row_order(mask, layout)))

    def _rows(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """For each entry of the rows that `index` names, return its place in `index` and among all entries."""
        counts = self.storage.rowcount()[index]
        owners = torch.repeat_interleave(counts)
        shifts = self.storage.rowptr()[:-1][index] - pointers(counts)[:-1]
        return owners, shifts[owners] + torch.arange(len(owners), device=owners.device)

    def index_select(self, dim: int, idx: Tensor) -> "SparseTensor":
        dim = range(self.dim())[dim]
        if dim > 1:
            return self.set_value(self._values().index_select(dim - 1, idx))
        if dim == 1:
            return self.t().index_select(0, idx).t()
        row, picked = self._rows(idx)
        _, col, value = self._entries(picked)
        return SparseTensor(row, None, col, value, (len(idx), self.size(1)), True)

    def narrow(self, dim: int, start: int, length: int) -> "SparseTensor":
        return self.index_select(dim, torch.arange(self.size(dim), device=self.device()).narrow(0, start, length))

    def __getitem__(self, index: Any) -> "SparseTensor":
        """Select along each axis in turn, by an integer, a slice, a mask or a list of indexes. No axis is dropped."""
        parts, matrix = list(index) if isinstance(index, tuple) else [index], self
        for at in [at for at, part in enumerate(parts) if part is Ellipsis][:1]:
            parts[at : at + 1] = [slice(None)] * (self.dim() - len(parts) + 1)
        for dim, part in enumerate(parts):
            matrix = matrix.index_select(dim, torch.arange(self.size(dim), device=self.device())[part].reshape(-1))
        return matrix

    def remove_diag(self, k: int = 0) -> "SparseTensor":
        return self.masked_select_nnz(self.storage.col() - self.storage.row() != k)

    def _diagonal_rows(self, k: int) -> Tensor:
        return torch.arange(self.size(0), device=self.device())[max(-k, 0) : max(self.size(1) - k, 0)]

    def set_diag(self, values: Tensor | None = None, k: int = 0) -> "SparseTensor":
        (row, col, value), added = self.remove_diag(k).coo(), self._diagonal_rows(k)
        if value is not None:
            diagonal = value.new_ones(()) if values is None else values.to(value.dtype)
            value = torch.cat([value, diagonal.expand(len(added), *value.shape[1:])])
        return self._with(torch.cat([row, added]), torch.cat([col, added + k]), value)

    def fill_diag(self, fill_value: float, k: int = 0) -> "SparseTensor":
        return self.set_diag(self._values().new_full((), fill_value), k)

    def _reduce(self, dim: int | None, reduce: str) -> Tensor:
        values, axis = self._values(), None if dim is None else range(self.dim())[dim]
        if axis in (0, 1):
            return pt.scatter(values, self.coo()[1 - axis], 0, None, self.size(1 - axis), reduce)  # type: ignore[arg-type]
        reduced: Tensor = getattr(values, {"min": "amin", "max": "amax"}.get(reduce, reduce))(axis and axis - 1)
        return reduced

    def sum(self, dim: int | None = None) -> Tensor:
        return self._reduce(dim, "sum")

    def mean(self, dim: int | None = None) -> Tensor:
        return self._reduce(dim, "mean")

    def min(self, dim: int | None = None) -> Tensor:
        return self._reduce(dim, "min")

    def max(self, dim: int | None = None) -> Tensor:
        return self._reduce(dim, "max")

    def mul_nnz(self, other: Tensor, layout: str | None = None) -> "SparseTensor":
        other = self.storage.in_row_order(other, layout) if layout == "csc" else other
        values = self._values(other.dtype)
        return self.set_value(values * (other.to(values.dtype) if values.is_floating_point() else other))

    def mul(self, other: Tensor) -> "SparseTensor":
        """Scale the rows by a tensor of `[rows, 1, ...]`, or the columns by one of `[1, columns, ...]`."""
        row, col, _ = self.coo()
        shape = tuple(other.shape[:2]) if isinstance(other, Tensor) else type(other).__name__
        if shape not in (wanted := ((self.size(0), 1), (1, self.size(1)))):
            raise ValueError(f"SparseTensor.mul: other must be dense, of shape {wanted[0]} or {wanted[1]}; got {shape}")
        return self.mul_nnz(other[row, 0] if shape == wanted[0] else other[0, col])

    __mul__ = __rmul__ = mul

    def matmul(self, other: Any, reduce: str = "sum") -> Any:
        """Multiply by a dense `[..., columns, C]` or by a sparse matrix, with `reduce` in place of the sum."""
        pool_type, is_sparse = reduction_named("matmul", reduce, SEGMENT_REDUCTIONS), isinstance(other, SparseTensor)
        shape = other.sizes() if is_sparse else list(other.shape)
        if self.dim() != 2 or shape[-2:-1] != [self.size(1)]:
            raise ValueError(f"matmul: the shapes {self.sizes()} and {shape} cannot be multiplied")
        row, col, value = self.coo()
        if is_sparse:
            left, right = other._rows(col)
            has_value = self.has_value() or other.has_value()
            products = self._values()[left] * other._values()[right] if has_value else None
            sizes = self.size(0), other.size(1)
            return SparseTensor(row[left], None, other.storage.col()[right], products, sizes).coalesce(reduce)
        x, attrs = other.movedim(-2, 0), {"pool_type": pool_type, "out_size": self.size(0)}
        if value is None:
            return pt.graph_send_recv(x, col, row, **attrs)[0].movedim(0, -2).contiguous()
        return pt.graph_send_ue_recv(x, value.to(x.dtype), col, row, **attrs)[0].movedim(0, -2).contiguous()

    __matmul__ = spmm = spspmm = matmul


def cat(tensors: Sequence[SparseTensor], dim: int | Sequence[int]) -> SparseTensor:
    """Join along the rows or the columns, or with `dim=(0, 1)` along the diagonal."""
    axes = {range(tensors[0].dim())[each] for each in ([dim] if isinstance(dim, int) else dim)}
    if not axes <= {0, 1}:
        raise ValueError(f"cat: dim must be 0, 1 or (0, 1), got {dim}")
    indexes, sizes = [], []
    for axis in (0, 1):
        extents = [each.size(axis) for each in tensors]
        starts = itertools.accumulate(extents, initial=0) if axis in axes else itertools.repeat(0)
        parts = [each.storage.col() if axis else each.storage.row() for each in tensors]
        indexes.append(torch.cat([part + start for part, start in zip(parts, starts, strict=False)]))
        sizes.append(sum(extents) if axis in axes else max(extents))
    value = torch.cat([each._values() for each in tensors]) if any(each.has_value() for each in tensors) else None
    return SparseTensor(indexes[0], None, indexes[1], value, (sizes[0], sizes[1]))


def coalesce(index: Tensor, value: Tensor | None, m: int, n: int, op: str = "add") -> tuple[Tensor, Tensor | None]:
    """Sort the entries of an `m` by `n` matrix, and reduce the values of those that are repeated."""
    row, col, value = SparseTensor.from_edge_index(index, value, (m, n)).coalesce(op).coo()
    return torch.stack([row, col]), value
