"""What is known about a tensor without its data."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from phikernels.core.dtypes import DTYPE_CLASSES, DType, as_dtype, mend_dtypes
from phikernels.core.layouts import SPARSE, STRUCTURED, Layout, as_layout


@dataclass(frozen=True, init=False)
class Meta:
    """A tensor's shape, dtype and layout. An extent that depends on the data is None.

    A sparse tensor stores `nnz` sites of `sparse_dims` coordinates each: by default all axes but the last for
    COO, and always 2 for CSR.
    A ragged tensor has the shape of its values, and `sequences` counts the sequences of each level, outermost first.
    """

    shape: tuple[Any, ...]
    dtype: DType
    layout: Layout
    nnz: int | None
    sparse_dims: int
    sequences: tuple[Any, ...]

    def __init__(
        self,
        shape: Iterable[int | None],
        dtype: Any,
        layout: Layout | str = Layout.DENSE,
        *,
        nnz: int | None = None,
        sparse_dims: int | None = None,
        sequences: Iterable[int | None] = (),
    ) -> None:
        shape, layout = tuple(shape), layout if type(layout) is Layout else as_layout(layout)
        if sparse_dims is None:
            sparse_dims = 0 if layout not in SPARSE else 2 if layout is Layout.SPARSE_CSR else len(shape) - 1
        # Every new size makes several of these, and `object.__setattr__` is three times as slow.
        fields = self.__dict__
        fields["shape"], fields["ndim"], fields["layout"] = shape, len(shape), layout
        fields["dtype"] = dtype if type(dtype) in DTYPE_CLASSES and dtype.isnative else as_dtype(dtype)
        fields["nnz"], fields["sparse_dims"], fields["sequences"] = nnz, sparse_dims, tuple(sequences)

    if TYPE_CHECKING:

        @property
        def ndim(self) -> int: ...

    def __getstate__(self) -> list[Any]:
        return [self.shape, self.dtype, self.layout, self.nnz, self.sparse_dims, self.sequences]

    def __setstate__(self, state: list[Any]) -> None:
        mend_dtypes()
        Meta.__init__(self, *state[:3], nnz=state[3], sparse_dims=state[4], sequences=state[5])

    @property
    def values(self) -> "Meta":
        """The stored values, which is also the form of this tensor's gradient."""
        if self.layout in SPARSE:
            return Meta((self.nnz, *self.shape[self.sparse_dims :]), self.dtype)
        return Meta(self.shape, self.dtype) if self.layout in STRUCTURED else self

    def __str__(self) -> str:
        extents = ", ".join("?" if extent is None else str(extent) for extent in self.shape)
        layout = "" if self.layout is Layout.DENSE else f" {self.layout}"
        sites = "" if self.nnz is None else f" with {self.nnz} sites"
        sequences = f" in {self.sequences[-1]} sequences" if self.sequences else ""
        return f"{self.dtype}[{extents}]{layout}{sites}{sequences}"


def fits(actual: Meta, inferred: Meta) -> bool:
    """Say whether `actual` agrees with everything that `inferred` knows."""
    return (
        actual.dtype == inferred.dtype
        and actual.layout is inferred.layout
        and (actual.shape == inferred.shape or _same_extents(actual.shape, inferred.shape))
        and inferred.nnz in (None, actual.nnz)
        and (not inferred.sequences or _same_extents(actual.sequences, inferred.sequences))
    )


def _same_extents(actual: tuple[Any, ...], inferred: tuple[Any, ...]) -> bool:
    return len(actual) == len(inferred) and all(b is None or a == b for a, b in zip(actual, inferred, strict=True))
