"""`vjp`, and the recipes by which it and the PyTorch bridge call a gradient op."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from phikernels.core import lists
from phikernels.core.devices import CPU, Place
from phikernels.core.host import untouched_zeros
from phikernels.core.metas import Meta
from phikernels.dispatcher.analysis import analyse
from phikernels.dispatcher.arguments import finish_writes
from phikernels.dispatcher.calls import as_tuple, bind_to_run, dispatch
from phikernels.dispatcher.candidates import Key
from phikernels.dispatcher.mutation import separated
from phikernels.dispatcher.resolution import resolve_key
from phikernels.dispatcher.settings import current, using
from phikernels.errors import InvalidArgumentError
from phikernels.registry.discovery import find_op
from phikernels.registry.links import Link, Role, Source, link_of, sources_by_name
from phikernels.registry.places import kind_of
from phikernels.registry.schema import Attrs, Metas, Op
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor, assemble


class Recipe(NamedTuple):
    """How to compute the gradients of one call."""

    op: Op
    # One for each input of `op`.
    sources: tuple[Source, ...]
    attrs: Attrs
    # One name for each output of `op`. The gradient of the forward's input `x` is the one named `x_grad`.
    outputs: tuple[str, ...]
    # The inputs of `op` whose values are not read, and so need not be saved.
    shape_only: frozenset[str]


def recipe_for(forward: Op, attrs: Attrs) -> Recipe:
    """Return the call of the gradient op that goes with the forward's canonical attributes."""
    backward, sources, _ = link_of(forward)
    attrs = {name: value for name, value in attrs.items() if name in backward.defaults}
    return Recipe(backward, sources, attrs, backward.outputs, backward.shape_only_inputs(attrs))


def shortcut_for(forward: Op, wanted: frozenset[str], metas: Metas, attrs: Attrs, key: Key) -> Recipe | None:
    """Return a cheaper recipe for the gradients of the inputs in `wanted` alone, if the op has one and it may be used.

    `key` is that of the gradient op's call. The kernel that would serve it must allow the shortcut.
    """
    found = forward.shortcut(wanted, *metas, **attrs) if forward.shortcut else None
    if found is None or not _allows_shortcut(key):
        return None
    name, arguments, own_attrs, outputs = found
    op, known = find_op(name), sources_by_name(forward, tuple(arguments))
    return Recipe(op, tuple(known[each] for each in arguments), own_attrs, tuple(outputs), frozenset())


def _allows_shortcut(key: Key) -> bool:
    settings = current()
    allowed: bool | None = registry.derived.get((_allows_shortcut, key, settings))
    if allowed is None:
        with registry.lock:
            kernel = resolve_key(key, settings).kernel
            # A kernel that may decline, or a tuned choice, could hand the call to another kernel.
            is_certain = kernel and not kernel.supports and not (settings.tuned and key.op.name in settings.tuned.ops)
            allowed = bool(kernel and is_certain and kernel.allows_shortcut)
            registry.derived[_allows_shortcut, key, settings] = allowed
    return allowed


class Blank(NamedTuple):
    """All of a tensor but its values."""

    meta: Meta
    place: Place
    structure: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, tensor: Tensor) -> "Blank":
        return cls(tensor.meta, tensor.place, tensor._structure)

    def zeros(self) -> Tensor:
        meta, place = self.meta, self.place
        shape, dtype = meta.values.shape, meta.dtype
        data = untouched_zeros(shape, dtype) if place is CPU else kind_of(place).zeros(shape, dtype, place.device)
        return assemble(data, place, meta.layout, self.structure, meta.shape)


def vjp(op: str, /, *tensors: Any, **attrs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """Run an op, and return its outputs with a pullback.

    The pullback takes the gradient of each differentiable output, in the outputs' order. It returns one entry for each
    tensor argument, None where there is no gradient, and runs under the options of this call. Gradients are dense, and
    shaped like the values.
    """
    forward = find_op(op)
    link, settings = link_of(forward), current()
    inputs, attrs, written = bind_to_run(forward, tensors, attrs)
    inputs = tuple(separated(forward, inputs)) if forward.mutates else inputs
    recipe = recipe_for(forward, analyse(forward, inputs, attrs).attrs)
    saved = _saved(recipe, Role.INPUT, dict(zip(forward.inputs, inputs, strict=True)), forward.mutates)
    outputs = dispatch(op, *inputs, **attrs)
    finish_writes(written)
    results = dict(zip(forward.outputs, as_tuple(outputs), strict=True))
    saved |= _saved(recipe, Role.OUTPUT, results, ())
    blanks = {name: lists.mapped(lambda out: Blank.of(out.values), results[name]) for name in link.differentiable}

    def pullback(*grads: Any, **named: Any) -> tuple[Any, ...]:
        given, arguments = _by_output(forward, link, grads, named), []
        for name, source in zip(recipe.op.inputs, recipe.sources, strict=True):
            if source.role is not Role.GRADIENT:
                arguments.append(lists.mapped(Blank.zeros, saved[name]) if name in recipe.shape_only else saved[name])
            elif name in recipe.op.annotations.optional_inputs and given[source.name] is None:
                arguments.append(None)
            else:
                arguments.append(_or_zeros(given[source.name], blanks[source.name], len(given) > 1))
        with using(settings):
            gradients = as_tuple(dispatch(recipe.op.name, *arguments, **recipe.attrs))
        by_name = dict(zip(recipe.outputs, gradients, strict=True))
        return tuple(by_name.get(f"{name}_grad") for name in forward.inputs)

    return outputs, pullback


def _saved(recipe: Recipe, role: Role, values: Mapping[str, Any], mutated: Sequence[str]) -> dict[str, Any]:
    saved = {}
    for name, source in zip(recipe.op.inputs, recipe.sources, strict=True):
        if source.role is role:
            saved[name] = values[source.name]
            if name in recipe.shape_only:
                saved[name] = lists.mapped(Blank.of, saved[name])
            elif source.name in mutated:
                saved[name] = lists.mapped(lambda tensor: tensor._copied(tensor.dtype), saved[name])
    return saved


def _by_output(forward: Op, link: Link, grads: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Match a pullback's arguments to the differentiable outputs. It may also get one for every output."""
    names = forward.outputs if len(grads) == len(forward.outputs) else link.differentiable
    given = dict(zip(names, grads, strict=False))
    known = sources_by_name(forward, link.backward.inputs)
    given |= {known[key].name: grad for key, grad in named.items() if key in known and known[key].role is Role.GRADIENT}
    extra = [name for name, grad in given.items() if name not in link.differentiable and grad is not None]
    if extra or len(given) != len(grads) + len(named) or not given.keys() >= set(link.differentiable):
        raise InvalidArgumentError(
            f"{forward.name}: its pullback takes one gradient for each of ({', '.join(link.differentiable)}), "
            f"got {len(grads) + len(named)}"
        )
    return {name: given[name] for name in link.differentiable}


def _or_zeros(grad: Any, blank: Any, has_others: bool) -> Any:
    """Read None as zeros, for an output or a list member that was not used. The only gradient must be given."""
    if isinstance(blank, list) and isinstance(grad, list | tuple) and len(grad) == len(blank):
        return [_or_zeros(*pair, True) for pair in zip(grad, blank, strict=True)]
    return lists.mapped(Blank.zeros, blank) if grad is None and has_others else grad
