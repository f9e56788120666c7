"""Converts a sparse matrix between the COO and CSR layouts. The structure is converted once, on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core.devices import CPU, Place
from phikernels.core.layouts import Layout
from phikernels.errors import InvalidArgumentError
from phikernels.tensors.base import Tensor, assemble
from phikernels.tensors.sites import expand_rows, find_repeat


def in_sparse_layout(matrix: Tensor, layout: Layout) -> Tensor:
    """Convert a tensor with two sparse axes. Entries keep their order, unless CSR needs them sorted by row."""
    if matrix.layout is layout:
        return matrix
    place = matrix.place
    if layout is Layout.SPARSE_COO:
        crows, cols = matrix.crows, matrix.cols
        key = in_sparse_layout, crows
        sites = cols.cached(key, lambda: _frozen(expand_rows(crows.numpy(), cols.numpy()), place), evictable=True)
        return assemble(matrix.data, place, layout, (sites,), matrix.shape)
    structure, order = _compressed(matrix)
    return assemble(reordered(matrix.values, order).data, place, layout, structure, matrix.shape)


def row_order(coo: Tensor) -> NDArray[Any] | None:
    """Return the entry of a COO matrix at each position of its CSR form, or None if the order is the same."""
    return _compressed(coo)[1]


def reordered(values: Tensor, order: NDArray[Any] | None) -> Tensor:
    return values if order is None else assemble(values.numpy()[order], CPU).to(values.place)


def _compressed(coo: Tensor) -> tuple[tuple[Tensor, Tensor], NDArray[Any] | None]:
    def compress() -> tuple[tuple[Tensor, Tensor], NDArray[Any] | None]:
        # The sites may have been built with check=False.
        if repeat := find_repeat(coo.indices.numpy(), coo.shape[:2]):
            raise InvalidArgumentError(f"indices: {repeat}")
        rows, cols = coo.indices.numpy()
        order = np.argsort(rows, kind="stable") if (rows[1:] < rows[:-1]).any() else None
        if order is not None:
            rows, cols = rows[order], cols[order]
        crows = np.searchsorted(rows, np.arange(coo.shape[0] + 1)).astype(np.int64)
        return (_frozen(crows, coo.place), _frozen(cols, coo.place)), order

    return coo.indices.cached((_compressed, coo.shape[:2]), compress, evictable=True)


def _frozen(host: NDArray[Any], place: Place) -> Tensor:
    return assemble(host, CPU).freeze().to(place)
