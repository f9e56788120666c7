"""Converts attributes to their canonical forms. Each function takes the attribute's name, for its error."""

import contextlib
import numbers
import operator
from collections.abc import Callable, Sequence, Sized
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from phikernels.core.dtypes import DType, as_dtype
from phikernels.errors import InvalidArgumentError

T = TypeVar("T")


def integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} must be an integer, got {value!r}") from None
    if low is not None and number < low:
        raise InvalidArgumentError(f"{name} must be at least {low}, got {number}")
    if high is not None and number > high:
        raise InvalidArgumentError(f"{name} is {number:,}, past the limit of {high:,}")
    return number


def real(name: str, value: Any) -> float:
    is_numpy_scalar = isinstance(value, np.generic | np.ndarray) and not value.ndim
    if isinstance(value, numbers.Real) or (is_numpy_scalar and np.can_cast(value.dtype, float)):
        with contextlib.suppress(OverflowError):
            return float(value)
    raise InvalidArgumentError(f"{name} must be a real number, got {value!r}")


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise InvalidArgumentError(f"{name} must be True or False, got {value!r}")


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Return the one of `choices` that `value` spells, in any letter case."""
    if type(value) is str and value in choices:
        return value
    for known in choices:
        if isinstance(value, str) and value.lower() == known.lower():
            return known
    raise InvalidArgumentError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def triple(name: str, value: Any, convert: Callable[[str, Any], T]) -> tuple[T, T, T]:
    """Return one value for each of three axes, from one value or three."""
    several = isinstance(value, list | tuple | range) or (isinstance(value, Sized) and getattr(value, "ndim", 0) == 1)
    if several and len(value) != 3:
        raise InvalidArgumentError(f"{name} must be one number or three, got {value!r}")
    first, second, third = value if several else (value,) * 3
    return convert(name, first), convert(name, second), convert(name, third)


def scalar(name: str, value: Any) -> bool | int | float | complex:
    """Return a Python number for a number of any library, or for a tensor with no axes."""
    number = value
    if getattr(value, "shape", None) == ():
        number = (value if hasattr(value, "item") else np.asarray(value)).item()
    kinds: Any = ((bool, bool), (numbers.Integral, int), (numbers.Real, float), (numbers.Complex, complex))
    for kind, convert in kinds:
        if isinstance(number, kind):
            converted: complex = convert(number)
            return converted
    raise InvalidArgumentError(f"{name} must be a number, got {value!r}")


def sequence(value: Any) -> Sequence[Any]:
    """Return the items of a sequence or of a tensor with one axis. Any other value is the only item."""
    if getattr(value, "ndim", None) == 1:
        value = (value if hasattr(value, "tolist") else np.asarray(value)).tolist()
    return value if isinstance(value, list | tuple | range) else [value]


def int_array(name: str, value: Any) -> tuple[int, ...]:
    with contextlib.suppress(InvalidArgumentError):
        items = (scalar(name, item) if hasattr(item, "shape") else item for item in sequence(value))
        return tuple(integer(name, item) for item in items)
    raise InvalidArgumentError(f"{name} must be a sequence of integers, got {value!r}")


def data_type(name: str, value: Any) -> DType:
    return as_dtype(value, name)


# PHI's attribute types. An op's attribute with one of these annotations is converted by the function beside it.
Scalar: TypeAlias = Annotated[Any, scalar]
IntArray: TypeAlias = Annotated[Any, int_array]
DataType: TypeAlias = Annotated[Any, data_type]
