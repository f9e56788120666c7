"""Registers each op with torch's dispatcher, as `torch.ops.phikernels.<op>`.

To torch an op is opaque, so sorted indexes and rulebooks stay out of its graphs.
"""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from phikernels.dispatcher import settings
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry
from phikernels.torch import internals
from phikernels.torch.grad import autograd, mutation
from phikernels.torch.grad.steps import Step
from phikernels.torch.memory.operands import (
    Operand,
    leaves_of,
    map_values,
)
from phikernels.torch.memory.threads import torch_options
from phikernels.torch.modes import ORDINARY, RECORDED, TRACKED, mode_of, uncompiled
from phikernels.torch.operators import implementations, schemas, symbolic
from phikernels.torch.operators.schemas import DEFAULT, LISTED, NAMESPACE, Schemas

# A graph that another version compiled may call the ops in another way, or have another gradient.
internals.add_to_compile_cache_key(NAMESPACE, sys.modules["phikernels"].__version__)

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
            register(functools.partial(implementations.count_flops, found))
        _defined[op.name] = found, library
        return found


def defined() -> list[Schemas]:
    with registry.lock:
        return [found for found, _ in _defined.values()]


def _define_overload(library: torch.library.Library, found: Schemas, overload: str) -> None:
    name = found.name if overload == DEFAULT else f"{found.name}.{overload}"
    # A call looks its indexes up by their content, which waits for the device.
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe]
    if found.op.random:
        tags.append(torch.Tag.nondeterministic_seeded)
    library.define(name + found.text(overload), tags=tags)
    library.impl(name, functools.partial(implementations.run_real, found, overload), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"{NAMESPACE}::{name}", functools.partial(implementations.run_fake, found, overload), lib=library
    )
    # torch.func takes an autograd Function only before it has started on a call, so it gets the same kernel first.
    for key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
        library.impl(name, functools.partial(_run_tracked, found, overload), key)


def record(step: Step, operands: Sequence[Operand]) -> list[Operand]:
    """Run a step through torch's dispatcher, on copies of what it writes."""
    op, attrs, given, leaves = step.op, step.attrs, step.options, leaves_of(operands)
    call = functools.partial(schemas.call, define(op), operands, attrs, may_write=False)
    with contextlib.nullcontext() if autograd.has_batched_gradients(leaves) else internals.below_autograd():
        if isinstance(given, torch.Tensor):
            results, _ = call(options=[given])
        elif any(isinstance(leaf, torch.Tensor) and type(leaf) not in ORDINARY for leaf in leaves):
            # A graph is being traced, and it will run under other options than these.
            results, step.options = call(options=[None])
        else:
            with settings.using(given):
                results, _ = call()
    if op.grad and step.mode & TRACKED:
        canonical = symbolic.canonical(op, *map(symbolic.meta_of, operands), **attrs)
        step.canonical = {name: symbolic.as_size(value) for name, value in canonical.items()}
    return results


@uncompiled
def _run_tracked(found: Schemas, overload: str, /, *args: Any, **kwargs: Any) -> Any:
    mode = mode_of(leaves_of(args))
    if not mode & TRACKED:
        with internals.below_autograd():
            return getattr(getattr(torch.ops.phikernels, found.name), overload)(*args, **kwargs)
    op, (operands, attrs) = found.op, found.operands_and_attrs(overload, args, kwargs)
    step = Step(record, op, attrs, torch_options(), mode)
    results = autograd.call(step, operands)
    if op.mutates and overload == DEFAULT:
        results = mutation.write_back(op, operands, results)
    if op.views and not mode & RECORDED:
        results = [map_values(torch.clone, result) for result in results]
    # The step has kept the options for its own backward pass, so nothing reads this number.
    number = torch.zeros((), dtype=torch.int64, device="cpu") if overload == LISTED else None
    return found.returned(overload, implementations.for_torch(op, operands, attrs, results), number)
