"""Makes Tensors of other libraries' arrays and sparse matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from phikernels.core import foreign
from phikernels.core.layouts import STRUCTURED, Layout, as_layout, can_label
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.tensors.base import Tensor, as_tensor, assemble, sealed
from phikernels.tensors.construction import sparse_coo, sparse_csr


def tensor(data: Any, *, dtype: Any = None, place: Any = None, layout: Layout | str | None = None) -> Tensor:
    """Make a Tensor of a NumPy or device array, a DLPack producer, nested lists, or a SciPy or torch sparse matrix.

    It shares the memory of `data` unless `dtype`, `place` or a foreign byte order needs a copy. A sparse matrix's
    repeated entries are summed. `layout` (NCHW, NHWC, NCDHW or NDHWC) only labels the axes: nothing is transposed.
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
        if hasattr(value, "_as_phi_tensor"):
            own: Tensor = value._as_phi_tensor()
            return own
        if sparse := foreign.sparse_parts(value):
            layout, parts = sparse
            # SciPy and torch both define a repeated site as the sum of its values.
            build: Callable[..., Tensor] = sparse_coo if layout is Layout.SPARSE_COO else sparse_csr
            return build(*parts, duplicates="sum")
    except InvalidArgumentError as error:
        open_with(name, error)
        raise
    return as_tensor(value, name)
