"""The table of plain forms, and the way from a call of an op to its form."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from phikernels.core import lists
from phikernels.errors import InvalidArgumentError, KernelNotFoundError, open_with
from phikernels.registry.discovery import find_op
from phikernels.registry.schema import Attrs, Op
from phikernels.torch import internals
from phikernels.torch.grad import mutation
from phikernels.torch.memory.operands import Ragged, Sparse, Structured, map_leaves, sites_dtype
from phikernels.torch.memory.results import as_torch_leaf
from phikernels.torch.modes import constant
from phikernels.torch.operators import attribute_types, symbolic
from phikernels.torch.plain.indexing import ids_of_offsets

F = TypeVar("F", bound=Callable[..., Any])

forms: dict[Op, Callable[..., Any]] = {}
# The forms of torch operators that are no ops of the registry. They take the operator's own arguments.
operator_forms: dict[Any, Callable[..., Any]] = {}


def register_plain_form(op: str) -> Callable[[F], F]:
    """Register `form(*tensors, **attrs)`, which computes an op in plain torch ops, for ONNX and for `portable`.

    A form gets the attributes that a kernel gets. A sparse input arrives as a `Sparse`, and a ragged one as a `Ragged`
    with a tuple of offsets. It returns the op's outputs in the same way, or bare values for an output that has a
    `structure` rule. For a rulebook it returns a function that makes the table. An op that writes its inputs returns
    their new values, and writes nothing. The form is traced, so it must not branch on data or on a number of rows.
    For `portable` it must not write to a tensor or call `torch.tensor`.
    """
    found = find_op(op)

    def register(form: F) -> F:
        forms[found] = form
        return form

    return register


@constant
def is_exporting_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def form_of(op: Op) -> Callable[..., Any]:
    if op not in forms:
        raise KernelNotFoundError(
            f"{op.name} has no form in plain torch ops, so a graph that calls it cannot leave Python. Call it outside "
            f"the exported model, or give it a form with phikernels.torch.register_plain_form({op.name!r})"
        )
    return forms[op]


def trace(op: Op, operands: Sequence[Any], attrs: Attrs) -> list[Any]:
    """Check a call's shapes, and compute it by the op's form. The results are as in `mutation.result_names`."""
    form_of(op)
    operands, attrs = map_leaves(as_torch_leaf, operands), {name: _attribute(each) for name, each in attrs.items()}
    inferred = symbolic.infer(op, operands, attrs)
    canonical = symbolic.canonical(op, *map(symbolic.meta_of, operands), **attrs)
    canonical = {name: symbolic.as_size(value) for name, value in canonical.items() if name not in op.grad_only}
    try:
        results = compute(op, operands, canonical)
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise
    for at, (name, meta) in enumerate(zip(op.outputs, inferred, strict=True)):
        if meta is None or op.is_rulebook(name, meta):
            results[at] = None
        elif type(results[at]) is Structured and results[at].grid:
            results[at] = _with_sites_in(results[at], sites_dtype(operands))
    return results


def _with_sites_in(result: Any, dtype: torch.dtype) -> Any:
    if result.structure[0].dtype == dtype:
        return result
    return result._replace(structure=tuple(part.to(dtype) for part in result.structure))


def _attribute(value: Any) -> Any:
    """Under `torch.jit.trace` a size is a tensor, and it follows the inputs only while it stays one."""
    is_size = internals.is_jit_tracing() and isinstance(value, torch.Tensor) and value.dtype == torch.int64
    return value if is_size and not value.ndim else attribute_types.plain(value)


def compute(op: Op, operands: Sequence[Any], canonical: Attrs) -> list[Any]:
    """Call the form on operands whose leaves are torch tensors, and return its results as operands."""
    names = mutation.result_names(op)
    returned = form_of(op)(*[lists.mapped(_for_form, each) for each in operands], **canonical)
    results = [returned] if len(names) == 1 else list(returned)
    given = dict(zip(op.inputs, operands, strict=True))
    sources = [given.get(name if name in op.mutates else op.structure.get(name, "")) for name in names]
    return [_as_operand(result, source) for result, source in zip(results, sources, strict=True)]


def _for_form(operand: Any) -> Any:
    if type(operand) is not Structured:
        return operand
    # Every leaf is a torch tensor by now.
    values, structure, grid = cast(Any, operand)
    if grid is None:
        return Ragged(values, tuple(structure))
    if len(structure) == 2:
        structure = (torch.stack([ids_of_offsets(structure[0], values.shape[0]), structure[1].long()]),)
    return Sparse(structure[0], values, (*grid, *values.shape[1:]))


def _as_operand(result: Any, source: Any) -> Any:
    """`source` is the input whose structure bare values have."""
    if isinstance(result, Sparse):
        return Structured(result.values, (result.indices,), tuple(result.shape[: int(result.indices.shape[0])]))
    if isinstance(result, Ragged):
        levels = result.offsets if isinstance(result.offsets, tuple) else (result.offsets,)
        return Structured(result.values, levels) if levels else result.values
    if isinstance(result, (list, tuple)):
        return [_as_operand(member, None) for member in result]
    return source._replace(values=result) if type(source) is Structured and result is not None else result
