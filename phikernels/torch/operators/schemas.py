"""Writes the torch schemas of an op, and converts operands to and from their arguments and results.

`torch.ops.phikernels.<op>` has these overloads:

- `default` has the op's own signature, for dense tensors.
- `listed` also takes and returns the structure of sparse and ragged tensors, and takes attributes that do not fit
  their types. It writes no input, but returns the new values. All its results are in one list, because torch cannot
  always save or load a program in which an operator returns both a list and other values. The last is a number for the
  options that the call ran under, which a compiled forward pass hands to the backward pass as `_options`.
- `general` has a result for each output and one for the structure, and no options. Only stored programs call it.
  TorchScript finds an overload by its arguments, so no other may take the same ones.

torch.compile traces `call` and what it calls.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from phikernels.core import lists
from phikernels.core.layouts import STRUCTURED
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.registry.discovery import find_op
from phikernels.registry.schema import REQUIRED, Attrs, Op
from phikernels.torch.grad import mutation
from phikernels.torch.memory.crossing import phi_dtype
from phikernels.torch.memory.indexes import unwrap
from phikernels.torch.memory.operands import Operand, Structured, map_leaves, members_of, values_of
from phikernels.torch.memory.results import as_torch_leaf
from phikernels.torch.modes import constant
from phikernels.torch.operators import attribute_types

NAMESPACE = "phikernels"
OVERLOADS = DEFAULT, LISTED, GENERAL = "default", "listed", "general"
# What a symbolic size is taken for, to learn the layouts of a call's outputs. It has many divisors.
EXAMPLE_SIZE = 720


class Schemas(NamedTuple):
    """An op as torch knows it."""

    op: Op
    # A dot would mean an overload.
    name: str
    # The name and the type of each attribute that the schemas have. They cannot spell a name that is not ASCII.
    types: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, op: Op) -> "Schemas":
        types = tuple((name, attribute_types.type_of(op, name)) for name in op.defaults if name.isascii())
        return cls(op, op.name.replace(".", "__"), types)

    def text(self, overload: str) -> str:
        op, is_default = self.op, overload == DEFAULT
        arguments = [_input_text(op, name, is_default) for name in op.inputs]
        keywords = [attribute_types.declaration(op, name, may_be_absent=not is_default) for name, _ in self.types]
        results = [_result_text(op, name) for name in _returned_names(op, overload)]
        if not is_default:
            arguments.append("Tensor[] _structure")
            keywords += ["str? _attributes=None", "Scalar[]? _numbers=None"]
            results = [*results, "Tensor[] _structure"] if overload == GENERAL else ["Tensor[]"]
        if overload == LISTED:
            arguments.append("Tensor? _options")
        returned = results[0].split()[0] if len(results) == 1 else f"({', '.join(results)})"
        return f"({', '.join([*arguments, '*', *keywords] if keywords else arguments)}) -> {returned}"

    def operands_and_attrs(self, overload: str, args: Sequence[Any], kwargs: Attrs) -> tuple[list[Operand], Attrs]:
        """Read the arguments that torch passes to a kernel. It leaves out those that have their default values."""
        op, count = self.op, len(self.op.inputs)
        operands = [*args[:count], *[None] * (count - len(args))]
        attrs = {}
        for name, declared in self.types:
            if kwargs.get(name) is not None:
                attrs[name] = attribute_types.untyped(op, declared, name, kwargs[name])
            elif declared.endswith("?") and (name in kwargs or op.defaults[name] is REQUIRED):
                attrs[name] = None
        if literal := kwargs.get("_attributes"):
            attrs |= attribute_types.from_literal(literal, kwargs.get("_numbers") or ())
        return operands if overload == DEFAULT else _with_structure(operands, args[count]), attrs

    def returned(self, overload: str, results: Sequence[Operand], options: torch.Tensor | None) -> Any:
        """Arrange results whose leaves are torch tensors, one for each output or more, as a kernel returns them."""
        op = self.op
        named = dict(zip(mutation.result_names(op), results, strict=False))
        kept = [named[name] for name in _returned_names(op, overload)]
        values, structure = list(map(values_of, kept)), _structure_of(kept)
        if overload == LISTED:
            return [*_listed(values, structure), options]
        for at, name in enumerate(_returned_names(op, overload)):
            if values[at] is None and _is_list(op, name):
                values[at] = []
        if overload == GENERAL:
            return (*values, structure)
        if structure:
            raise InvalidArgumentError(
                f"{op.name}: its result is sparse or ragged, and torch.ops.{NAMESPACE}.{self.name} returns only dense "
                f"tensors; call phikernels.torch.{op.name}"
            )
        return tuple(values) if len(values) > 1 else values[0] if values else None


def _input_text(op: Op, name: str, is_default: bool) -> str:
    position = op.inputs.index(name)
    is_optional = name in op.annotations.optional_inputs
    alias = f"(a{position}!)" if is_default and name in op.mutates else ""
    suffix = ("[]" if name in op.annotations.list_inputs else "") + ("?" if is_optional else "")
    return f"Tensor{alias}{suffix} {name}{'=None' if is_default and name in op.omissible_inputs else ''}"


def _is_list(op: Op, name: str) -> bool:
    return name in (op.annotations.list_outputs if name in op.outputs else op.annotations.list_inputs)


def _result_text(op: Op, name: str) -> str:
    """As in torch's own schemas, an output that a call does not produce is an undefined Tensor, which reads as None."""
    return f"{'Tensor[]' if _is_list(op, name) else 'Tensor'} {name if name.isidentifier() and name.isascii() else ''}"


