"""Connects an op to autograd and to torch.func, by one autograd Function on the op's backward plan.

The backward pass calls the gradient op in the same way, so there are as many orders as the ops' `grad` rules give.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from phikernels.dispatcher import tracing
from phikernels.dispatcher.settings import Settings
from phikernels.errors import KernelNotFoundError
from phikernels.gradients import VALUES, BackwardPlan, backward_plan
from phikernels.registry.schema import UNNEEDED
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch import internals
from phikernels.torch.grad import batching, looping, mutation, steps, tangents
from phikernels.torch.grad.steps import Step, arranged, arrangement_of, by_leaf
from phikernels.torch.memory import kernel_calls
from phikernels.torch.memory.crossing import is_integral
from phikernels.torch.memory.indexes import FrozenIndex
from phikernels.torch.memory.operands import NESTED, Operand, leaves_of, map_values, values_of, with_frozen_structure
from phikernels.torch.modes import DUAL, ORDINARY, RECORDED, TRACKED, TRANSFORMED, mode_of


def call(step: Step, operands: Sequence[Operand]) -> list[Operand]:
    """Run a tracked step on copies of what it writes. Return an operand for each of `mutation.result_names`."""
    if step.op.mutates:
        # The backward pass may need the old values, which are about to be overwritten.
        operands = mutation.copied(step.op, operands)
    step.inputs = None if NESTED.isdisjoint(map(type, operands)) else arrangement_of(operands)
    if step.mode < TRANSFORMED:
        # The backward pass must see the indexes that the forward saw, whatever the caller does to them.
        operands = step.held = list(operands) if step.inputs is None else with_frozen_structure(operands)
    leaves = operands if step.inputs is None else leaves_of(operands)
    results = _transformed(step, leaves) if step.mode & TRANSFORMED else _apply(step, *leaves)
    return list(results) if step.results is None else arranged(step.results, results)


def _transformed(step: Step, leaves: Sequence[Any]) -> Sequence[Any]:
    # An index that was frozen under a transform is one of that transform's tensors.
    leaves = [leaf._tensor if type(leaf) is FrozenIndex and leaf._frozen is None else leaf for leaf in leaves]
    results: Sequence[Any] = _Op.apply(step, *leaves)  # type: ignore[no-untyped-call]
    return results


def has_batched_gradients(leaves: Sequence[Any]) -> bool:
    """Say whether this is a call under `is_grads_batched`, where torch silently drops the graph of a Function.

    Such a call goes to the torch op instead. torch loops over the batch there, and autograd sees each sample's call.
    """
    return any(isinstance(leaf, torch.Tensor) and internals.is_batched_gradient(leaf) for leaf in leaves)


class _Op(torch.autograd.Function):
    @staticmethod
    def forward(step: Step, *leaves: Any) -> tuple[Any, ...]:
        inputs = leaves if step.inputs is None else arranged(step.inputs, leaves)
        # A transform has taken its wrappers off by now, and they may have hidden any kind of tensor.
        results = step.run(inputs, mode_of(leaves) if step.mode & TRANSFORMED else step.mode)
        if step.op.views and step.mode & DUAL:
            # Forward mode wants the tangent of a view to be a view too.
            results = [map_values(torch.clone, result) for result in results]
        step.results = None if NESTED.isdisjoint(map(type, results)) else arrangement_of(results)
        return tuple(results if step.results is None else leaves_of(results))

    @staticmethod
    def setup_context(ctx: Any, given: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        """Leave on `ctx` all that the gradient op needs, and no more."""
        step: Step = given[0]
        op, inputs, step.held = step.op, step.held or arranged(step.inputs, given[1:]), None
        results = output if step.results is None else arranged(step.results, output)
        ctx.step, ctx.plan = step, None
        ctx.set_materialize_grads(False)
        if op.grad:
            needs = ctx.needs_input_grad[1:]
            if step.inputs is not None:
                needs = _any_of_each(arranged(step.inputs, needs, only_values=True))
            plan = ctx.plan = backward_plan(op, step.canonical, None if step.mode & DUAL else needs)
            tensors: list[torch.Tensor] = []
            ctx.kept = plan.kept(inputs, results, functools.partial(steps.set_aside, tensors))
            if step.mode >= TRANSFORMED:
                # No index was held here, and torch does not notice every edit. A traced graph has no memory to edit.
                tensors = [each.clone() if type(each) in ORDINARY and is_integral(each) else each for each in tensors]
            # Tensors go through torch, which checks for edits, frees them after use and applies any saving hooks.
            if tensors:
                ctx.save_for_backward(*tensors)
            if step.mode & DUAL:
                _save_for_tangents(ctx, tensors, inputs, results)
            differentiable: Sequence[int] = plan.differentiable
        else:
            # With no gradient op, a backward pass through these outputs is refused, and not just cut off.
            differentiable = range(len(op.outputs) if step.origin else 1)
        if len(differentiable) < len(results):
            detached: list[torch.Tensor] = []
            for at, result in enumerate(results):
                if result is not None and at not in differentiable and type(result) is not Rulebook:
                    detached += filter(torch.is_tensor, leaves_of([result]))
            if detached:
                ctx.mark_non_differentiable(*detached)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, *out_grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        step, needs = ctx.step, ctx.needs_input_grad
        for grad in out_grads:
            if grad is not None:
                break
        else:
            return (None,) * len(needs)
        if ctx.plan is None:
            raise _no_gradient(step)
        if ctx.kept is None:
            raise RuntimeError(
                f"{step.op.name}: trying to backward through the graph a second time, after what it saved has been "
                "freed; pass retain_graph=True to the first backward pass"
            )
        given = out_grads if step.results is None else arranged(step.results, out_grads, only_values=True)
        if tracing.opened_on:
            # On a device, autograd runs this on a thread of its own.
            with tracing.on_behalf_of(step.thread):
                found = _pull(ctx, ctx.saved_tensors, given)
        else:
            found = _pull(ctx, ctx.saved_tensors, given)
        if not internals.keeps_graph():
            # Indexes and rulebooks are large, and a program may hold on to its loss.
            ctx.kept = None
        if step.inputs is None and not step.mode & DUAL:
            # The plan has None for each gradient that is not needed.
            return None, *found
        pairs = zip((None, *by_leaf(step.inputs, found)), needs, strict=True)
        return tuple([gradient if is_needed else None for gradient, is_needed in pairs])

    @staticmethod
    def jvp(ctx: Any, _: None, *leaves: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Return the tangent of each leaf of the results, from that of each leaf of the inputs."""
        step, plan = ctx.step, ctx.plan
        op, given = step.op, arranged(step.inputs, leaves, only_values=True)
        if not (plan and (plan.op.grad or (step.sources and tangents.is_symmetric(step.sources, op.outputs, given)))):
            raise KernelNotFoundError(
                f"{(step.origin or op).name}: forward mode is not supported; {(plan.op if plan else op).name} has no "
                "gradient"
            )
        with internals.forward_mode_enabled():
            primals = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            pull = functools.partial(_pull, ctx, primals)
            if plan.op.grad:
                found = tangents.by_transposing(pull, given, ctx.blanks)
            else:
                rerun = functools.partial(_run_gradient, step, op, step.attrs, step.sources)
                inputs = steps.restored(ctx.inputs, iter(primals[ctx.saved_count :]))
                found = tangents.by_symmetry(pull, rerun, step.sources, op.outputs, inputs, given)
        return tuple(by_leaf(step.results, found))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], step: Step, *leaves: Any) -> tuple[Any, Any]:
        return batching.vmap(functools.partial(_transformed, step), step, info.batch_size, in_dims[1:], leaves)


