"""Canonical forms of scalar arguments. Each function takes the argument's name, for its error."""

import contextlib
import numbers
import operator
from collections.abc import Callable, Sequence, Sized
from typing import Any, TypeVar

import numpy as np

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
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise InvalidArgumentError(f"{name} must be True or False, got {value!r}")


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """The one of `choices` that `value` spells, in any letter case."""
    for known in choices:
        if isinstance(value, str) and value.lower() == known.lower():
            return known
    raise InvalidArgumentError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def triple(name: str, value: Any, convert: Callable[[str, Any], T]) -> tuple[T, T, T]:
    """One value for each of three axes, from one value or three."""
    several = isinstance(value, list | tuple | range) or (isinstance(value, Sized) and getattr(value, "ndim", 0) == 1)
    if several and len(value) != 3:
        raise InvalidArgumentError(f"{name} must be one number or three, got {value!r}")
    first, second, third = value if several else (value,) * 3
    return convert(name, first), convert(name, second), convert(name, third)
