"""Makes Tensors of other libraries' arrays and sparse matrices."""

from typing import Any

import numpy as np

from phikernels.core.layouts import STRUCTURED, Layout, as_layout, can_label
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.tensors.base import Tensor, as_tensor, assemble, sealed
from phikernels.tensors.construction import sparse_coo, sparse_csr


def tensor(data: Any, *, dtype: Any = None, place: Any = None, layout: Layout | str | None = None) -> Tensor:
    """Make a Tensor of a NumPy or device array, a DLPack producer, nested lists, or a SciPy or torch sparse matrix.

    It shares the memory of `data` unless `dtype`, `place` or a foreign byte order needs a copy.
    `layout` only labels the axes: nothing is transposed.
    """
    result = converted(data, "data")
    if layout is not None and (label := as_layout(layout)) is not result.layout:
        if result.layout in STRUCTURED or not can_label(label, result.ndim):
            raise InvalidArgumentError(f"layout {label} cannot label {result.meta}")
        relabelled = assemble(result.data, result.place, label)
        result = sealed(relabelled) if result.frozen else relabelled
    if dtype is not None:
        result = result.astype(dtype)
    return result if place is None else result.to(place)


def converted(value: Any, name: str) -> Tensor:
    """Make a Tensor of anything that `tensor` takes. `name` is for errors."""
    if isinstance(value, Tensor | np.ndarray):
        return as_tensor(value, name)
    try:
        # The bridge's Sparse, Ragged and FrozenIndex convert themselves.
        structured = value._as_phi_tensor() if hasattr(value, "_as_phi_tensor") else _from_sparse(value)
    except InvalidArgumentError as error:
        open_with(name, error)
        raise
    return structured or as_tensor(value, name)


def _from_sparse(value: Any) -> Tensor | None:
    """Both libraries define a repeated site as the sum of its values. Neither is imported here."""
    if hasattr(value, "tocsr") and hasattr(value, "format"):
        if value.format == "csr" and value.ndim == 2:
            return sparse_csr(value.indptr, value.indices, value.data, value.shape, duplicates="sum")
        coo = value.tocoo()
        return sparse_coo(np.stack(coo.coords), coo.data, coo.shape, duplicates="sum")
    match str(getattr(value, "layout", None)):
        case "torch.sparse_coo":
            return sparse_coo(value._indices(), value._values(), value.shape, duplicates="sum")
        case "torch.sparse_csr":
            return sparse_csr(value.crow_indices(), value.col_indices(), value.values(), value.shape, duplicates="sum")
    return None
