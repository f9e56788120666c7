"""Registers each op with torch's dispatcher, as `torch.ops.phikernels.<op>`.

To torch an op is opaque, so sorted indexes and rulebooks stay out of its graphs.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from phikernels.core import lists
from phikernels.core.layouts import SPARSE, Layout
from phikernels.core.metas import Meta
from phikernels.dispatcher import settings
from phikernels.registry.schema import Attrs, Op
from phikernels.registry.tables import registry
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch import (
    autograd,
    crossing,
    devices,
    internals,
    kernel_calls,
    mutation,
    options,
    schemas,
    shortcuts,
    symbolic,
)
from phikernels.torch.indexes import FrozenIndex, hand_out
from phikernels.torch.operands import (
    Operand,
    Structured,
    as_torch_leaf,
    for_kernel,
    leaves_of,
    map_leaves,
    map_values,
    sites_dtype,
)
from phikernels.torch.schemas import DEFAULT, NAMESPACE, TRAINING, Schemas

# By the op's name. A library unregisters its ops when it dies.
_defined: dict[str, tuple[Schemas, torch.library.Library]] = {}


def define(op: Op) -> Schemas:
    """Make an op known to torch, in place of any earlier op of that name."""
    with registry.lock:
        if op.name in _defined:
            known, library = _defined[op.name]
            if known.op is op:
                return known
            flop_counter.flop_registry.pop(getattr(torch.ops.phikernels, known.name), None)
            internals.unregister(library)
            del _defined[op.name]
        found, library = Schemas.of(op), torch.library.Library(NAMESPACE, "FRAGMENT")
        for overload in schemas.OVERLOADS:
            _define_overload(library, found, overload)
        if op.flops:
            register = flop_counter.register_flop_formula(getattr(torch.ops.phikernels, found.name), get_raw=True)
            register(functools.partial(_count_flops, found))
        _defined[op.name] = found, library
        return found


def _define_overload(library: torch.library.Library, found: Schemas, overload: str) -> None:
    name = found.name if overload == DEFAULT else f"{found.name}.{overload}"
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe]
    library.define(
        name + found.text(overload), tags=[*tags, torch.Tag.nondeterministic_seeded] if found.op.random else tags
    )
    library.impl(name, functools.partial(_run_kernel, found, overload), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", functools.partial(_run_fake, found, overload), lib=library)
    if overload == TRAINING:
        # Only autograd itself calls it.
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return
    for key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
        library.impl(name, functools.partial(_run_tracked, found, overload), key)


def run(
    op: Op, operands: Sequence[Operand], attrs: Attrs, given: autograd.Options
) -> tuple[list[Operand], autograd.Options]:
    """Run an op for autograd: on copies of what it writes, and through torch's dispatcher if torch has to see it."""
    leaves = leaves_of(operands)
    if isinstance(given, settings.Settings) and not crossing.is_recorded(leaves):
        return _run_on_copies(op, operands, attrs, given), given
    found = define(op)
    with internals.below_autograd():
        if isinstance(given, torch.Tensor):
            return schemas.call(found, operands, attrs, may_write=False, options=[given])
        if any(isinstance(leaf, torch.Tensor) and type(leaf) not in crossing.ORDINARY for leaf in leaves):
            # A graph is being traced, and it will run under other options than these.
            return schemas.call(found, operands, attrs, may_write=False, options=[None])
        with settings.using(given):
            return schemas.call(found, operands, attrs, may_write=False)[0], given


def _run_on_copies(op: Op, operands: Sequence[Operand], attrs: Attrs, given: settings.Settings) -> list[Operand]:
    if not op.mutates:
        return (shortcuts.run if shortcuts.NOTE in attrs else kernel_calls.run)(op, operands, attrs, given)
    copies = mutation.copied(op, operands)
    return mutation.with_written(op, copies, kernel_calls.run(op, copies, attrs, given))


