"""The backward plan, by which `vjp`, the conformance kit and the PyTorch bridge all call a gradient op."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from phikernels.core import lists
from phikernels.core.caches import cache
from phikernels.core.devices import CPU, Place
from phikernels.core.host import untouched_zeros
from phikernels.core.metas import Meta
from phikernels.dispatcher.analysis import analyse
from phikernels.dispatcher.arguments import finish_writes
from phikernels.dispatcher.calls import as_tuple, bind_to_run, dispatch
from phikernels.dispatcher.mutation import separated
from phikernels.dispatcher.settings import current, using
from phikernels.errors import InvalidArgumentError
from phikernels.registry.discovery import find_op
from phikernels.registry.links import Role, Source, link_of
from phikernels.registry.places import kind_of
from phikernels.registry.schema import UNNEEDED, Attrs, Op, hashable_unread, unread_inputs
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor, assemble
from phikernels.tensors.conversion import converted


class Keep(enum.Enum):
    """What must be kept of a forward's input or output, for one argument of the gradient op."""

    VALUES = enum.auto()
    # Enough to make zeros in its place, since its values are not read.
    SHAPE = enum.auto()
    # Enough to make zeros that are shaped like its values, in case its gradient does not arrive.
    GRADIENT = enum.auto()
    NOTHING = enum.auto()


class BackwardPlan(NamedTuple):
    """What to keep of a forward call, and how to call the gradient op with it. It holds no sizes."""

    op: Op
    # For each input of `op`: what it is to the forward call.
    sources: tuple[Source, ...]
    # For each input of `op`: a position among the forward's inputs followed by its outputs, and what to keep of that.
    keeps: tuple[tuple[int, Keep], ...]
    # The positions of the forward's outputs that have a gradient.
    differentiable: tuple[int, ...]
    # For each of the forward's inputs, the position of its gradient among the outputs of `op`, if it is computed.
    gradients: tuple[int | None, ...]
    # The forward's attributes that `op` takes.
    attributes: tuple[str, ...]
    unneeded: tuple[str, ...]

    def attrs(self, forward_attrs: Attrs) -> Attrs:
        """Return the attributes of the gradient op's call, from the forward's canonical ones."""
        attrs: Attrs = {UNNEEDED: self.unneeded} if self.unneeded else {}
        for name in self.attributes:
            attrs[name] = forward_attrs[name]
        return attrs

    def kept(self, inputs: Sequence[Any], outputs: Sequence[Any], save: Callable[[Any, Keep], Any]) -> list[Any]:
        """Return, for each argument of the gradient op, what `save` keeps of the forward's tensor, or None."""
        known, kept = (*inputs, *outputs), []
        for position, keep in self.keeps:
            kept.append(None if known[position] is None or keep is NOTHING else save(known[position], keep))
        return kept

    def arguments(self, kept: Sequence[Any], out_grads: Sequence[Any], zeros: Callable[[Any], Any]) -> list[Any]:
        """Return the gradient op's arguments. `out_grads` has an entry for each output, with None for no gradient.

        zeros: makes a tensor, or a list of them, from what was kept in place of values.
        """
        arguments: list[Any] = []
        for at, each in enumerate(kept):
            position, keep = self.keeps[at]
            if each is None or keep is VALUES:
                arguments.append(each)
            elif keep is SHAPE or (grad := out_grads[position - len(self.gradients)]) is None:
                is_absent = keep is GRADIENT and self.op.inputs[at] in self.op.annotations.optional_inputs
                arguments.append(None if is_absent else zeros(each))
            elif type(each) is list and isinstance(grad, list | tuple) and len(grad) == len(each):
                arguments.append([zeros(like) if part is None else part for part, like in zip(grad, each, strict=True)])
            else:
                arguments.append(grad)
        return arguments


# Reading a member from its enum takes as long as a function call.
VALUES, SHAPE, GRADIENT, NOTHING = Keep


def backward_plan(forward: Op, attrs: Attrs, needs: tuple[bool, ...] | None = None) -> BackwardPlan:
    """Plan the backward pass of a call with these canonical attributes.

    needs: for each input, whether its gradient is needed; by default all are.
    """
    backward = _backward_of(registry.revision, forward)
    unread: Any = backward.shape_only
    if callable(unread):
        taken = backward.defaults.copy()
        for name in taken.keys() & attrs.keys():
            taken[name] = attrs[name]
        unread = unread(**taken)
    return _planned(registry.revision, forward, needs, unread if type(unread) is tuple else hashable_unread(unread))


@cache(1024, typed=False)
def _backward_of(revision: int, forward: Op) -> Op:
    return link_of(forward).backward


