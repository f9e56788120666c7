"""Gives each attribute a type in torch's schema language, and converts values to and from that type.

torch.compile traces `typed` and `as_literal`. Annotations are not enforced, so a value may not fit its type. It then
travels as a Python literal, with `...` in place of each number, since a number may be a symbol.
"""

import ast
import collections.abc
import math
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from phikernels.core import attributes
from phikernels.core.caches import cache
from phikernels.core.devices import Place
from phikernels.core.dtypes import as_dtype
from phikernels.errors import InvalidArgumentError
from phikernels.registry.schema import REQUIRED, Attrs, Op
from phikernels.torch.memory.crossing import torch_dtype
from phikernels.torch.modes import constant

# Ends the type of one number or several, such as a stride.
ONE_OR_MORE = "[1]"
SIMPLE_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    Place: "str",
    attributes.Scalar: "Scalar",
    attributes.IntArray: "SymInt[]",
    attributes.DataType: "ScalarType",
}
INTEGERS, REALS = (int, torch.SymInt), (float, torch.SymFloat)
NUMBERS = (*INTEGERS, *REALS, complex)
PYTHON_TYPES: dict[str, Any] = {"bool": bool, "SymInt": INTEGERS, "float": REALS, "Scalar": NUMBERS, "str": str}


class Misfit:
    """What `typed` returns for a value that does not have the type."""


def type_of(op: Op, name: str) -> str:
    """Return an attribute's type, from its annotation or else from its default. It ends in `?` if None is a value."""
    declared, allows_none = op.annotations.attribute_types[name]
    is_union = typing.get_origin(declared) in (typing.Union, types.UnionType)
    choices = typing.get_args(declared) if is_union else (declared,)
    found = {_type_for(choice) for choice in choices if choice is not types.NoneType}
    for number in ("SymInt", "float"):
        if found == {number, f"{number}[]"}:
            found = {number + ONE_OR_MORE}
    chosen = (found.pop() if len(found) == 1 else None) or _type_like(op.defaults[name])
    return f"{chosen}?" if allows_none else chosen


def _type_for(annotation: Any) -> str | None:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return _type_like(members[0])
    if origin in (list, tuple, collections.abc.Sequence) and members:
        member = _type_for(members[0])
        return f"{member}[]" if member in ("bool", "SymInt", "float", "Scalar") else None
    return next((name for known, name in SIMPLE_TYPES.items() if annotation == known), None)


def _type_like(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return "SymInt[]" if all(type(item) is int for item in value) else "Scalar[]"
    return SIMPLE_TYPES.get(type(value), "Scalar")


def declaration(op: Op, name: str, *, may_be_absent: bool) -> str:
    """Write an attribute's part of a schema. None stands for a default that the schema language cannot write."""
    declared, default = type_of(op, name), op.defaults[name]
    if default is REQUIRED and not may_be_absent:
        return f"{declared} {name}"
    text = _default_text(typed(declared, default)) if isinstance(default, (str, list, tuple, *NUMBERS)) else None
    return f"{declared.removesuffix('?')}? {name}=None" if text is None else f"{declared} {name}={text}"


def _default_text(value: Any) -> str | None:
    if isinstance(value, list) and all(type(item) is int for item in value):
        return str(value)
    if isinstance(value, str):
        return f'"{value}"' if value.isascii() and value.isidentifier() else None
    return repr(value) if isinstance(value, (int, float)) and math.isfinite(value) and abs(value) < 2**63 else None


def plain(value: Any) -> Any:
    """Replace NumPy's and torch's numbers and arrays by Python's, and a device by its name."""
    if isinstance(value, (np.generic, np.ndarray, torch.Tensor)):
        return value.tolist() if value.ndim else value.item()
    if isinstance(value, range):
        return tuple(range(value.start, value.stop, value.step))
    if isinstance(value, (list, tuple)):
        items = [plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return str(value) if isinstance(value, (torch.device, Place)) else value


def typed(declared: str, value: Any) -> Any:
    """Return a plain value as torch takes it for this type, or else `Misfit`."""
    if value is None:
        return None if declared.endswith("?") else Misfit
    declared = declared.removesuffix("?")
    if declared == "ScalarType":
        return _as_torch_dtype(value)
    member = declared.partition("[")[0]
    if ONE_OR_MORE in declared and not isinstance(value, (list, tuple)):
        return [value] if _fits(member, value) else Misfit
    if not declared.endswith("]"):
        return value if _fits(declared, value) else Misfit
    if not isinstance(value, (list, tuple)) or (ONE_OR_MORE in declared and len(value) == 1):
        return Misfit
    return list(value) if all(_fits(member, item) for item in value) else Misfit


def _fits(declared: str, value: Any) -> bool:
    if isinstance(value, bool):
        return declared in ("bool", "Scalar")
    return isinstance(value, PYTHON_TYPES[declared])


@constant
def _as_torch_dtype(value: Any) -> Any:
    try:
        return torch_dtype(as_dtype(value))
    except InvalidArgumentError:
        return Misfit


def untyped(op: Op, declared: str, name: str, value: Any) -> Any:
    """Undo `typed`. A sequence becomes a tuple, unless it is annotated as a list."""
    if not isinstance(value, list | tuple):
        return value
    if ONE_OR_MORE in declared and len(value) == 1:
        return value[0]
    annotation, _ = op.annotations.attribute_types[name]
    is_list = list in (annotation, typing.get_origin(annotation), type(op.defaults[name]))
    return list(value) if is_list else tuple(value)


def as_literal(name: str, value: Any, numbers: list[Any]) -> str:
    """Write a plain value, and add its numbers to `numbers`."""
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, NUMBERS):
        numbers.append(value)
        return "..."
    if isinstance(value, (list, tuple)):
        items = "".join([f"{as_literal(name, item, numbers)}, " for item in value])
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    raise InvalidArgumentError(
        f"in a traced call {name} must be None, a number, a string or a sequence of them, got {type(value).__name__}"
    )


_parsed = cache(1024)(ast.literal_eval)


def from_literal(literal: str, numbers: Sequence[Any]) -> Attrs:
    remaining = iter(numbers)
    return {name: _filled(template, remaining) for name, template in _parsed(literal).items()}


def _filled(template: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(template, (list, tuple)):
        return type(template)(_filled(item, numbers) for item in template)
    return next(numbers) if template is ... else template