_apply = internals.plain_apply(_Op)


def _any_of_each(needs: Sequence[Any]) -> tuple[bool, ...]:
    return tuple([any(each) if type(each) is list else each for each in needs])


def _save_for_tangents(
    ctx: Any, saved: list[torch.Tensor], inputs: Sequence[Operand], results: Sequence[Operand]
) -> None:
    ctx.saved_count = len(saved)
    ctx.inputs = [steps.set_aside(saved, each, VALUES) for each in (inputs if ctx.step.sources else ())]
    ctx.save_for_forward(*saved)
    ctx.blanks = [steps.blanks_of(each) if at in ctx.plan.differentiable else None for at, each in enumerate(results)]


def _pull(ctx: Any, saved: Sequence[torch.Tensor], out_grads: Sequence[Any]) -> list[Any]:
    """Return the gradient of each input's values, from that of each output's."""
    plan: BackwardPlan = ctx.plan
    arguments = plan.arguments(steps.restored(ctx.kept, iter(saved)) if saved else ctx.kept, out_grads, steps.zeros)
    found, gradients = _run_gradient(ctx.step, plan.op, plan.attrs(ctx.step.canonical), plan.sources, arguments), []
    for at in plan.gradients:
        gradients.append(None if at is None else found[at] if type(found[at]) is torch.Tensor else values_of(found[at]))
    return gradients


def _run_gradient(forward: Step, op: Any, attrs: Any, sources: Any, arguments: Sequence[Operand]) -> list[Operand]:
    leaves = arguments if NESTED.isdisjoint(map(type, arguments)) else leaves_of(arguments)
    mode = mode_of(leaves)
    if not mode and type(forward.options) is Settings and not op.mutates:
        return kernel_calls.run(op, arguments, attrs, forward.options)[0]
    step = Step(forward.record, op, attrs, forward.options, mode, forward.origin or forward.op, sources)
    is_batched = mode & RECORDED and has_batched_gradients(leaves)
    if is_batched and any(type(each) in NESTED for each in arguments):
        return looping.over_batch(functools.partial(_run_gradient, forward, op, attrs, sources), arguments)
    if mode & TRACKED or is_batched:
        # The next order takes a gradient for each output of this one. torch's loop over a batch stacks them all too.
        step.attrs = {name: value for name, value in attrs.items() if name != UNNEEDED}
    return call(step, arguments) if mode & TRACKED and not is_batched else step.run(arguments, mode)


def _no_gradient(step: Step) -> Exception:
    name = step.op.name
    if step.origin:
        asked = "double backward" if step.origin.grad == name else "a derivative of this order"
        return KernelNotFoundError(f"{step.origin.name}: {asked} is not supported; {name} has no gradient")
    return KernelNotFoundError(f"{name} has no gradient; detach its inputs, or run it under torch.no_grad()")
