"""Everything about a tensor that a dispatch decision depends on, as one object that hashes by identity."""

import functools
from dataclasses import dataclass
from typing import Any

from phikernels.core.devices import CPU, Place
from phikernels.core.dtypes import DType, is_numeric
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    meta: Meta
    place: Place
    packed: bool


@functools.lru_cache(maxsize=2048)
def form_of(
    shape: tuple[Any, ...],
    dtype: DType,
    layout: Layout,
    place: Place,
    packed: bool,
    nnz: int | None = None,
    sparse_dims: int = 0,
    sequences: tuple[int, ...] = (),
) -> Form:
    """Equal tensors share one Form, so their calls share one plan. An eviction costs only a second plan."""
    # 3.0 and NumPy's 3 find the same entry as 3, so whichever comes first must not become everybody's shape.
    shape = tuple(None if extent is None else int(extent) for extent in shape)
    return Form(Meta(shape, dtype, layout, nnz=nnz, sparse_dims=sparse_dims, sequences=sequences), place, packed)


@functools.lru_cache(maxsize=2048)
def form_of_array(shape: tuple[int, ...], dtype: DType, packed: bool) -> Form | None:
    """Return the Form of a NumPy array, or None if its dtype has to be converted or refused."""
    return form_of(shape, dtype, Layout.DENSE, CPU, packed) if is_numeric(dtype) and dtype.isnative else None
