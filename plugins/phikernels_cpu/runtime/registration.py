"""Registers a kernel for this backend."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import phikernels as phi

F = TypeVar("F", bound=Callable[..., Any])

FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = (*FLOATS, "int32", "int64")


def kernel(
    op: str, layout: phi.Layout = phi.Layout.ANY, dtypes: Sequence[str] = FLOATS, **options: Any
) -> Callable[[F], F]:
    # The prefix finds the built-in op even where a plugin has taken its name.
    return phi.register_kernel(f"phi.{op}", backend="cpu", layout=layout, dtypes=dtypes, **options)
