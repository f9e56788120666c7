"""Everything about a tensor that a dispatch decision depends on, as one object that hashes by identity."""

import functools
from dataclasses import dataclass
from typing import Any

from phikernels.devices import Place
from phikernels.dtypes import DType
from phikernels.layouts import Layout
from phikernels.metas import Meta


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
