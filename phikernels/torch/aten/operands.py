"""Brings a call from torch into the form that a kernel may rely on, or says why it has no such form."""

import cmath
import re
from typing import Any

import torch

from phikernels.core import lists
from phikernels.core.dtypes import BFLOAT16
from phikernels.registry.schema import Attrs
from phikernels.torch import internals
from phikernels.torch.aten.schemas import CHOOSERS, Named, Operator, attribute_for_kernel
from phikernels.torch.memory.crossing import TORCH_DTYPES, torch_dtype

# The dtypes in which calls reach kernels.
DTYPES = TORCH_DTYPES | {torch_dtype(BFLOAT16), torch.float8_e4m3fn, torch.float8_e5m2}
# The names of the inputs that may hold integers or bools beside operands of another dtype.
SELECTORS = re.compile(r"ind|idx|mask|condition|target|offset|length|pivots|bag|repeats|sorter|seed|zero_point|ids")
# These say where and how torch holds a result, which is settled after the kernel has run.
PLACEMENT = ("device", "layout", "pin_memory", "memory_format")


class Declined(Exception):
    """No kernel serves this call. The message says why."""


def prepared(operator: Operator, named: Named) -> Named:
    """Return the arguments with a tensor for each number, and with elementwise operands promoted to one dtype."""
    for each in operator.inputs:
        if each.is_list and any(member is None for member in named[each.name]):
            raise Declined(f"{each.name} holds None, which no kernel can be given")
    if any(each.kind in ("Generator", "Storage") and named[each.name] is not None for each in operator.attributes):
        raise Declined("a kernel cannot be given a torch.Generator or a storage")
    if operator.base.startswith("as_strided"):
        raise Declined("it reads the storage around its argument")
    for tensor in operator.tensors(named):
        if tensor.dtype not in DTYPES:
            raise Declined(f"no kernel can be given {tensor.dtype}")
    if "pointwise" not in operator.tags and not operator.numbers(named):
        return named
    names = [each.name for each in operator.inputs if each.name not in CHOOSERS and not each.is_out]
    operands = {name: named[name] for name in names if named[name] is not None and not isinstance(named[name], list)}
    if len({getattr(each, "dtype", None) for each in operands.values()} | {None}) == 2 and not operator.numbers(named):
        return named
    dtype = internals.common_dtype(*operands.values())
    if any(name in operands and operands[name].dtype != dtype for name in operator.writes):
        raise Declined(f"it computes in {dtype}, and writes to another dtype")
    return named | {name: _promoted(name, value, dtype) for name, value in operands.items()}


def _promoted(name: str, value: Any, dtype: torch.dtype) -> torch.Tensor:
    """torch multiplies float16 by 1e5 in float32, so an operand that the common dtype cannot hold stays with torch."""
    if isinstance(value, torch.Tensor):
        is_wide = dtype.is_floating_point and dtype.itemsize > 2
        if value.itemsize > dtype.itemsize and not is_wide:
            raise Declined(f"{name} is {value.dtype}, which {dtype} may not hold")
        return value.to(dtype)
    try:
        tensor = torch.tensor(value, dtype=dtype, device="cpu")
        step = torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0
        if value != value or (cmath.isclose(tensor.item(), value, rel_tol=step) if step else tensor.item() == value):
            return tensor
    except (RuntimeError, OverflowError):
        pass
    raise Declined(f"{name} is {value}, which {dtype} cannot hold")


def mixed_input(operator: Operator, named: Named, converted: Any = ()) -> str | None:
    """Describe an input that a kernel would misread as the key's dtype, unless it is among those `converted` for it."""
    keys = operator.tensors(named, [operator.key or ""])
    for each in operator.inputs if keys else ():
        if each.is_out or each.name in converted:
            continue
        for tensor in lists.members(named[each.name]):
            is_selector = not (tensor.is_floating_point() or tensor.is_complex()) and SELECTORS.search(each.name)
            if tensor.dtype != keys[0].dtype and not is_selector:
                return f"{each.name} is {tensor.dtype} while {operator.key} is {keys[0].dtype}"
    return None


def attributes(operator: Operator, named: Named) -> Attrs:
    """Return the attributes that bear on the values of the results."""
    wanted = (each for each in operator.attributes if each.name not in PLACEMENT or not each.has_default)
    return {each.name: attribute_for_kernel(named[each.name]) for each in wanted}