@crossing.uncompiled
def _run_kernel(found: Schemas, overload: str, /, *args: Any, **kwargs: Any) -> Any:
    op, (operands, attrs) = found.op, found.operands_and_attrs(overload, args, kwargs)
    given = options.from_tensor(args[-1]) if overload == TRAINING and args[-1] is not None else devices.torch_options()
    results = (kernel_calls.run if overload == DEFAULT else _run_on_copies)(op, operands, attrs, given)
    inputs = [leaf for leaf in leaves_of(operands) if leaf is not None]

    def apart(result: torch.Tensor) -> torch.Tensor:
        """A schema promises new memory, which a compiled graph may reuse."""
        is_shared = any(crossing.lies_in(result, tensor) for tensor in inputs)
        return result.clone(memory_format=torch.contiguous_format) if is_shared else result

    named = zip(mutation.result_names(op), results, strict=False)
    results = [result if name in op.mutates else map_values(apart, result) for name, result in named]
    number = options.as_tensor(given) if overload == TRAINING else None
    return found.returned(overload, _for_torch(op, operands, attrs, results), number)


@crossing.uncompiled
def _run_tracked(found: Schemas, overload: str, /, *args: Any, **kwargs: Any) -> Any:
    if not autograd.is_tracked(leaves_of(args)):
        with internals.below_autograd():
            return getattr(getattr(torch.ops.phikernels, found.name), overload)(*args, **kwargs)
    op, (operands, attrs) = found.op, found.operands_and_attrs(overload, args, kwargs)
    step = autograd.Step(run, op, attrs, devices.torch_options())
    results = (autograd.call if overload == DEFAULT else autograd.call_on_copies)(step, operands)
    if op.views and not crossing.is_recorded(leaves_of(operands)):
        results = [map_values(torch.clone, result) for result in results]
    return found.returned(overload, _for_torch(op, operands, attrs, results))


def _for_torch(op: Op, inputs: Sequence[Operand], attrs: Attrs, results: Sequence[Operand]) -> list[Operand]:
    """Make every leaf a torch tensor of its own. A rulebook is left out, in whatever form the kernel returned it."""
    results = list(results)
    for at, name in enumerate(op.outputs):
        is_table = name in op.rulebooks and results[at] is not None and type(results[at]) is not Rulebook
        if is_table and op.is_rulebook(name, symbolic.infer(op, inputs, attrs)[at]):
            results[at] = None
        elif type(results[at]) is Rulebook and name not in op.rulebooks:
            results[at] = crossing.to_torch(results[at])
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
    parts = [part.clone() if any(part is each for each in inputs) else part for part in result.structure]
    return result._replace(structure=tuple(parts))


def _run_fake(found: Schemas, overload: str, /, *args: Any, **kwargs: Any) -> Any:
    op, (operands, attrs) = found.op, found.operands_and_attrs(overload, args, kwargs)
    attrs.pop(shortcuts.NOTE, None)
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


def _count_flops(found: Schemas, /, *args: Any, out_val: Any, **kwargs: Any) -> int:
    """Apply the op's `flops` rule. It may read the data, so a call on tensors that have none counts as 0."""
    op, overload = found.op, DEFAULT if len(args) <= len(found.op.inputs) else schemas.GENERAL
    leaves = [leaf for leaf in leaves_of(args) if leaf is not None]
    if any(type(leaf) not in crossing.ORDINARY or leaf.is_meta for leaf in leaves if isinstance(leaf, torch.Tensor)):
        return 0
    operands, attrs = found.operands_and_attrs(overload, args, kwargs)
    attrs.pop(shortcuts.NOTE, None)
    assert op.flops
    with devices.torch_stream(kernel_calls.device_for(op, operands, attrs)):
        canonical = op.canonical(tuple(map(symbolic.meta_of, operands)), attrs)
        return int(op.flops(*map(for_kernel, op.inputs, operands), **canonical))
