"""The entry: makes a torch function of any op, which asks once what torch is doing with each call.

torch.compile traces this file and what it calls, unless that is marked `uncompiled`. It cannot evaluate
`A | B` on types, which is why the package gives `isinstance` tuples.
"""

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from phikernels.core.caches import cache
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.registry.discovery import find_op
from phikernels.registry.namespaces import Namespace
from phikernels.registry.schema import REQUIRED, Attrs, Op
from phikernels.registry.tables import registry
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch import autocast, internals
from phikernels.torch.grad import autograd, mutation
from phikernels.torch.grad.steps import Step
from phikernels.torch.memory import kernel_calls
from phikernels.torch.memory.operands import leaves_of, parse
from phikernels.torch.memory.results import present
from phikernels.torch.memory.threads import torch_options
from phikernels.torch.modes import ORDINARY, RECORDED, constant, mode_of
from phikernels.torch.operators import library, schemas
from phikernels.torch.plain import forms

# More ops than this would lose nothing but the identity of their functions.
MAX_OPS = 8192
# Outputs of these types are returned as they are.
PRESENTABLE = frozenset({torch.Tensor, type(None), Rulebook})


@cache(MAX_OPS)
def function_for(op: Op, keeps_frozen: bool = False) -> Callable[..., Any]:
    """Return an op's torch function. If it `keeps_frozen`, integers that a kernel froze come back as a FrozenIndex."""
    library.define(op)
    # torch.compile cannot trace the first use of a cached property.
    _ = op.inputs, op.omissible_inputs, op.defaults, op.attribute_names

    def function(*arguments: Any, **attrs: Any) -> Any:
        return (_call if torch.compiler.is_dynamo_compiling() else _call_eagerly)(op, arguments, attrs, keeps_frozen)

    function.__name__, function.__qualname__ = op.name.rpartition(".")[2], op.name
    function.__module__, function.__doc__ = "phikernels.torch", op.body.__doc__
    # The op's annotations describe its Metas, not the tensors that this function takes.
    parameters = [p.replace(annotation=p.empty) if p.name in op.inputs else p for p in op.signature.parameters.values()]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


@internals.never_compiled
def _call_eagerly(op: Op, arguments: Sequence[Any], attrs: Attrs, keeps_frozen: bool) -> Any:
    """Where torch.compile gives up on a call, as it does for torch's sparse tensors, it would try its callees."""
    return _call(op, arguments, attrs, keeps_frozen)


def _call(op: Op, arguments: Sequence[Any], attrs: Attrs, keeps_frozen: bool) -> Any:
    try:
        if len(arguments) != len(op.inputs) or not attrs.keys() <= op.attribute_names:
            arguments, attrs = op.bind(arguments, attrs)
        inputs, lists, is_flat = list(arguments), op.annotations.list_inputs, True
        for at, each in enumerate(arguments):
            if lists or type(each) not in ORDINARY or each.layout is not torch.strided or each.is_nested:
                inputs[at], is_flat = parse(op.inputs[at], each, op.inputs[at] in lists), False
        if op.mutates:
            mutation.check_writable(op, arguments)
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise
    if op.annotations.place_attribute and not op.inputs:
        attrs = _on_default_device(op, op.annotations.place_attribute, attrs)
    if internals.is_any_autocast_enabled() and not op.mutates:
        inputs = autocast.cast(op, inputs)
    mode = mode_of(inputs if is_flat else leaves_of(inputs))
    if not mode:
        outputs = kernel_calls.run(op, inputs, attrs, torch_options())[0]
    elif mode & RECORDED and forms.is_exporting_onnx():
        outputs = mutation.write_back(op, inputs, forms.trace(op, inputs, attrs))
    elif mode & RECORDED:
        outputs = schemas.call(schemas.Schemas(op, *_definition(op.name)), inputs, attrs, may_write=True)[0]
    else:
        outputs = autograd.call(Step(library.record, op, attrs, torch_options(), mode), inputs)
        outputs = mutation.write_back(op, inputs, outputs) if op.mutates else outputs
    if op.mutates or not PRESENTABLE.issuperset(map(type, outputs)):
        for at, name in enumerate(op.outputs):
            if name in op.mutates:
                outputs[at] = arguments[op.inputs.index(name)]
            elif type(outputs[at]) not in PRESENTABLE:
                outputs[at] = present(outputs[at], arguments, inputs, keeps_frozen)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _on_default_device(op: Op, attribute: str, attrs: Attrs) -> Attrs:
    """An op with no tensor makes its result where torch's own factories would, unless the call names a place."""
    device = torch.empty(0).device
    is_named = attrs.get(attribute) is not None or op.defaults[attribute] is REQUIRED
    return attrs if is_named or device.type in ("cpu", "meta") else {**attrs, attribute: str(device)}


@constant
def _definition(name: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Define the op again if it has been replaced since its function was made."""
    return library.define(find_op(name))[1:]


@cache(MAX_OPS)
def namespace(prefix: str) -> types.ModuleType:
    """Present the ops whose names start with `prefix` as a module, whose attributes torch.compile does not trace."""
    module = types.ModuleType(f"phikernels.torch.{prefix}".removesuffix("."))
    vars(module).update(
        __getattr__=lambda name: _member(registry.revision, prefix, name),
        __dir__=Namespace(prefix, function_for).__dir__,
    )
    return module


@cache(1024)
def _member(revision: int, prefix: str, name: str) -> Any:
    found = getattr(Namespace(prefix, function_for), name)
    return namespace(f"{prefix}{name}.") if isinstance(found, Namespace) else found


EVERY_OP = namespace("")


def dispatch(op: str, /, *tensors: Any, **attrs: Any) -> Any:
    """Call the op with this name on torch tensors."""
    if not torch.compiler.is_compiling():
        return function_for(find_op(op))(*tensors, **attrs)
    found: Any = EVERY_OP
    for part in op.split("."):
        found = getattr(found, part)
    return found(*tensors, **attrs)
