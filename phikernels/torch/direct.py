"""The short route, for the commonest call: dense tensors on the host, with nothing in torch watching.

On small tensors, Python's overhead is most of a call. So what `pullbacks` decides about the backward pass is worked
out once for each signature, and kept as positions in a list. Any other call takes the general route, through
`autograd`, and gives the same results.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from phikernels.core.devices import CPU
from phikernels.core.dtypes import is_integer
from phikernels.core.layouts import STRUCTURED
from phikernels.core.metas import Meta
from phikernels.dispatcher.calls import PLAIN, dispatch, is_plain, plan_for
from phikernels.dispatcher.settings import Settings, chosen, using
from phikernels.errors import InvalidArgumentError
from phikernels.gradients import Blank, Recipe
from phikernels.registry.links import Role, Source, link_of
from phikernels.registry.schema import Attrs, Op
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor, wrapped
from phikernels.torch import internals
from phikernels.torch.grad import autograd, pullbacks
from phikernels.torch.memory import devices, kernel_calls
from phikernels.torch.memory.crossing import ORDINARY, to_phi, to_torch
from phikernels.torch.memory.indexes import FrozenIndex, frozen_tensor, is_worth_caching
from phikernels.torch.memory.operands import present
from phikernels.torch.operators import library

MAX_SCHEMES = 1024
# What `call` returns for a call that must take the general route.
NOT_DIRECT = object()


class Scheme(NamedTuple):
    """How to differentiate the calls that have one signature."""

    op: Op
    options: Settings
    # Among the inputs followed by the outputs, the positions of the tensors that torch saves.
    saved: list[int]
    # The positions of the indexes that are kept as the forward's kernel saw them.
    held: list[int]
    # The positions of the outputs that have no gradient.
    detached: list[int]
    recipe: Recipe
    # For each argument of the recipe, its position among None, the outputs' gradients, `saved` and `held`, and the
    # zeros to use if that holds None.
    arguments: list[tuple[int, Blank | None]]
    # For each input, the position of its gradient among the outputs of the recipe's op, if it needs one.
    gradients: list[int | None]


def may_serve(op: Op) -> bool:
    declared = op.annotations
    return not (op.mutates or op.views or declared.list_inputs or declared.list_outputs or declared.place_attribute)


@internals.never_compiled
def call(op: Op, arguments: Sequence[Any], attrs: Attrs) -> Any:
    """Return what the op's torch function returns, or NOT_DIRECT."""
    if internals.is_anything_watching() or internals.is_any_autocast_enabled():
        return NOT_DIRECT
    tensors: list[Any] = []
    needs = []
    for each in arguments:
        if type(each) in ORDINARY and each.is_cpu and each.layout is torch.strided and not each.is_nested:
            try:
                tensors.append(to_phi(each, op.name))
            except InvalidArgumentError:
                # The general route names the argument.
                return NOT_DIRECT
            needs.append(each.requires_grad)
        elif each is None or (type(each) is FrozenIndex and each._tensor.is_cpu):
            tensors.append(None if each is None else frozen_tensor(each))
            needs.append(None)
        else:
            return NOT_DIRECT
    options = devices.torch_options()
    if True not in needs or not torch.is_grad_enabled():
        if op.bounds:
            _use_cache(op, arguments, tensors, attrs, keep=False)
        return _presented(_dispatch(op, tensors, attrs, options), arguments)
    signature = op, options, repr(attrs), *needs, *[None if tensor is None else tensor._form for tensor in tensors]
    try:
        scheme = registry.derived[Scheme][signature]
    except KeyError:
        scheme = _new_scheme(signature, op, tensors, needs, attrs, options)
    if scheme is None:
        return NOT_DIRECT
    if op.bounds:
        _use_cache(op, arguments, tensors, attrs, keep=True)
    return _apply((scheme, tensors, attrs), *arguments)


def _use_cache(op: Op, arguments: Sequence[Any], tensors: list[Any], attrs: Attrs, *, keep: bool) -> None:
    """Replace each large index by its frozen copy, and to `keep` a small one from the caller's edits, copy it."""
    for position in kernel_calls.index_positions(op, arguments, attrs):
        tensor = tensors[position]
        if tensor is None or tensor._cache is not None or not is_integer(tensor._data.dtype):
            continue
        if is_worth_caching(arguments[position]):
            tensors[position] = frozen_tensor(arguments[position])
        elif keep:
            tensors[position] = wrapped(tensor._data.copy())


def _dispatch(op: Op, tensors: Sequence[Any], attrs: Attrs, options: Settings) -> Any:
    outer = chosen.set(options)
    try:
        return dispatch(op.name, *tensors, **attrs)
    finally:
        chosen.reset(outer)


