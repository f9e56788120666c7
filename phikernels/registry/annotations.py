"""Reads the annotations of an op's function: which tensors are lists or optional, and PHI's attribute types."""

import collections.abc
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

from phikernels.core import attributes
from phikernels.core.devices import Place
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.registry.places import as_place
from phikernels.registry.schema import Annotations

Converter = Callable[[str, Any], Any]

CONVERTERS = (attributes.scalar, attributes.int_array, attributes.data_type)
LISTS = (list, collections.abc.Sequence)
# As a return type, a tuple holds the op's several outputs.
INPUT_LISTS = (*LISTS, tuple)


def read(body: Callable[..., Any], outputs: Sequence[str]) -> Annotations:
    signature = inspect.signature(body)
    tensor_types: dict[str, tuple[Any, bool]] = {}
    attribute_types: dict[str, tuple[Any, bool]] = {}
    for name, parameter in signature.parameters.items():
        declared, allows_none = _without_none(_evaluated(parameter.annotation, body))
        types_by_name = attribute_types if parameter.kind is parameter.KEYWORD_ONLY else tensor_types
        types_by_name[name] = declared, allows_none or parameter.default is None
    converters = {
        name: functools.partial(_unless_none, convert) if allows_none else convert
        for name, (declared, allows_none) in attribute_types.items()
        if (convert := _converter(declared))
    }
    return Annotations(
        list_inputs=frozenset(name for name, (each, _) in tensor_types.items() if _is_list_of_metas(each, INPUT_LISTS)),
        list_outputs=_list_outputs(_evaluated(signature.return_annotation, body), outputs),
        optional_inputs=frozenset(name for name, (_, allows_none) in tensor_types.items() if allows_none),
        converters=converters,
        place_attribute=next((name for name, (declared, _) in attribute_types.items() if declared is Place), None),
        attribute_types=attribute_types,
    )


def _evaluated(annotation: Any, body: Callable[..., Any]) -> Any:
    """Evaluate an annotation that is a string. One that names something unknown stays a string, and declares little."""
    if not isinstance(annotation, str):
        return annotation
    # The usual names are supplied too, since they may be imported only for type checking, or inside a function.
    package = sys.modules["phikernels"]
    usual = {**vars(typing), **vars(package), "phi": package, "phikernels": package}
    try:
        return eval(annotation, usual | getattr(inspect.unwrap(body), "__globals__", {}))
    except Exception:
        return annotation


def _without_none(annotation: Any) -> tuple[Any, bool]:
    """Split `T | None` into `T` and True."""
    if isinstance(annotation, str | typing.ForwardRef):
        return annotation, "None" in str(annotation) or "Optional" in str(annotation)
    if typing.get_origin(annotation) is typing.Annotated and not _converter(annotation):
        return _without_none(annotation.__origin__)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else (annotation,)
    others = [choice for choice in choices if choice not in (None, types.NoneType)]
    return others[0] if len(others) == 1 else annotation, len(others) < len(choices)


def _is_list_of_metas(annotation: Any, containers: tuple[type, ...] = LISTS) -> bool:
    members = typing.get_args(annotation)
    return typing.get_origin(annotation) in containers and bool(members) and _without_none(members[0])[0] is Meta


def _list_outputs(returned: Any, outputs: Sequence[str]) -> frozenset[str]:
    # With several outputs, `list[Meta]` holds one Meta for each of them, and declares no list.
    each = (returned,) if len(outputs) == 1 else typing.get_args(returned)
    pairs = zip(outputs, each, strict=False)
    return frozenset(name for name, annotation in pairs if _is_list_of_metas(_without_none(annotation)[0]))


def _converter(annotation: Any) -> Converter | None:
    if annotation is Place:
        return _place
    if typing.get_origin(annotation) in INPUT_LISTS and typing.get_args(annotation):
        convert = _converter(typing.get_args(annotation)[0])
        return convert and functools.partial(_each, convert)
    return next((mark for mark in getattr(annotation, "__metadata__", ()) if mark in CONVERTERS), None)


def _place(name: str, value: Any) -> Place:
    try:
        return as_place(value)
    except InvalidArgumentError as error:
        open_with(name, error)
        raise


def _each(convert: Converter, name: str, value: Any) -> tuple[Any, ...]:
    return tuple(convert(f"{name}[{at}]", item) for at, item in enumerate(attributes.sequence(value)))


def _unless_none(convert: Converter, name: str, value: Any) -> Any:
    return None if value is None else convert(name, value)