@cache(1024, typed=False)
def _planned(revision: int, forward: Op, needs: tuple[bool, ...] | None, unread: tuple[Any, ...]) -> BackwardPlan:
    backward, sources, differentiable = link_of(forward)
    wanted = [f"{name}_grad" for at, name in enumerate(forward.inputs) if needs is None or needs[at]]
    shape_only = unread_inputs(unread, wanted)

    def keep(name: str, source: Source) -> tuple[int, Keep]:
        if source.role is Role.INPUT:
            return forward.inputs.index(source.name), SHAPE if name in shape_only else VALUES
        position = len(forward.inputs) + forward.outputs.index(source.name)
        if source.role is Role.GRADIENT or name not in shape_only:
            return position, GRADIENT if source.role is Role.GRADIENT else VALUES
        return position, NOTHING if name in backward.annotations.optional_inputs else SHAPE

    computed = {name: at for at, name in enumerate(backward.outputs) if name in wanted}
    return BackwardPlan(
        op=backward,
        sources=sources,
        keeps=tuple(map(keep, backward.inputs, sources)),
        differentiable=tuple(map(forward.outputs.index, differentiable)),
        gradients=tuple(computed.get(f"{name}_grad") for name in forward.inputs),
        attributes=tuple(name for name in backward.defaults if name in forward.defaults),
        unneeded=tuple(name for name in backward.outputs if name not in computed),
    )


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


def save_tensor(tensor: Any, keep: Keep) -> Any:
    """Keep a Tensor, or a list of them, for `BackwardPlan.kept`. Values are copied, unless they are frozen."""
    if keep is GRADIENT:
        return lists.mapped(lambda each: Blank.of(each.values), tensor)
    return lists.mapped(_unshared if keep is VALUES else Blank.of, tensor)


def _unshared(tensor: Tensor) -> Tensor:
    return tensor if tensor.frozen else tensor._copied(tensor.dtype)


def zero_tensor(blank: Any) -> Any:
    """Make zeros of what `save_tensor` kept, for `BackwardPlan.arguments`."""
    return lists.mapped(Blank.zeros, blank)


def vjp(op: str, /, *tensors: Any, **attrs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """Run an op, and return its outputs with a pullback.

    The pullback takes the gradient of each differentiable output, in the outputs' order, or None for an output that
    was not used. It returns one entry for each tensor argument, which is None where there is no gradient. Gradients
    are dense, and shaped like the values. It runs under the options of this call, on copies of the inputs and outputs
    that it reads, so you may edit them afterwards. A frozen tensor is not copied.
    """
    forward, settings = find_op(op), current()
    differentiable = link_of(forward).differentiable
    inputs, attrs, written = bind_to_run(forward, tensors, attrs)
    inputs = tuple(separated(forward, inputs)) if forward.mutates else inputs
    analysis = analyse(forward, inputs, attrs)
    plan, named = backward_plan(forward, analysis.attrs), zip(forward.inputs, inputs, strict=True)
    saved = [lists.mapped(_unshared, each) if name in forward.mutates else each for name, each in named]
    outputs = dispatch(op, *inputs, **attrs)
    finish_writes(written)
    kept = plan.kept(saved, as_tuple(outputs), save_tensor)

    def pullback(*grads: Any) -> tuple[Any, ...]:
        if len(grads) != len(differentiable) or (len(grads) == 1 and grads[0] is None):
            raise InvalidArgumentError(
                f"{forward.name}: its pullback takes one gradient for each of ({', '.join(differentiable)}), "
                f"got {sum(grad is not None for grad in grads)}"
            )
        given = dict(zip(differentiable, grads, strict=True))
        arguments = plan.arguments(kept, list(map(given.get, forward.outputs)), zero_tensor)
        for name, (position, keep), like, grad in zip(plan.op.inputs, plan.keeps, kept, arguments, strict=True):
            # The gradient op may not get the output, and then cannot compare the two.
            if keep is GRADIENT and type(like) is Blank and grad is not None and _shape_of(grad) != like.meta.shape:
                output = forward.outputs[position - len(inputs)]
                raise InvalidArgumentError(
                    f"{forward.name}: {name} must have shape {list(like.meta.shape)}, as {output} has; "
                    f"got {list(_shape_of(grad))}"
                )
        with using(settings):
            gradients = as_tuple(dispatch(plan.op.name, *arguments, **plan.attrs(analysis.attrs)))
        return tuple(None if at is None else gradients[at] for at in plan.gradients)

    return outputs, pullback


def _shape_of(grad: Any) -> tuple[int, ...]:
    return converted(grad, "a gradient").values.shape
