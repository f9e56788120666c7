"""All that the framework knows about other libraries' tensors. It imports none of those libraries.

Memory that arrives by DLPack has an owner, which may have saved it for a gradient or may take it to be immutable.
torch has a way to be told of a write. No other owner is known to, so in-place ops refuse their memory.
"""

import contextlib
import sys
import weakref
from typing import Any

from phikernels.core.dtypes import as_dtype
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta

# By the id of each live array that was made by DLPack: a torch tensor, or else the producer's class.
_owners: dict[int, tuple[Any, weakref.ref[Any]]] = {}


def _is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def exportable(value: Any) -> Any:
    """Apply the negation or conjugation that torch may have put off, which DLPack cannot describe."""
    return value.resolve_neg().resolve_conj() if _is_torch(value) else value


def inspectable(value: Any, name: str) -> Any:
    """Return a stand-in for a call that will not run, so that a tensor may require a gradient or have no memory."""
    if not _is_torch(value):
        return value
    if value.is_meta and str(value.layout) == "torch.strided":
        return Meta(value.shape, as_dtype(value.dtype, name))
    return value.detach()


def sparse_parts(value: Any) -> tuple[Layout, tuple[Any, ...]] | None:
    """Return the layout of a SciPy or torch sparse matrix, and its index arrays, values and shape."""
    if hasattr(value, "tocsr") and hasattr(value, "format"):
        if value.format == "csr" and value.ndim == 2:
            return Layout.SPARSE_CSR, (value.indptr, value.indices, value.data, value.shape)
        coo = value.tocoo()
        return Layout.SPARSE_COO, (coo.coords, coo.data, coo.shape)
    match _is_torch(value) and str(value.layout):
        case "torch.sparse_coo":
            return Layout.SPARSE_COO, (value._indices(), value._values(), value.shape)
        case "torch.sparse_csr":
            return Layout.SPARSE_CSR, (value.crow_indices(), value.col_indices(), value.values(), value.shape)
    return None


def borrowed(array: Any, producer: Any) -> Any:
    """Record that `array` is over the memory of a DLPack producer, and return it."""
    root = _root(array)
    key, forget = id(root), _owners.pop
    # A plugin's arrays may not take weak references. Then `is_shared` is False, and a direct write is still refused.
    with contextlib.suppress(TypeError):
        _owners[key] = producer if _is_torch(producer) else type(producer), weakref.ref(root, lambda _: forget(key, 0))
    return array


def _root(array: Any) -> Any:
    """Follow a view to the array that it was taken from."""
    while isinstance(base := getattr(array, "base", None), type(array)):
        array = base
    return array


def _owner(array: Any) -> Any:
    return _owners.get(id(_root(array)), (None,))[0]


def is_shared(array: Any, value: Any) -> bool:
    """Say whether `array`, which was made of the DLPack producer or sparse matrix `value`, is over its own memory."""
    if hasattr(value, "tocsr"):
        return array is value.data
    if _is_torch(value) and (value.is_neg() or value.is_conj()):
        return False
    return array is value or _owner(array) is not None


def unknown_owner(array: Any) -> str | None:
    """Name the class of the object that lent `array` its memory, if that object cannot be told of a write."""
    owner = _owner(array)
    return f"{owner.__module__}.{owner.__qualname__}" if isinstance(owner, type) else None


def report_write(array: Any) -> None:
    """Tell torch that `array` was written, if it is torch's. Autograd would otherwise use the new values unawares."""
    if _is_torch(owner := _owner(array)):
        sys.modules["torch"].autograd.graph.increment_version(owner)
