"""Connects an op to autograd and to torch.func.

The backward pass calls the gradient op in the same way, so there are as many orders as the ops' `grad` rules give.
Forward mode is built from the same ops, and vmap is a loop over the batch.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad

from phikernels.dispatcher.settings import Settings
from phikernels.errors import InvalidArgumentError, KernelNotFoundError
from phikernels.gradients import Recipe
from phikernels.registry.links import Source, link_of
from phikernels.registry.schema import Attrs, Op
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch import internals, shortcuts
from phikernels.torch.grad import mutation, pullbacks, tangents
from phikernels.torch.memory.crossing import uncompiled
from phikernels.torch.memory.indexes import FrozenIndex
from phikernels.torch.memory.operands import Operand, as_torch_leaf, leaves_of, map_leaves, map_values, values_of
from phikernels.torch.operators import symbolic

# While a graph is traced, a tensor stands for the options under which its forward op will run.
Options: TypeAlias = Settings | torch.Tensor
# Runs an op on copies of what it writes, unseen by autograd, and returns its results and the options for its backward.
Run: TypeAlias = Callable[[Op, Sequence[Operand], Attrs, Options], tuple[list[Operand], Options]]

# Stands for a tensor that torch has saved.
SAVED = object()


@dataclass(slots=True)
class Step:
    """One call of an op, without its tensors. Autograd gets those as a flat list of leaves."""

    run: Run
    op: Op
    attrs: Attrs
    options: Options
    # The op that the user called, if this call computes its gradient.
    origin: Op | None = None
    # For a gradient op, what each input is to its forward op.
    sources: Sequence[Source] = ()
    # The operands and the results, with None for each leaf.
    inputs: Sequence[Operand] = ()
    results: Sequence[Operand] = ()


def step_for(run: Run, forward: Op, recipe: Recipe, attrs: Attrs, options: Options, origin: Op | None = None) -> Step:
    """Return the step that follows a recipe. A shortcut's op is not a gradient op, so it gets no sources."""
    sources = recipe.sources if recipe.op is link_of(forward).backward else ()
    return Step(run, recipe.op, attrs, options, origin or forward, sources)


def is_tracked(leaves: Iterable[Any]) -> bool:
    """Say whether autograd or torch.func has to know of a call with these leaves."""
    if internals.are_transforms_active():
        return True
    if torch.is_grad_enabled():
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                return True
    return internals.is_in_dual_level() and any(
        isinstance(leaf, torch.Tensor) and forward_ad.unpack_dual(leaf).tangent is not None for leaf in leaves
    )


def has_batched_gradients(leaves: Iterable[Any]) -> bool:
    """Say whether this is a call under `is_grads_batched`, where torch silently drops the graph of a Function.

    Such a call goes to the torch op instead. torch loops over the batch there, and autograd sees each sample's call.
    """
    return any(isinstance(leaf, torch.Tensor) and internals.is_batched_gradient(leaf) for leaf in leaves)


def call(step: Step, operands: Sequence[Operand]) -> list[Operand]:
    """Return the op's outputs, and write the inputs that it mutates."""
    results = call_on_copies(step, operands)
    return mutation.write_back(step.op, operands, results) if step.op.mutates else results


def call_on_copies(step: Step, operands: Sequence[Operand]) -> list[Operand]:
    """Return one operand for each of `mutation.result_names`."""
    leaves = leaves_of(operands)
    if not is_tracked(leaves) or (step.origin and has_batched_gradients(leaves)):
        return step.run(step.op, operands, step.attrs, step.options)[0]
    if step.op.mutates:
        # The backward may need the old values, which are about to be overwritten.
        leaves = leaves_of(mutation.copied(step.op, operands))
    step.inputs = _arranged(operands, itertools.repeat(None))
    results = _apply(step, leaves)
    return _arranged(step.results, results)


def _apply(step: Step, leaves: Sequence[Any]) -> Sequence[Any]:
    results: Sequence[Any]
    if internals.are_transforms_active():
        # An index that was frozen under a transform is one of that transform's tensors.
        leaves = [leaf._tensor if type(leaf) is FrozenIndex and leaf._frozen is None else leaf for leaf in leaves]
        results = _Transformable.apply(step, *leaves)  # type: ignore[no-untyped-call]
    else:
        results = _Differentiable.apply(step, *leaves)  # type: ignore[no-untyped-call]
    return results


