"""Element types: NumPy's numeric dtypes and bool, and every dtype of `ml_dtypes`."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from phikernels.errors import InvalidArgumentError

DType: TypeAlias = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INDEX_DTYPES: tuple[DType, ...] = (np.dtype(np.int32), np.dtype(np.int64))
# The classes of the usual numeric dtypes.
DTYPE_CLASSES = frozenset(type(np.dtype(code)) for code in (*"?bhilqBHILQefdFD", BFLOAT16))
_ADDED = [
    np.dtype(each) for each in vars(ml_dtypes).values() if isinstance(each, type) and issubclass(each, np.generic)
]
_STATES: list[Any] = [dtype.__reduce__()[2] for dtype in _ADDED]


def mend_dtypes() -> None:
    """Undo what opening a pickle from another version of ml_dtypes has done to this process's dtypes.

    It overwrites their flags. That changes their hashes, and so no table finds them, not even `ml_dtypes.finfo`'s.
    """
    for dtype, state in zip(_ADDED, _STATES, strict=True):
        if dtype.flags != state[-1]:
            dtype.__setstate__(state)  # type: ignore[attr-defined]


def as_dtype(value: Any, name: str = "dtype") -> DType:
    """Return `value` as a numeric dtype in native byte order."""
    try:
        # NumPy would read None as float64.
        if value is None:
            raise TypeError
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        # torch and Paddle spell theirs as `torch.float32`.
        spelling = str(value).lower().removeprefix("torch.").removeprefix("paddle.")
        if spelling != str(value) and value is not None:
            return as_dtype(spelling, name)
        raise InvalidArgumentError(f"{name} must be a numeric dtype, got {value!r}") from None
    if not is_numeric(dtype):
        raise InvalidArgumentError(f"{name} must be numeric, got dtype {dtype}")
    return dtype if dtype.isnative else np.dtype(dtype.type)


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def can_index(dtype: DType, shape: tuple[Any, ...]) -> bool:
    """Accept integers, or no elements at all, since an empty list becomes an array of floats."""
    return dtype.kind in "iu" or (is_floating(dtype) and 0 in shape)


def is_floating(dtype: DType) -> bool:
    return dtype.kind == "f" or "float" in dtype.type.__name__
