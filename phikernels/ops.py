"""Every op as a function with its own signature and docstring: `phikernels.ops.mode(x, axis=-1)`."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from phikernels import discovery as _discovery
from phikernels import registry as _registry
from phikernels.errors import UnknownOpError as _UnknownOpError


class _NoSuchOp(_UnknownOpError, AttributeError):
    """Also an AttributeError, so that `hasattr` can ask."""


def __getattr__(name: str) -> _Callable[..., _Any]:
    if name.startswith("__"):
        raise AttributeError(name)
    try:
        return _discovery.find_op(name).function
    except _UnknownOpError as error:
        raise _NoSuchOp(str(error)) from None


def __dir__() -> list[str]:
    _discovery.plugins()
    return sorted(_registry.ops)
