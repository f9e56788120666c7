"""How a tensor's values are arranged."""

import enum

from phikernels.errors import InvalidArgumentError, suggest


class Layout(enum.Enum):
    """A tensor's layout. `ANY` is for registration only, and matches every dense layout."""

    DENSE = "dense"
    NCHW = "nchw"
    NHWC = "nhwc"
    NCDHW = "ncdhw"
    NDHWC = "ndhwc"
    SPARSE_COO = "sparse_coo"
    SPARSE_CSR = "sparse_csr"
    RAGGED = "ragged"
    ANY = "any"

    # Enum's own hash is Python code, and layouts are hashed on the way of every call.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.value


# The names of these layouts spell out their axes.
LABELLED = frozenset({Layout.NCHW, Layout.NHWC, Layout.NCDHW, Layout.NDHWC})
SPARSE = frozenset({Layout.SPARSE_COO, Layout.SPARSE_CSR})
STRUCTURED = SPARSE | {Layout.RAGGED}
# The dispatcher converts a sparse matrix to the other layout if a backend has a kernel only for that one.
OTHER_SPARSE = {Layout.SPARSE_COO: Layout.SPARSE_CSR, Layout.SPARSE_CSR: Layout.SPARSE_COO}


def as_layout(value: Layout | str) -> Layout:
    if type(value) is Layout:
        return value
    try:
        return Layout(str(value).lower())
    except ValueError:
        raise InvalidArgumentError(f"unknown layout {value!r}; {suggest(value, map(str, Layout))}") from None


def can_label(layout: Layout, ndim: int) -> bool:
    """Whether a dense tensor with `ndim` axes can have this layout."""
    return layout is Layout.DENSE or (layout in LABELLED and len(layout.value) == ndim)


def permutation(source: Layout, target: Layout) -> tuple[int, ...] | None:
    """The transpose from one labelled layout to another, if they have the same axes."""
    if source in LABELLED and target in LABELLED and len(source.value) == len(target.value):
        return tuple(source.value.index(axis) for axis in target.value)
    return None


def serving(layout: Layout) -> tuple[Layout, ...]:
    """The registered layouts that take a tensor of `layout`, best first."""
    return (layout,) if layout in STRUCTURED or layout is Layout.ANY else (layout, Layout.ANY)
