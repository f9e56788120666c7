"""Casts a call's floating inputs as `torch.autocast` asks. torch.compile traces this file."""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels.core import lists
from phikernels.core.caches import cache
from phikernels.registry import listing
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry
from phikernels.torch.memory.crossing import phi_dtype
from phikernels.torch.memory.operands import Operand, map_values, values_of
from phikernels.torch.modes import constant

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def cast(op: Op, inputs: Sequence[Operand]) -> list[Operand]:
    """Follow the op's `autocast` rule, or cast to float32 if it has no kernel for that dtype."""
    floats = [values for each in inputs for values in lists.members(values_of(each)) if _is_cast(values)]
    if not floats:
        return list(inputs)
    dtype = torch.float32
    if op.autocast == "lower":
        dtype = torch.get_autocast_dtype(floats[0].device.type)
    elif op.autocast == "promote" and all(values.dtype == floats[0].dtype for values in floats):
        dtype = floats[0].dtype
    if not _has_kernel(op.name, dtype):
        dtype = torch.float32
    return [map_values(lambda values: values.to(dtype) if _is_cast(values) else values, each) for each in inputs]


def _is_cast(values: Any) -> bool:
    return (
        isinstance(values, torch.Tensor)
        and values.dtype in DTYPES
        and not values.is_meta
        and torch.is_autocast_enabled(values.device.type)
    )


@constant
def _has_kernel(op: str, dtype: torch.dtype) -> bool:
    return _is_listed(registry.revision, op, dtype)


@cache(1024)
def _is_listed(revision: int, op: str, dtype: torch.dtype) -> bool:
    return bool(listing.kernels(op=op, dtype=phi_dtype(dtype)))