def _presented(returned: Any, arguments: Sequence[Any]) -> Any:
    if type(returned) is tuple:
        return tuple([_presented(output, arguments) for output in returned])
    if type(returned) is Tensor and not returned._structure:
        return to_torch(returned)
    return None if returned is None else present(kernel_calls.as_operand(returned, ()), arguments, ())


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Scheme, Sequence[Any], Attrs], *arguments: Any) -> Any:
        scheme, tensors, attrs = call
        returned = _presented(_dispatch(scheme.op, tensors, attrs, scheme.options), arguments)
        outputs = returned if type(returned) is tuple else (returned,)
        ctx.scheme, ctx.held = scheme, tuple(map(tensors.__getitem__, scheme.held))
        ctx.save_for_backward(*map((*arguments, *outputs).__getitem__, scheme.saved))
        ctx.set_materialize_grads(False)
        if scheme.detached:
            ctx.mark_non_differentiable(*map(outputs.__getitem__, scheme.detached))
        return returned

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, *out_grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        scheme: Scheme = ctx.scheme
        is_direct = not (torch.is_grad_enabled() or internals.is_anything_watching())
        has_gradient = False
        for grad in out_grads:
            if grad is not None:
                has_gradient = True
                is_direct = is_direct and type(grad) is torch.Tensor and not internals.is_batched_gradient(grad)
        if not has_gradient:
            return (None,) * len(ctx.needs_input_grad)
        known = (None, *out_grads, *ctx.saved_tensors, *ctx.held)
        arguments: list[Any] = []
        for position, blank in scheme.arguments:
            each = known[position]
            if each is None:
                arguments.append(None if blank is None else blank.zeros())
            else:
                arguments.append(to_phi(each, scheme.op.name) if is_direct and type(each) is not Tensor else each)
        if is_direct:
            found = _dispatch(scheme.recipe.op, arguments, scheme.recipe.attrs, scheme.options)
            found = found if type(found) is tuple else (found,)
        else:
            step = autograd.step_for(library.run, scheme.op, scheme.recipe, scheme.recipe.attrs, scheme.options)
            found = autograd.call(step, arguments)
        gradients: list[torch.Tensor | None] = [None]
        for output in scheme.gradients:
            gradient = None if output is None else found[output]
            gradients.append(to_torch(gradient) if is_direct and gradient is not None else gradient)
        return tuple(gradients)


_apply = internals.plain_apply(_Direct)


def _new_scheme(
    signature: Any, op: Op, tensors: Sequence[Any], needs: Sequence[bool | None], given: Attrs, options: Settings
) -> Scheme | None:
    # The signature has only the text of the attributes.
    if op.grad is None or not is_plain(given, PLAIN) or not given.keys() <= op.defaults.keys():
        return None
    with registry.lock:
        schemes = registry.derived.setdefault(Scheme, {})
        if len(schemes) >= MAX_SCHEMES:
            schemes.clear()
        # The caller may edit a list attribute later.
        attrs = {name: list(value) if type(value) is list else value for name, value in given.items()}
        scheme = schemes[signature] = _work_out(op, tensors, needs, attrs, options)
    return scheme


def _work_out(
    op: Op, tensors: Sequence[Any], needs: Sequence[bool | None], given: Attrs, options: Settings
) -> Scheme | None:
    # The forward call then finds its plan made, and is not analysed again.
    with using(options):
        analysis = plan_for(op.name, tuple(tensors), given).analysis
    if any(meta and (meta.layout in STRUCTURED or None in meta.shape) for meta in analysis.outputs):
        return None
    wanted = frozenset(name for name, need in zip(op.inputs, needs, strict=True) if need)
    recipe, metas = pullbacks.choose_recipe(
        op, analysis.metas, analysis.outputs, analysis.attrs, wanted if op.shortcut else None, options
    )
    if not may_serve(recipe.op):
        return None
    bounded = kernel_calls.index_positions(op, analysis.metas, given) if op.bounds else ()
    # A FrozenIndex has None for its `need`.
    inputs = enumerate(zip(needs, analysis.metas, strict=True))
    indexes = [at for at, (need, meta) in inputs if need is None or (at in bounded and is_integer(meta.dtype))]
    names = [*(Source(Role.INPUT, name) for name in op.inputs), *(Source(Role.OUTPUT, name) for name in op.outputs)]
    parameters = list(zip(recipe.op.inputs, recipe.sources, metas, strict=True))
    read = [source for name, source, meta in parameters if meta and name not in recipe.shape_only]
    saved = [at for at, source in enumerate(names) if source in read and at not in indexes]
    held = [at for at, source in enumerate(names) if source in read and at in indexes]
    known = [None, *(Source(Role.GRADIENT, name) for name in op.outputs), *(names[at] for at in saved + held)]

    def argument(name: str, source: Source, meta: Meta | None) -> tuple[int, Blank | None]:
        if meta is None or name in recipe.shape_only:
            return 0, Blank(meta, CPU) if meta else None
        is_zeros = source.role is Role.GRADIENT and name not in recipe.op.annotations.optional_inputs
        return known.index(source), Blank(meta, CPU) if is_zeros else None

    differentiable, produced = link_of(op).differentiable, {name: at for at, name in enumerate(recipe.outputs)}
    return Scheme(
        op=op,
        options=options,
        saved=saved,
        held=held,
        detached=[at for at, name in enumerate(op.outputs) if name not in differentiable and analysis.outputs[at]],
        recipe=recipe,
        arguments=[argument(*parameter) for parameter in parameters],
        gradients=[produced.get(f"{name}_grad") if name in wanted else None for name in op.inputs],
    )
