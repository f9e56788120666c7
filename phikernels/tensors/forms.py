"""Everything about a tensor that a dispatch decision depends on, as one object that hashes by identity."""

from typing import Any, TypeAlias

from phikernels.core.caches import cache
from phikernels.core.devices import CPU, Place
from phikernels.core.dtypes import DType, is_numeric
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta

# A Form without its sizes: the number of axes, dtype, layout, sparse axes, levels, place, and whether it is packed.
Outline: TypeAlias = tuple[int, DType, Layout, int, int, Place, bool]

EXTENT_TYPES = frozenset({int, type(None)})


class Form:
    __slots__ = ("meta", "outline", "packed", "place")

    def __init__(self, meta: Meta, place: Place, packed: bool) -> None:
        self.meta, self.place, self.packed = meta, place, packed
        self.outline: Outline = meta.ndim, meta.dtype, meta.layout, meta.sparse_dims, len(meta.sequences), place, packed


def form_with(outline: Outline) -> Form:
    """Return the Form that has this outline, and sizes that are all unknown."""
    ndim, dtype, layout, sparse_dims, levels, place, packed = outline
    return Form(Meta((None,) * ndim, dtype, layout, sparse_dims=sparse_dims, sequences=(None,) * levels), place, packed)


@cache(2048, typed=False)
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
    """Return one Form for all equal tensors, so that their calls share a plan. An eviction costs a second plan."""
    # 3.0 and NumPy's 3 find the same entry as 3, so whichever comes first must not become everybody's shape.
    if not EXTENT_TYPES.issuperset(map(type, shape)):
        shape = tuple(None if extent is None else int(extent) for extent in shape)
    return Form(Meta(shape, dtype, layout, nnz=nnz, sparse_dims=sparse_dims, sequences=sequences), place, packed)


@cache(2048, typed=False)
def form_of_array(shape: tuple[int, ...], dtype: DType, packed: bool) -> Form | None:
    """Return the Form of a NumPy array, or None if its dtype has to be converted or refused."""
    return form_of(shape, dtype, Layout.DENSE, CPU, packed) if is_numeric(dtype) and dtype.isnative else None
