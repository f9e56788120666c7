"""Defines an op from torch's schema, with torch's meta kernel for its shapes and its CPU kernel as `reference`."""

import contextlib
import difflib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from phikernels.core import lists
from phikernels.core.attributes import DataType, IntArray, Scalar
from phikernels.core.devices import Place
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, UnknownOpError
from phikernels.registration import define_op, register_kernel
from phikernels.registry.entries import REFERENCE
from phikernels.registry.schema import REQUIRED, Attrs
from phikernels.torch.aten import checks, inference, keys, operands, samples, schemas
from phikernels.torch.aten.schemas import Argument, Named, Operator
from phikernels.torch.memory import crossing

ATTRIBUTE_TYPES: dict[str, Any] = {"int": int, "float": float, "bool": bool, "number": Scalar, "ScalarType": DataType}
ATTRIBUTE_TYPES |= {"str": str, "Layout": str, "MemoryFormat": str, "Device": Place}

IMPORTED_BY = os.getpid()


def define(name: str) -> None:
    """Define the op with this name, which starts with `aten.`."""
    if name not in schemas.overloads():
        raise UnknownOpError(f"unknown op {name!r}; {_advice(name)}")
    operator = schemas.operator_for(schemas.overloads()[name])

    def body(*metas: Any, **attrs: Any) -> Any:
        return _infer(operator, metas, attrs)

    def reference(ctx: Any, /, *tensors: Any, **attrs: Any) -> Any:
        return _on_the_cpu(operator, tensors, attrs)

    body.__qualname__, body.__doc__ = name, f"Compute torch's {operator.schema}"
    vars(body)["__signature__"] = _signature(operator)
    reference.__module__, reference.__qualname__ = "torch.ops", name
    outputs = _output_names(operator)
    viewed = operator.key if operator.is_view and not operator.writes else None
    define_op(
        name,
        outputs=outputs,
        key=operator.key,
        mutates=operator.writes,
        views=dict.fromkeys(outputs, viewed) if viewed else None,
        normalize=lambda *metas, **attrs: {each: tuple(value) for each, value in attrs.items() if type(value) is list},
        bounds=checks.bounds_of(operator),
        # Attention is random only with dropout, which its samples leave out.
        random=operator.is_random and "attention" not in name,
        samples=functools.partial(samples.samples, operator),
    )(body)
    register_kernel(name, backend=REFERENCE, dtypes=sorted(map(str, operands.DTYPES)))(reference)


def _advice(name: str) -> str:
    known, short = schemas.overloads(), name.removesuffix(".default")
    if short in known:
        return f"did you mean {short}?"
    base, by_base = name.split(".")[1], schemas.overloads_by_base()
    bases = [base] if base in by_base else difflib.get_close_matches(base, by_base, 4, 0.7)
    operators = (schemas.operator_for(each) for close in bases for each in by_base[close])
    near = [each.name for each in operators if not any(argument.is_out for argument in each.inputs)]
    return f"did you mean {' or '.join(near)}?" if near else f"torch {torch.__version__} has no such operator"


def _signature(operator: Operator) -> inspect.Signature:
    parameters: list[inspect.Parameter] = []
    may_be_absent = True
    for each in reversed(operator.inputs):
        may_be_absent = may_be_absent and each.is_optional
        kind, default = inspect.Parameter.POSITIONAL_OR_KEYWORD, None if may_be_absent else REQUIRED
        parameters.insert(0, inspect.Parameter(each.name, kind, default=default, annotation=_tensor_type(each)))
    for each in operator.attributes:
        default = schemas.attribute_for_kernel(each.default) if each.has_default else REQUIRED
        parameter = inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=default)
        parameters.append(parameter.replace(annotation=_attribute_type(each)))
    results = [_tensor_type(each) for each in operator.results] or [None]
    return inspect.Signature(parameters, return_annotation=results[0] if len(results) == 1 else tuple[*results])  # type: ignore[valid-type]


def _tensor_type(argument: Argument) -> Any:
    return list[Meta] if argument.is_list else Meta | None if argument.is_optional else Meta


def _attribute_type(argument: Argument) -> Any:
    declared = ATTRIBUTE_TYPES.get(argument.kind, Any)
    if argument.is_list:
        declared = IntArray if declared is int else tuple[declared, ...]  # type: ignore[valid-type]
    return declared | None if argument.is_optional else declared


def _output_names(operator: Operator) -> list[str]:
    """An operator that returns nothing gets one output, which is always None."""
    usual = [f"out{at}" for at in range(len(operator.results))] if len(operator.results) > 1 else ["out"]
    named = [written or each.name for written, each in zip(operator.returned, operator.results, strict=True)]
    taken = [name for name in operator.writes if name not in operator.returned]
    names = [name or default for name, default in zip(named or [""], usual, strict=True)]
    return [f"new_{name}" if name in taken else name for name in names]


def _for_torch(operator: Operator, values: Sequence[Any], attrs: Attrs, convert: Callable[[Any], Any]) -> Named:
    named = {each.name: lists.mapped(convert, value) for each, value in zip(operator.inputs, values, strict=True)}
    named |= {each.name: schemas.attribute_for_torch(each, attrs[each.name]) for each in operator.attributes}
    named |= {each.name: torch.device("cpu") for each in operator.attributes if each.kind == "Device"}
    return {name: named[name] for name in operator.names}


@contextlib.contextmanager
def _after_any_fork() -> Iterator[None]:
    """`check` runs kernels in a forked child, where OpenMP would wait for ever for its parent's threads."""
    with contextlib.ExitStack() as stack:
        if os.getpid() != IMPORTED_BY:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


@_after_any_fork()
def _infer(operator: Operator, metas: Sequence[Any], attrs: Attrs) -> Any:
    named = _for_torch(operator, metas, attrs, lambda m: inference.Spec(m.shape, None, crossing.torch_dtype(m.dtype)))
    given = dict(zip((each.name for each in operator.inputs), metas, strict=True))
    checks.check_shapes(operator, given | attrs)
    checks.check_gradient(operator, named)
    # torch would resize an `out` of another size, which a kernel cannot do.
    for name in (each.name for each in operator.inputs if each.is_out and not each.is_list):
        named[name] = named[name]._replace(shape=(0,))
    found = inference.expected(operator, inference.outline(named))
    if isinstance(found, str):
        raise InvalidArgumentError(found)
    for out, spec in zip(operator.returned, found, strict=True):
        if out and spec.shape != given[out].shape:
            raise InvalidArgumentError(f"{out} takes a result of the shape {spec.shape}, but is {given[out]}")
    outputs = [lists.mapped(lambda spec: Meta(spec.shape, crossing.phi_dtype(spec.dtype)), each) for each in found]
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)


@_after_any_fork()
def _on_the_cpu(operator: Operator, tensors: Sequence[Any], attrs: Attrs) -> Any:
    def for_kernel(result: Any) -> Any:
        return crossing.to_phi(result, "the result") if isinstance(result, torch.Tensor) else np.asarray(result)

    with keys.plainly():
        named = _for_torch(operator, tensors, attrs, crossing.to_torch)
        try:
            results = operator.unpack(operator.call(named))
        except (RuntimeError, IndexError) as error:
            raise InvalidArgumentError(str(error).partition("\n")[0]) from error
        outputs = [lists.mapped(for_kernel, each) for each in results]
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)
