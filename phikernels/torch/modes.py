"""Finds out what torch is doing with a call: nothing, differentiating it, transforming it, or recording it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.fx.experimental import symbolic_shapes

from phikernels.torch import internals

F = TypeVar("F", bound=Callable[..., Any])

# Any other class of tensor may have no memory, or may want to see each op.
ORDINARY = (torch.Tensor, torch.nn.Parameter)

# A mode is a sum of these. With none of them, a call goes straight to its kernel.
# Autograd or forward mode has to know of the call.
TRACKED = 1
# Forward mode may ask for its tangents.
DUAL = 2
# It runs under torch.func, whose tensors look ordinary but have no memory.
TRANSFORMED = 4
# It must go through torch's dispatcher, for a compiler, a tracer, a dispatch mode or a tensor's class to see it.
RECORDED = 8


def mode_of(leaves: Iterable[Any]) -> int:
    """Return the mode of a call on these tensors. Anything among them that is no torch tensor is passed over."""
    if torch.compiler.is_dynamo_compiling():
        return RECORDED
    is_recording, has_tangents = internals.watchers()
    mode, has_gradient = RECORDED if is_recording else 0, torch.is_grad_enabled()
    if internals.are_transforms_active():
        mode |= TRANSFORMED | DUAL | TRACKED
    for leaf in leaves:
        if type(leaf) in ORDINARY:
            if leaf.is_meta or internals.is_batched_gradient(leaf):
                mode |= RECORDED
        elif leaf is None or not isinstance(leaf, torch.Tensor):
            continue
        else:
            mode |= RECORDED
        if (has_gradient and leaf.requires_grad) or (has_tangents and not mode & TRACKED and _has_tangent(leaf)):
            mode |= TRACKED | DUAL if has_tangents else TRACKED
    return mode


def _has_tangent(tensor: torch.Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def is_traced(tensors: Iterable[Any]) -> bool:
    """Say whether the tensors' memory is out of reach: the call is recorded, or runs under `torch.func`."""
    return mode_of(tensors) >= TRANSFORMED


def uncompiled(function: F) -> F:
    """Keep torch.compile out of a function that touches memory or caches."""
    disabled: F = torch.compiler.disable(function)
    return disabled


def constant(function: F) -> F:
    """Have torch.compile call a function once, with constants, and keep its result without tracing it."""
    shielded = internals.never_compiled(function)

    # If the graph breaks before this call, torch tries to compile the function that it finds here.
    def call(*arguments: Any) -> Any:
        return shielded(*arguments)

    marked: F = torch.compiler.assume_constant_result(call)
    return marked


def guard_or_true(condition: Any) -> bool:
    """Decide a comparison of sizes as torch's function does. Under `torch.jit.trace` it is a tensor."""
    return bool(condition) if isinstance(condition, torch.Tensor) else symbolic_shapes.guard_or_true(condition)


def guard_or_false(condition: Any) -> bool:
    return bool(condition) if isinstance(condition, torch.Tensor) else symbolic_shapes.guard_or_false(condition)