def _arranged(arrangement: Sequence[Operand], leaves: Iterable[Any]) -> list[Operand]:
    return map_leaves(functools.partial(next, iter(leaves)), arrangement)


def _forward(step: Step, inputs: Sequence[Operand], *, may_have_tangents: bool) -> list[Operand]:
    results, step.options = step.run(step.op, inputs, step.attrs, step.options)
    if step.op.views and may_have_tangents:
        # Forward mode wants the tangent of a view to be a view too.
        results = [map_values(torch.clone, result) for result in results]
    step.results = _arranged(results, itertools.repeat(None))
    return results


def _differentiable(step: Step) -> tuple[str, ...]:
    """Without a gradient op, these are the outputs through which a backward pass is refused, and not just cut off."""
    op = step.op
    return link_of(op).differentiable if op.grad else op.outputs if step.origin else op.outputs[:1]


def _save(ctx: Any, step: Step, inputs: Sequence[Operand], results: Sequence[Operand], may_have_tangents: bool) -> None:
    """Leave on autograd's `ctx` all that the gradient op needs, and no more."""
    op, differentiable = step.op, _differentiable(step)
    ctx.step = step
    ctx.set_materialize_grads(False)
    if len(results) > len(differentiable):
        named = zip(mutation.result_names(op), results, strict=True)
        others = leaves_of(result for name, result in named if name not in differentiable)
        ctx.mark_non_differentiable(*(leaf for leaf in others if isinstance(leaf, torch.Tensor)))
    if op.grad is None:
        return
    attrs, wanted, ctx.deferred = pullbacks.canonical(op, inputs, step.attrs), None, {}
    if op.shortcut and not may_have_tangents:
        needs = zip(op.inputs, _arranged(step.inputs, ctx.needs_input_grad[1:]), strict=True)
        wanted = frozenset(name for name, need in needs if any(leaves_of([need])))
        if isinstance(step.options, torch.Tensor):
            ctx.deferred, wanted = shortcuts.deferred(op, wanted, attrs), None
    ctx.recipe, kept = pullbacks.choose_recipe(op, inputs, results, attrs, wanted, step.options)
    tensors = []

    def set_aside(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors.append(leaf)
        return SAVED

    ctx.kept = map_leaves(set_aside, kept)
    # Tensors go through torch, which checks for edits, frees them after use and applies any saving hooks.
    ctx.save_for_backward(*tensors)
    if may_have_tangents:
        ctx.saved_count = len(tensors)
        ctx.inputs = map_leaves(set_aside, inputs if step.sources else ())
        ctx.save_for_forward(*tensors)
        named = zip(mutation.result_names(op), map(values_of, results), strict=True)
        ctx.blanks = [map_values(pullbacks.Blank.of, each) if name in differentiable else None for name, each in named]


def _restored(kept: Sequence[Operand], saved: Iterable[torch.Tensor]) -> list[Operand]:
    unpacked = iter(saved)
    return map_leaves(lambda leaf: next(unpacked) if leaf is SAVED else leaf, kept)


def _values(arrangement: Sequence[Operand], leaves: Iterable[Any]) -> list[Any]:
    return list(map(values_of, _arranged(arrangement, leaves)))


def _pull(ctx: Any, saved: Iterable[torch.Tensor], out_grads: Sequence[Any]) -> list[Any]:
    """Return the gradient of each input's values, from that of each output's."""
    step: Step = ctx.step
    op, recipe = step.op, ctx.recipe
    arguments = pullbacks.arguments_for(op, recipe, _restored(ctx.kept, saved), out_grads)
    attrs = {name: symbolic.as_size(value) for name, value in recipe.attrs.items()}
    if ctx.deferred and not torch.is_grad_enabled():
        attrs |= ctx.deferred
    gradients = call(step_for(step.run, op, recipe, attrs, step.options, step.origin), arguments)
    named = dict(zip(recipe.outputs, gradients, strict=True))
    return [values_of(named.get(f"{name}_grad")) for name in op.inputs]


@uncompiled
def _backward(ctx: Any, *out_grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    step, needs = ctx.step, ctx.needs_input_grad
    if all(grad is None for grad in out_grads):
        return (None,) * len(needs)
    if step.op.grad is None:
        name = step.op.name
        if step.origin:
            asked = "double backward" if step.origin.grad == name else "a derivative of this order"
            raise KernelNotFoundError(f"{step.origin.name}: {asked} is not supported; {name} has no gradient")
        raise KernelNotFoundError(f"{name} has no gradient; detach its inputs, or run it under torch.no_grad()")
    gradients = pullbacks.by_leaf(step.inputs, _pull(ctx, ctx.saved_tensors, _values(step.results, out_grads)))
    return None, *[gradient if is_needed else None for gradient, is_needed in zip(gradients, needs[1:], strict=True)]


def _push(ctx: Any, _: None, *leaves: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """Return the tangent of each leaf of the results, from that of each leaf of the inputs."""
    step: Step = ctx.step
    op, given = step.op, _values(step.inputs, leaves)
    if op.grad is None or not (
        ctx.recipe.op.grad or (step.sources and tangents.is_symmetric(step.sources, op.outputs, given))
    ):
        last = op if op.grad is None else ctx.recipe.op
        raise KernelNotFoundError(
            f"{(step.origin or op).name}: forward mode is not supported; {last.name} has no gradient"
        )
    with internals.forward_mode_enabled():
        primals = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
        pull = functools.partial(_pull, ctx, primals)
        if ctx.recipe.op.grad:
            found = tangents.by_transposing(pull, given, ctx.blanks)
        else:
            rerun, inputs = functools.partial(call, replace(step)), _restored(ctx.inputs, primals[ctx.saved_count :])
            found = tangents.by_symmetry(pull, rerun, step.sources, op.outputs, inputs, given)
    return tuple(pullbacks.by_leaf(step.results, found))


class _Differentiable(torch.autograd.Function):
    backward, jvp = staticmethod(_backward), staticmethod(_push)

    @staticmethod
    def forward(ctx: Any, step: Step, *leaves: Any) -> tuple[Any, ...]:
        inputs, may_have_tangents = _arranged(step.inputs, leaves), internals.is_in_dual_level()
        results = _forward(step, inputs, may_have_tangents=may_have_tangents)
        _save(ctx, step, inputs, results, may_have_tangents)
        return tuple(leaves_of(results))


class _Transformable(torch.autograd.Function):
    """The same in the form that torch.func needs, for which torch inspects `forward` anew on every call."""

    backward, jvp = staticmethod(_backward), staticmethod(_push)

    @staticmethod
    def forward(step: Step, *leaves: Any) -> tuple[Any, ...]:
        return tuple(leaves_of(_forward(step, _arranged(step.inputs, leaves), may_have_tangents=True)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        step, *leaves = inputs
        _save(ctx, step, _arranged(step.inputs, leaves), _arranged(step.results, output), True)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], step: Step, *leaves: Any) -> tuple[Any, Any]:
        if not info.batch_size:
            raise InvalidArgumentError(f"{step.op.name}: vmap needs a batch of at least one")
        axes = zip(leaves, in_dims[1:], strict=True)
        columns = [[leaf] * info.batch_size if axis is None else leaf.unbind(axis) for leaf, axis in axes]
        samples = [_apply(step, sample) for sample in zip(*columns, strict=True)]
        stacked = tuple(_stacked(step.op, column) for column in zip(*samples, strict=True))
        return stacked, tuple(0 if isinstance(leaf, torch.Tensor) else None for leaf in stacked)


def _stacked(op: Op, leaves: Sequence[Any]) -> Any:
    """Join one leaf of every sample's results. A structure that they all share stays as it is."""
    first = leaves[0]
    if type(first) is FrozenIndex and all(leaf._frozen is first._frozen for leaf in leaves):
        return first
    if type(first) is Rulebook:
        return first if all(leaf.sites is first.sites for leaf in leaves) else None
    if first is None:
        return None
    tensors: list[Any] = list(map(as_torch_leaf, leaves))
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise InvalidArgumentError(f"{op.name}: under vmap its outputs must have the same shapes for every sample")
    return torch.stack(tensors)
