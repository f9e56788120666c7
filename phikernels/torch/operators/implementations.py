"""What torch's dispatcher calls for an op below autograd: on real tensors, on fake ones, and to count FLOPs."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from phikernels.core import lists
from phikernels.core.layouts import SPARSE, Layout
from phikernels.core.metas import Meta
from phikernels.dispatcher import tracing
from phikernels.registry.schema import UNNEEDED, Attrs, Op
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch import internals
from phikernels.torch.grad import mutation
from phikernels.torch.memory import crossing, devices, kernel_calls
from phikernels.torch.memory.indexes import FrozenIndex, hand_out, unwrap
from phikernels.torch.memory.operands import (
    Operand,
    Structured,
    for_kernel,
    leaves_of,
    map_leaves,
    map_values,
    sites_dtype,
)
from phikernels.torch.memory.results import as_torch_leaf
from phikernels.torch.memory.threads import torch_options
from phikernels.torch.modes import ORDINARY, uncompiled
from phikernels.torch.operators import options, symbolic
from phikernels.torch.operators.schemas import DEFAULT, LISTED, Schemas


@uncompiled
def run_real(found: Schemas, overload: str, /, *args: Any, **kwargs: Any) -> Any:
    op, (operands, attrs) = found.op, found.operands_and_attrs(overload, args, kwargs)
    is_backward = overload == LISTED and args[-1] is not None
    given, thread = options.from_tensor(args[-1]) if is_backward else (torch_options(), threading.get_ident())
    written = mutation.copied(op, operands) if op.mutates and overload != DEFAULT else operands
    with tracing.on_behalf_of(thread) if tracing.opened_on else contextlib.nullcontext():
        results = mutation.with_written(op, written, kernel_calls.run(op, written, attrs, given)[0])
    taken = [leaf for leaf in leaves_of(operands) if leaf is not None]

    def apart(result: torch.Tensor) -> torch.Tensor:
        """A schema promises new memory, which a compiled graph may reuse."""
        if any(crossing.lies_in(result, tensor) for tensor in taken):
            return result.clone(memory_format=torch.contiguous_format)
        taken.append(result)
        return result

    named = zip(mutation.result_names(op), results, strict=False)
    results = [result if name in op.mutates else map_values(apart, result) for name, result in named]
    number = options.as_tensor(given, thread) if overload == LISTED else None
    return found.returned(overload, for_torch(op, operands, attrs, results), number)


def for_torch(op: Op, inputs: Sequence[Operand], attrs: Attrs, results: Sequence[Operand]) -> list[Operand]:
    """Make every leaf a torch tensor of its own. A rulebook is left out, in whatever form the kernel returned it."""
    results = list(results)
    for at, name in enumerate(op.outputs):
        is_table = name in op.rulebooks and results[at] is not None and type(results[at]) is not Rulebook
        if is_table and op.is_rulebook(name, symbolic.infer(op, inputs, attrs)[at]):
            results[at] = None
        elif type(result := results[at]) is Rulebook and name not in op.rulebooks:
            results[at] = crossing.to_torch(result)
    given = leaves_of(inputs)

    def own(leaf: Any) -> Any:
        if type(leaf) is FrozenIndex:
            return leaf.thaw() if internals.are_transforms_active() else hand_out(leaf)
        return as_torch_leaf(leaf)

    return map_leaves(own, [_with_new_structure(result, given) for result in results])


def _with_new_structure(result: Operand, inputs: Sequence[Any]) -> Operand:
    """The copy that an in-place op wrote still has the caller's sites or offsets."""
    if type(result) is list:
        return [_with_new_structure(member, inputs) for member in result]
    if type(result) is not Structured:
        return result
    parts = [unwrap(part).clone() if any(part is each for each in inputs) else part for part in result.structure]
    return result._replace(structure=tuple(parts))


def run_fake(found: Schemas, overload: str, /, *args: Any, **kwargs: Any) -> Any:
    op, (operands, attrs) = found.op, found.operands_and_attrs(overload, args, kwargs)
    inferred = mutation.with_written(op, list(map(symbolic.meta_of, operands)), symbolic.infer(op, operands, attrs))
    fake = functools.partial(_fake_result, kernel_calls.device_for(op, operands, attrs), sites_dtype(operands))
    named = zip(mutation.result_names(op), inferred, strict=True)
    results = [None if op.is_rulebook(name, meta) else lists.mapped(fake, meta) for name, meta in named]
    return found.returned(overload, results, torch.empty((), dtype=torch.int64, device="cpu"))


def _fake_result(device: torch.device, index_dtype: torch.dtype, meta: Meta) -> Operand:
    def sizes(extents: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(torch.library.get_ctx().new_dynamic_size() if n is None else symbolic.as_size(n) for n in extents)

    values = torch.empty(sizes(meta.values.shape), dtype=crossing.torch_dtype(meta.dtype), device=device)
    if meta.layout in SPARSE:
        grid, entries = sizes(meta.shape[: meta.sparse_dims]), values.shape[0]
        shapes = [(meta.sparse_dims, entries)] if meta.layout is Layout.SPARSE_COO else [(grid[0] + 1,), (entries,)]
        return Structured(values, tuple(values.new_empty(shape, dtype=index_dtype) for shape in shapes), grid)
    if meta.layout is not Layout.RAGGED:
        return values
    counts = sizes(meta.sequences or [None])
    return Structured(values, tuple(values.new_empty(count + 1, dtype=torch.int64) for count in counts))


def count_flops(found: Schemas, /, *args: Any, out_val: Any, **kwargs: Any) -> int:
    """Apply the op's `flops` rule. It may read the data, so a call on tensors that have none counts as 0."""
    op, overload = found.op, DEFAULT if len(args) <= len(found.op.inputs) else LISTED
    leaves = [leaf for leaf in leaves_of(args) if leaf is not None]
    if any(type(leaf) not in ORDINARY or leaf.is_meta for leaf in leaves if isinstance(leaf, torch.Tensor)):
        return 0
    operands, attrs = found.operands_and_attrs(overload, args, kwargs)
    assert op.flops
    with devices.torch_stream(kernel_calls.device_for(op, operands, attrs)):
        canonical = op.canonical(tuple(map(symbolic.meta_of, operands)), attrs)
        counted = op.flops(*map(for_kernel, op.inputs, operands), **canonical)
    by_output = counted if isinstance(counted, dict) else {None: counted}
    return sum(int(each) for name, each in by_output.items() if name not in attrs.get(UNNEEDED, ()))