def _returned_names(op: Op, overload: str) -> Sequence[str]:
    """torch.compile takes no in-place op that returns its own argument."""
    return [name for name in op.outputs if name not in op.mutates] if overload == DEFAULT else mutation.result_names(op)


def _structure_of(operands: Sequence[Operand]) -> list[torch.Tensor]:
    """List each member's structure and then an empty bool tensor, whose other axes are any grid. Stop at the last."""
    members, tensors = [each for each in members_of(operands) if each is not None], []
    while members and type(members[-1]) is not Structured:
        members = members[:-1]
    for member in members:
        structure, grid = (member.structure, member.grid) if type(member) is Structured else ((), None)
        tensors += [*map(unwrap, structure), values_of(member).new_empty((*(grid or ()), 0), dtype=torch.bool)]
    return tensors


def _with_structure(values: Sequence[Any], tensors: Sequence[torch.Tensor]) -> list[Operand]:
    """Undo `_structure_of`."""
    groups: list[list[torch.Tensor]] = [[]]
    for tensor in tensors:
        groups[-1].append(tensor)
        if tensor.dtype == torch.bool:
            groups.append([])

    def attach(member: Any) -> Operand:
        group = groups.pop(0) if groups and member is not None else []
        return Structured(member, tuple(group[:-1]), tuple(group[-1].shape[:-1]) or None) if len(group) > 1 else member

    return map_leaves(attach, values)


def _listed(values: Sequence[Any], structure: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Put first an empty tensor with an extent for each result: 0 for None, 1 for a tensor, 2 + n for a list of n."""
    codes = [0 if each is None else 2 + len(each) if type(each) is list else 1 for each in values]
    present = [member for each in values for member in lists.members(each)]
    # `torch.library.opcheck` adds up all results in the dtype of the first.
    return [torch.empty((0, *codes), dtype=torch.float32, device="cpu"), *present, *structure]


def _unlisted(tensors: Sequence[torch.Tensor]) -> list[Operand]:
    """Undo `_listed`."""
    values: list[Any] = []
    at = 1
    # Under `torch.jit.trace` a size is a tensor.
    for code in map(int, tensors[0].shape[1:]):
        values.append(None if code == 0 else tensors[at] if code == 1 else list(tensors[at : at + code - 2]))
        at += code if code < 2 else code - 2
    return _with_structure(values, tensors[at:])


def call(
    schemas: Schemas, operands: Sequence[Operand], attrs: Attrs, *, may_write: bool, options: Sequence[Any] = ()
) -> tuple[list[Operand], Any]:
    """Call the simplest overload that serves, and return its results and any options.

    If `may_write`, the results are the op's outputs and its inputs are written. Otherwise they are as in
    `mutation.result_names`. `options` holds the last argument of the `listed` overload, and so chooses it.
    """
    op, operands = schemas.op, map_leaves(as_torch_leaf, operands)
    packet, values = getattr(torch.ops.phikernels, schemas.name), [values_of(operand) for operand in operands]
    keywords, structure = _keywords(schemas, attrs), _structure_of(operands)
    if op.random:
        # torch.compile merges calls whose arguments are equal, but never two calls of `empty`. It marks no member.
        structure.append(torch.empty(0, dtype=torch.bool))
    is_simple = not (options or structure or "_attributes" in keywords) and (may_write or not op.mutates)
    if is_simple and _has_dense_outputs(op.name, _example(values), _example(list(keywords.items()))):
        returned, names = packet.default(*values, **keywords), _returned_names(op, DEFAULT)
        named = dict(zip(op.inputs, operands, strict=True))
        named.update(zip(names, returned if len(names) > 1 else [returned], strict=False))
        return [named[name] for name in op.outputs], None
    returned = packet.listed(*values, structure, options[0] if options else None, **keywords)
    results = _unlisted(returned[:-1])
    return mutation.write_back(op, operands, results) if may_write and op.mutates else results, returned[-1]


def _keywords(schemas: Schemas, attrs: Attrs) -> Attrs:
    keywords, literal, numbers = {}, "", []  # type: ignore[var-annotated]
    types = dict(schemas.types)
    for name, given in attrs.items():
        value = attribute_types.plain(given)
        declared = types.get(name)
        typed = attribute_types.Misfit if declared is None else attribute_types.typed(declared, value)
        # None may stand for a default that is not None.
        if typed is attribute_types.Misfit or (typed is None and schemas.op.defaults[name] is not None):
            literal += f"'{name}': {attribute_types.as_literal(name, value, numbers)}, "
        else:
            keywords[name] = typed
    if literal:
        keywords.update(_attributes="{" + literal + "}", _numbers=numbers or None)
    return keywords


def _example(value: Any) -> Any:
    """Describe tensors and attributes by constants alone."""
    if isinstance(value, torch.Tensor):
        return {"shape": _example(tuple(value.shape)), "dtype": value.dtype}
    if isinstance(value, (list, tuple)):
        return [_example(item) for item in value]
    if isinstance(value, bool) or not isinstance(value, (*attribute_types.INTEGERS, *attribute_types.REALS)):
        return value
    return guard_scalar(value) if has_static_value(value) else EXAMPLE_SIZE


@constant
def _has_dense_outputs(name: str, inputs: Sequence[Any], keywords: Sequence[Any]) -> bool:
    schemas = Schemas.of(find_op(name))
    op, (_, attrs) = schemas.op, schemas.operands_and_attrs(DEFAULT, (), dict(keywords))
    # torch.compile takes no in-place op that returns a list, and torch.export no list beside other results.
    if op.annotations.list_outputs - set(op.mutates) and (op.mutates or len(op.outputs) > 1):
        return False
    # The op may refuse the example sizes. The general overload then serves the call, or reports its real fault.
    with contextlib.suppress(Exception):
        metas = tuple(lists.mapped(lambda each: Meta(each["shape"], phi_dtype(each["dtype"])), at) for at in inputs)
        outputs = op.infer(metas, op.canonical(metas, attrs))
        return not any(meta.layout in STRUCTURED for output in outputs for meta in lists.members(output))
    return False
